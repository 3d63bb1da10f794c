"""How one stage is to be tiled on a CPU, as far as it has been decided, and the facts about each next choice."""

import math
from collections.abc import Mapping
from math import log2
from typing import Any, NamedTuple

from rlsched.ir.stage import Stage
from rlsched.schedule.access import Access, pattern
from rlsched.space import facts
from rlsched.space.facts import Axis, Block, Order, Tile, cut, over, touched_bytes
from rlsched.space.rules.cpu_instructions import Use
from rlsched.targets import CpuTarget

Facts = tuple[tuple[float, ...], ...]


class Expanded(NamedTuple):
    """A stage that expands a narrow weight, and the product's reads that it took over."""

    name: str
    reads: tuple[Access, ...]


class _Decided(NamedTuple):
    stage: Stage
    sizes: Mapping[str, int]  # of the axes longer than 1
    constants: frozenset[str]
    target: CpuTarget
    vector: str = ""
    use: Use | None = None
    registers: Mapping[str, int] = {}  # tile sizes in loop order, the vector axis last
    blocked: tuple[str, int] | None = None  # a reduction axis and the length of its blocks
    caches: Mapping[str, int] = {}
    inner: str = ""  # the axis of the innermost loop over register tiles
    outer: str = ""  # the axis of the outermost loop over cache tiles
    expanded: Expanded | None = None


class Plan(_Decided):
    """Its `if_` methods describe the plan with one more decision taken."""

    _facts: tuple[Tile, Block] | None = None

    def but(self, **decided: Any) -> "Plan":
        return Plan(*map(decided.get, self._fields, self))

    def axis(self, name: str) -> Axis:
        return facts.axis(self.stage, name, self.sizes[name], self.constants, self.target.lanes)

    def if_vector_axis(self, name: str) -> Facts:
        return cut(self.sizes[name], self.target.lanes), self.axis(name)

    def if_register(self, name: str, size: int) -> Facts:
        return cut(self.sizes[name], size), self.axis(name), self.tile({**self.registers, name: size})

    def if_block(self, tile: Tile, name: str, size: int) -> Facts:
        return cut(self.sizes[name], size), self.axis(name), tile, self.block((name, size), self.caches)

    def if_cache(self, tile: Tile, name: str, size: int) -> Facts:
        return cut(self.sizes[name], size), self.axis(name), tile, self.block(self.blocked, {**self.caches, name: size})

    def if_band(self, wholes: Mapping[str, int], name: str, size: int) -> Facts:
        return cut(self.sizes[name], size), self.axis(name), self.block(None, {**wholes, name: size})

    def if_inner(self, name: str) -> Facts:
        span = self.caches.get(name, self.sizes[name])
        trips = -(-span // self.registers.get(name, 1))
        return self._loop(name, trips, {**self._panel(self.blocked), name: span}, False)

    def if_outer(self, name: str) -> Facts:
        return self._loop(name, -(-self.sizes[name] // self.caches[name]), self.sizes, True)

    def so_far(self, _: Any = None) -> Facts:
        if self._facts is None:
            self._facts = self.tile(self.registers), self.block(self.blocked, self.caches)
        return self._facts

    def _loop(self, name: str, trips: int, counts: Mapping[str, int], is_outermost: bool) -> Facts:
        moved, cache = [0, 0], self.target.caches[is_outermost]
        for read in pattern(self.stage).reads:
            moved[name in read.strides] += touched_bytes(read, counts)
        order = Order(is_outermost, name == self.vector, log2(trips) / 3, over(moved[0], cache), over(moved[1], cache))
        return order, self.axis(name), *self.so_far()

    def tile(self, registers: Mapping[str, int]) -> Tile:
        uses, vector, lanes = pattern(self.stage), self.vector, self.target.lanes
        held = {**registers, vector: -(-registers[vector] // lanes)}
        if self.use and (rows := self.use.rows) in held:
            held[rows] = -(-held[rows] // self.use.extents[rows])
        operations, fill = math.prod(held.values()), 1.0
        for name, size in registers.items():
            fill *= self.sizes[name] / (-(-self.sizes[name] // size) * size)
        loads = broadcasts = strided = kept = expansions = 0.0
        for read in uses.reads:
            count = math.prod([n for name, n in held.items() if name in read.strides]) * read.rate
            if vector not in read.strides:
                broadcasts += count
                continue
            loads, kept = loads + count, kept + held[vector] * (count < operations and read.rate == 1)
            expansions += count * read.expansion
            strided += count * (read.strides[vector] != 1 and read.buffer.name not in self.constants)
        own, pressure = self.axis(vector), (operations + kept + 1) / self.target.registers
        return Tile(
            2 * operations / self.target.registers,
            2 * pressure - 1,
            pressure > 1,
            log2(operations) / 2 - 1,
            log2(held[vector]),
            min(3, loads / operations),
            min(3, broadcasts / operations),
            min(3, strided / operations),
            4 * fill - 3,
            own.reduces,
            not (own.reduces or own.write_is_adjacent),
            own.moves_a_constant,
            own.in_window,
            min(3, expansions / operations),
            log2(self.use.intrinsic.stage.points / lanes) / 3 if self.use else 0,
        )

    def _panel(self, blocked: tuple[str, int] | None) -> dict[str, int]:
        counts = {**self.registers, **{axis.name: axis.extent for axis in self.stage.reduce_axes}}
        if blocked:
            counts[blocked[0]] = blocked[1]
        return counts

    def block(self, blocked: tuple[str, int] | None, caches: Mapping[str, int]) -> Block:
        uses, (l1, l2, _), panel = pattern(self.stage), self.target.caches, self._panel(blocked)
        block, tiles, steps = {**panel, **caches}, 1, 1
        panels, blocks, write = [0, 0], [0, 0], touched_bytes(uses.write, block)
        for read in uses.reads:
            panels[side := self.vector not in read.strides] += touched_bytes(read, panel)
            blocks[side] += touched_bytes(read, block)
        for name, size in self.sizes.items():
            if name in uses.write.strides:
                tiles *= -(-size // block.get(name, 1))
            else:
                steps *= panel.get(name, 1)
        return Block(
            over(panels[0], l1),
            over(panels[1], l1),
            over(blocks[0], l1),
            over(blocks[1], l1),
            over(write, l1),
            over(blocks[0] + blocks[1] + write, l2),
            log2(tiles / self.target.threads) / 5,
            facts.imbalance(tiles, self.target.threads),
            log2(-(-self.sizes[blocked[0]] // blocked[1])) / 2 if blocked else 0,
            log2(steps) / 4 - 1,
        )
