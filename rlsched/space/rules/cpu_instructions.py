"""Which intrinsics could compute a stage on a CPU, and the layouts that they want of its operands."""

import math
from collections.abc import Mapping
from math import log2
from typing import NamedTuple

from rlsched.backends.cpu.self_test import usable_intrinsics, works
from rlsched.ir.dtypes import DTYPE_BYTES
from rlsched.ir.expr import Expr, Load
from rlsched.ir.rewrite import loads
from rlsched.ir.stage import Stage
from rlsched.schedule.access import Access, pattern
from rlsched.schedule.intrinsics import operands_for
from rlsched.schedule.tile import MAX_GROUP
from rlsched.space import facts
from rlsched.targets import CpuTarget, Intrinsic


class Use(NamedTuple):
    """An intrinsic, with the stage's axis for each of its own, and the stage's value for each of its operands."""

    intrinsic: Intrinsic
    axes: tuple[str, ...]
    operands: tuple[Expr, ...]

    @property
    def extents(self) -> dict[str, int]:
        return {name: axis.extent for name, axis in zip(self.axes, self.intrinsic.stage.all_axes, strict=True)}

    @property
    def depth(self) -> tuple[str, int]:
        """The reduction axis, and how many steps of it one instruction makes."""
        return self.axes[-1], self.intrinsic.stage.reduce_axes[0].extent

    @property
    def rows(self) -> str | None:
        """The axis of the rows, if its results are a matrix."""
        return self.axes[0] if len(self.axes) > 2 else None

    def operand(self, read: Access) -> Load | None:
        """The intrinsic's operand that a read goes into."""
        pairs = zip(self.intrinsic.operands, self.operands, strict=True)
        return next((own for own, value in pairs if any(x.buffer is read.buffer for x in loads([value]))), None)

    def digits(self, operand: Load) -> list[tuple[str, int]]:
        """The operand's layout, as the stage's axes with their blocks."""
        names: dict[Expr, str] = dict(zip(self.intrinsic.stage.all_axes, self.axes, strict=True))
        return [(names[operand.indices[digit.dim]], digit.block) for digit in operand.buffer.layout]


def uses_of(stage: Stage, sizes: Mapping[str, int], vector: str, target: CpuTarget) -> dict[str, Use]:
    """By the intrinsics' names, the fastest first. `sizes` has the axes longer than 1."""
    uses, found = pattern(stage), list[Use]()
    if vector not in uses.reused or not any(read.itemsize < 4 for read in uses.reads):
        return {}
    if (group := stage.group) and (
        stage.reduce_axes[-len(group) :] != group or math.prod(a.extent for a in group) > MAX_GROUP
    ):
        return {}
    reads = [read for read in uses.reads if read.rate == 1]
    depths = [axis.name for axis in group or stage.reduce_axes if all(axis.name in read.strides for read in reads)]
    rows = next((axis for axis in reversed(uses.reused) if axis != vector and axis in sizes), "")
    for intrinsic in usable_intrinsics(target) if depths else ():
        axes = (rows, vector, max(depths, key=lambda axis: sizes.get(axis, 1)))[-len(intrinsic.stage.all_axes) :]
        # An instruction that would be mostly padding is no gain.
        if all(2 * sizes.get(name, 0) > own.extent for name, own in zip(axes, intrinsic.stage.all_axes, strict=True)):
            operands = operands_for(stage, intrinsic, axes)
            found += [] if isinstance(operands, str) else [Use(intrinsic, axes, operands)]
    whole = [own for own in found if not stage.group or sizes[own.depth[0]] % own.depth[1] == 0]
    usable = [own for own in whole if works(own.intrinsic, target)]
    return {own.intrinsic.name: own for own in sorted(usable, key=lambda own: -_rate(own.intrinsic))}


def _rate(intrinsic: Intrinsic) -> float:
    return intrinsic.stage.points / intrinsic.cycles


def describe(stage: Stage, uses: Mapping[str, Use], lanes: int, name: str) -> tuple[facts.Instruction]:
    if (use := uses.get(name)) is None:
        return (facts.Instruction(),)
    intrinsic, fill = use.intrinsic, 1.0
    for axis in stage.all_axes:
        fill *= axis.extent / (axis.extent + -axis.extent % use.extents.get(axis.name, 1))
    widened = [
        own
        for read in pattern(stage).reads
        if (own := use.operand(read)) is not None and DTYPE_BYTES[own.dtype] > read.itemsize
    ]
    products = log2(intrinsic.stage.points / lanes) / 3
    return (facts.Instruction(1, products, log2(_rate(intrinsic) / (2 * lanes)) / 2, 3 * fill - 2, len(widened)),)
