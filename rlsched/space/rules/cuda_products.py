"""A stage seen as a product of two matrices, which is what a GPU's tensor cores compute."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from rlsched.ir.expr import TRUE, Call, Expr, Load, Var, cast, terms_of
from rlsched.ir.rewrite import loads
from rlsched.ir.stage import Stage
from rlsched.schedule.access import Access, pattern
from rlsched.schedule.stages import can_cache_as
from rlsched.schedule.tensor_cores import operands_of, runs_through
from rlsched.schedule.tile import MAX_GROUP
from rlsched.space.rules.cuda_tiling import reduction_order
from rlsched.targets import CudaTarget
from rlsched.targets.tensor_cores import TENSOR_CORES, TensorCore


@dataclass(frozen=True, eq=False)
class Product:
    """The stage's axes that count through `a`'s rows, through `b`'s columns, and along an instruction's depth.

    `chunked` is the reduction axis that is fetched in chunks, and `window` has those that a fetch may cover whole.
    """

    work: Stage
    core: TensorCore
    operands: tuple[Expr, Expr]
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    depth: str
    chunked: str
    window: tuple[str, ...]
    is_swapped: bool  # whether the output's last axis runs down the rows

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        return {axis.name: axis.extent for axis in self.work.all_axes}

    def length(self, axes: tuple[str, ...]) -> int:
        return math.prod(map(self.sizes.__getitem__, axes))

    def element(self, side: int) -> Load | None:
        """The element that an operand is, if it is one that a copy can hold in the instruction's dtype."""
        value = operand = self.operands[side]
        while isinstance(value, Call) and value.op == "cast":
            value = value.args[0]
        is_exact = isinstance(value, Load) and cast(value, operand.dtype) is operand
        return (
            value
            if isinstance(value, Load) and is_exact and can_cache_as(self.work, value.buffer, operand.dtype)
            else None
        )

    @functools.cached_property
    def reads(self) -> list[tuple[int, Access]]:
        """The reads that go into one operand and that no other read shares a buffer with, each after its number."""
        accesses, found = pattern(self.work).reads, []
        for load, read in zip(loads(self.work.values), accesses, strict=True):
            sides = [n for n, operand in enumerate(self.operands) if load in loads([operand])]
            is_alone = sum(other.buffer is read.buffer for other in self.work.loads) == 1
            is_affine = not any(index.looks_up for index in load.indices)
            found += (
                [(sides[0], read)] * (len(sides) == 1 and is_alone and is_affine and self.depth in read.strides)
                if sides
                else []
            )
        return found


@functools.lru_cache(maxsize=1024)
def products_of(work: Stage, target: CudaTarget) -> Mapping[str, tuple[Product, ...]]:
    """By the family of the instruction, the ways round that the stage fits it."""
    term = work.term
    if not (work.reducer and isinstance(term, Call) and term.op == "mul"):
        return {}
    used = [{axis.name for axis in work.axes if axis in side.vars and axis.extent > 1} for side in term.args]
    sides = [tuple(axis.name for axis in work.axes if axis.name in own - other) for own, other in (used, used[::-1])]
    if not all(sides) or math.prod(axis.extent for axis in work.group) > MAX_GROUP:
        return {}
    sides.sort(key=lambda side: [axis.name for axis in work.axes].index(side[-1]))
    before, chunked, window = reduction_order(work)
    depth, window = chunked, before + window
    if work.group:
        *window, depth = (axis.name for axis in sorted(work.group, key=lambda axis: axis.extent))
        others = [axis.name for axis in work.reduce_axes if axis not in work.group]
        if len(others) != 1 or any(axis.limit is not None for axis in work.group):
            return {}
        (chunked,) = others
    found: dict[str, dict[bool, Product]] = {}
    for core in (own for own in TENSOR_CORES.values() if own.runs_on(target)):
        for is_swapped, (rows, columns) in enumerate((sides, sides[::-1])):
            if not isinstance(operands := operands_of(work, core, frozenset(rows), frozenset(columns)), str):
                product = Product(work, core, operands, rows, columns, depth, chunked, tuple(window), bool(is_swapped))
                if _is_usable(product):
                    found.setdefault(core.family, {}).setdefault(product.is_swapped, product)
    return {family: tuple(ways.values()) for family, ways in found.items()}


def _is_usable(product: Product) -> bool:
    work, core, length = product.work, product.core, product.sizes[product.depth]
    if work.group:
        return not core.is_asynchronous and product.length((*product.window, product.depth)) % core.depth == 0
    if not core.is_asynchronous:
        return length > 1
    # wgmma reads `b` from a tile of shared memory, with one axis along each side and nothing masked.
    if not ((b := product.element(1)) is not None and b.mask is TRUE and _is_affine(b)):
        return False
    if not (len(product.columns) == 1 and length > 1 and (reads := [read for side, read in product.reads if side])):
        return False
    dims = reads[0].dims
    moving = [[terms for terms in dims if axis in dict(terms)] for axis in (product.depth, *product.columns)]
    if any(len(own) != 1 for own in moving) or moving[0] == moving[1]:
        return False
    inside = {*product.rows, *product.columns, product.depth, *product.window}
    is_alone = all([step for axis, step in own[0] if axis in inside] == [1] for own in moving)
    return is_alone and (ends_in_zeros(product, 1) or _is_whole(product, core.depth))


def _is_affine(load: Load) -> bool:
    return all(isinstance(atom, Var) for index in load.indices for atom, _ in terms_of(index)[0])


def _is_whole(product: Product, chunk: int) -> bool:
    axis = next(axis for axis in product.work.reduce_axes if axis.name == product.depth)
    return axis.limit is None and axis.extent % chunk == 0


def ends_in_zeros(product: Product, side: int) -> bool:
    """Whether the depth ends where a dimension of the operand does, so that its shared tile is zero beyond."""
    load, axis = product.element(side), next(axis for axis in product.work.reduce_axes if axis.name == product.depth)
    return isinstance(load, Load) and runs_through(load, axis)
