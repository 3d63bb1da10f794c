"""Blocked channels: a value is stored as a few channels of every pixel, and then the next few.

The tape still sees its channels innermost. Only the kernels that write and read it know, by their buffers' layouts.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace

from rlsched.frontend.tape import Value
from rlsched.graph.fusion import Group
from rlsched.ir.buffer import GLOBAL, Buffer, packed_layout
from rlsched.ir.expr import Load
from rlsched.ir.rewrite import rewrite_loads
from rlsched.ir.stage import Stage
from rlsched.ir.workload import Workload

_UNFIT = "it cannot take its channels in blocks"


def in_blocks(group: Group, channels: Mapping[Value, int], block: int) -> Group:
    """`channels` has their number for each value that is blocked. A group that cannot take one gets a reason."""
    if channels.keys().isdisjoint([*group.reads, *(ref.value for ref in group.outputs)]):
        return group
    if group.translation and not group.translation.workload.overwritten:
        workload = group.translation.workload
        pairs = zip((*workload.inputs, *workload.outputs), group.arguments, strict=True)
        chosen = {buffer: value for buffer, (value, _) in pairs if value in channels}
        if all(b.size == value.size and b.shape[-1] == channels[value] for b, value in chosen.items()):
            translation = group.translation._replace(workload=_blocked(workload, tuple(chosen), block))
            return replace(group, translation=translation, needs_kernel=True)
    return replace(group, translation=None, reason=_UNFIT, needs_kernel=True)


@functools.lru_cache(maxsize=256)
def _blocked(workload: Workload, buffers: tuple[Buffer, ...], block: int) -> Workload:
    def moved(buffer: Buffer) -> Buffer:
        if buffer not in buffers:
            return buffer
        packing = ((len(buffer.shape) - 1, block), *((dim, 1) for dim in range(len(buffer.shape))))
        return Buffer(buffer.name, buffer.shape, buffer.dtype, GLOBAL, packed_layout(buffer.shape, packing))

    stages = []
    for stage in workload.stages:
        stage = stage.mapped(lambda value: rewrite_loads(value, lambda x: Load(moved(x.buffer), x.indices, x.mask)))
        stages.append(Stage(tuple(map(moved, stage.outputs)), *stage.fields[1:]))
    inputs, outputs = (tuple(map(moved, own)) for own in (workload.inputs, workload.outputs))
    return Workload(inputs, tuple(stages), outputs, workload.constants, f"{workload.name} in blocks")
