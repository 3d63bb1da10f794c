"""The prefetches that need no decision: a packed weight's next panel, and the memory that ends a register tile.

In a model, weights come from main memory, and earlier results from a far cache.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from rlsched.backends.cpu.memory import LINE_BYTES, MemoryWriter
from rlsched.backends.cpu.transpose import lane_stride
from rlsched.ir.buffer import GLOBAL, Buffer
from rlsched.ir.expr import ZERO, Expr, Load, Var, affine, terms_of
from rlsched.ir.rewrite import loads, substitute
from rlsched.lower.program import Allocate, Body, For, If, Store, expressions, walk

_LEAST_BYTES = 16 << 10  # A smaller buffer is in the cache after the first few tiles.
_MOST_PANEL_BYTES = 256 << 10  # A larger one would push the present panel out of the cache.
_MOST_LINES, _MOST_LINES_IN_A_STEP = 32, 4  # at the end of a tile, and of the next panel


class NextPanel(NamedTuple):
    """While the loops of `reuse` go through one panel several times, the one at `start` is fetched once, in order.

    `inner` are the loops through a panel, outermost first, each with its step in bytes.
    """

    buffer: Buffer
    start: Expr
    nbytes: int
    reuse: Sequence[For]
    inner: Sequence[tuple[Var, int]]


class Share(NamedTuple):
    """What one run of an innermost loop fetches: from `pointer` on, `lines` at each step of `stride` bytes."""

    pointer: str
    stride: str
    lines: int


class PrefetchWriter(MemoryWriter):
    def share_of_next_panel(self, loops: Sequence[For], folded: Collection[str]) -> Share | None:
        """For the last of these nested loops, which is about to begin."""
        if not (folded and (panel := next_panel(loops, folded))):
            return None
        turn, turns = "0", "1"
        for loop in panel.reuse:
            trips = self.statement_value(loop.extent).name
            turn = self.emit(f"add {self.indices[loop.var]}, {self.emit(f'mul i64 {turn}, {trips}')}")
            turns = self.emit(f"mul i64 {turns}, {trips}")

        def part(nbytes: int) -> str:
            return self.emit(f"udiv i64 {self.emit(f'add i64 {turns}, {nbytes - 1}')}, {turns}")

        *outer, (_, step) = panel.inner
        pointer = self._pointer(panel.buffer, terms_of(panel.start))
        for counter, nbytes in [(turn, panel.nbytes), *((self.indices[var].name, own) for var, own in outer)]:
            pointer = self._ahead(pointer, self.emit(f"mul i64 {counter}, {part(nbytes)}"))
        lines = -(-step // (LINE_BYTES * math.prod(loop.var.extent for loop in panel.reuse)))
        return Share(pointer, part(step), min(lines, _MOST_LINES_IN_A_STEP))

    def fetch_share(self, share: Share, counter: str) -> None:
        first = self._ahead(share.pointer, self.emit(f"mul i64 {counter}, {share.stride}"))
        for n in range(share.lines):
            self.prefetch(self._ahead(first, n * LINE_BYTES), level=2)

    def fetch_tile_end(self, body: Body) -> None:
        self.lane, self.computed = None, {}
        for buffer, index in tile_end(body, self.indices):
            self.prefetch(self._pointer(buffer, terms_of(index)))

    def _ahead(self, pointer: str, nbytes: int | str) -> str:
        return f"ptr {self.emit(f'getelementptr i8, {pointer}, i64 {nbytes}')}"


def next_panel(loops: Sequence[For], folded: Collection[str]) -> NextPanel | None:
    """For the last of these nested loops, if it is an innermost one that reads a `folded` buffer."""
    body = loops[-1].body
    if any(isinstance(own, For) for own in walk(body)):
        return None
    reads = [own for own in loads(expressions(body)) if own.buffer.name in folded and loops[-1].var in own.vars]
    read = max(reads, key=lambda own: own.buffer.nbytes, default=None)
    if read is None or read.looks_up or read.buffer.nbytes < _LEAST_BYTES:
        return None
    lanes = {var for var in read.indices[0].vars if type(var) is Var} - {loop.var for loop in loops}
    index = substitute(read.indices[0], dict.fromkeys(lanes, ZERO))
    runs = [list(run) for _, run in itertools.groupby(reversed(loops), lambda loop: loop.var in index.vars)]
    if len(runs) < 3 or loops[-1].var not in index.vars:
        return None
    factors, inner, size = dict(terms_of(index)[0]), list[tuple[Var, int]](), 0
    for var in (loop.var for loop in runs[0]):
        if (step := factors.get(var, 0)) <= 0 or (inner and step > 2 * size):  # The panel is in several runs.
            break
        inner, size = [(var, step), *inner], max(size, step * var.extent)
    whole = size * math.prod(loop.var.extent for loop in runs[0][len(inner) :])
    if not inner or whole * (itemsize := read.buffer.itemsize) > _MOST_PANEL_BYTES:
        return None
    start = substitute(index - affine(inner), {(outer := runs[2][0].var): outer + 1})
    return NextPanel(read.buffer, start, size * itemsize, runs[1][::-1], [(v, n * itemsize) for v, n in inner])


def tile_end(body: Body, defined: Collection[Expr]) -> list[tuple[Buffer, Expr]]:
    """An element of each cache line that a register tile reads or writes after its reduction, which is its `body`."""
    last = max((n for n, own in enumerate(body) if isinstance(own, For | Allocate)), default=len(body))
    lines: dict[object, tuple[Buffer, Expr]] = {}
    for access, lane in _accesses(body[last + 1 :]):
        buffer, index = access.buffer, substitute(access.indices[0], {lane: ZERO})
        is_adjacent = lane_stride(access.indices[0], lane) == 1
        if buffer.scope == GLOBAL and buffer.nbytes >= _LEAST_BYTES and is_adjacent and not access.looks_up:
            terms, offset = terms_of(index)
            if all(var in defined for var in index.vars):
                lines.setdefault((buffer, terms, offset * buffer.itemsize // LINE_BYTES), (buffer, index))
    return list(lines.values()) if len(lines) <= _MOST_LINES else []


def _accesses(body: Body) -> Iterator[tuple[Load, Var]]:
    for statement in body:
        if isinstance(statement, If):
            yield from _accesses(statement.then)
        elif isinstance(statement, Store) and statement.lane is not None:
            yield from ((own, statement.lane) for own in loads([statement.place, statement.value]))
