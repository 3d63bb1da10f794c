"""A schedule: immutable data, separate from its workload, that says in what order to compute it."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from rlsched.errors import ScheduleError, suggest
from rlsched.ir.buffer import GLOBAL, Buffer, Packing
from rlsched.ir.expr import Symbol
from rlsched.ir.interned import Interned
from rlsched.ir.printer import format_stage
from rlsched.ir.stage import Stage
from rlsched.ir.workload import Workload
from rlsched.targets import Intrinsic
from rlsched.targets.tensor_cores import TensorCore


class Kind(StrEnum):
    SERIAL = "serial"
    PARALLEL = "parallel"
    VECTOR = "vector"
    UNROLLED = "unrolled"
    BLOCK_X = "block.x"
    BLOCK_Y = "block.y"
    BLOCK_Z = "block.z"
    THREAD_X = "thread.x"
    THREAD_Y = "thread.y"
    THREAD_Z = "thread.z"
    VIRTUAL = "vthread"

    __hash__ = str.__hash__  # Enum's own is written in Python, and nests are hashed all the time.


BLOCKS = (Kind.BLOCK_X, Kind.BLOCK_Y, Kind.BLOCK_Z)
THREADS = (Kind.THREAD_X, Kind.THREAD_Y, Kind.THREAD_Z)
SERIAL, PARALLEL, VECTOR, UNROLLED = Kind.SERIAL, Kind.PARALLEL, Kind.VECTOR, Kind.UNROLLED
VIRTUAL = Kind.VIRTUAL
GPU_AXES = (*BLOCKS, *THREADS, VIRTUAL)

# A primitive's name and its arguments after the schedule, all plain data.
Step = tuple[Any, ...]
Notes = tuple[tuple[str, int], ...]


def note(notes: Notes, key: str, default: int = 0) -> int:
    for name, value in notes:
        if name == key:
            return value
    return default


class Loop(NamedTuple):
    """Adds `index * stride` to `axis`. The name comes from the splits that made it, and not from their factors."""

    name: str
    extent: int
    axis: str
    stride: int
    reduces: bool
    kind: Kind = SERIAL
    notes: Notes = ()
    attached: tuple[str, ...] = ()  # stages computed at the top of each iteration


class Nest(NamedTuple):
    """The loops of one stage, outermost first.

    A loop's axis is one of the stage's, or one in `derived`: an axis that counts through the loops it replaced,
    which is how a fused loop, or an inner loop split with a remainder, is held. Points past an axis's end are skipped.
    """

    stage: Stage
    loops: tuple[Loop, ...]
    sizes: tuple[int, ...]  # of the region that one run of the nest computes
    derived: tuple[tuple[str, tuple[Loop, ...]], ...] = ()
    host: str | None = None  # the stage in whose loop it is computed
    scope: str = GLOBAL
    packing: Packing = ()
    padding: int = 0
    intrinsic: Intrinsic | None = None
    tensor_core: TensorCore | None = None
    is_swizzled: bool = False

    def position(self, name: str) -> int:
        for position, loop in enumerate(self.loops):
            if loop[0] == name:
                return position
        names = [loop.name for loop in self.loops]
        raise ScheduleError(f"{self.stage.name} has no loop {name!r}; {suggest(str(name), names)}")

    def depth_of(self, child: str) -> int:
        """How many of this nest's loops enclose the attached stage `child`."""
        return next(position + 1 for position, loop in enumerate(self.loops) if child in loop.attached)

    def with_loops(self, loops: tuple[Loop, ...]) -> Nest:
        return Nest(self.stage, loops, *self[2:])

    def with_loop(self, position: int, loop: Loop) -> Nest:
        return self.with_loops((*self.loops[:position], loop, *self.loops[position + 1 :]))

    def extent_of(self, axis: str) -> int:
        for var, size in zip(self.stage.axes, self.sizes, strict=True):
            if var.name == axis:
                return size
        for var in self.stage.reduce_axes:
            if var.name == axis:
                return var.extent
        extent = 1
        for part in dict(self.derived)[axis]:
            extent *= part.extent
        return extent


@functools.lru_cache(maxsize=4096)
def plain_nest(stage: Stage, sizes: tuple[int, ...] | None = None) -> Nest:
    """One serial loop for each axis."""
    sizes = tuple([axis.extent for axis in stage.axes]) if sizes is None else sizes
    loops = [Loop(axis.name, size, axis.name, 1, False) for axis, size in zip(stage.axes, sizes, strict=True)]
    loops += [Loop(axis.name, axis.extent, axis.name, 1, True) for axis in stage.reduce_axes]
    # A scalar still gets a loop, to bind and to compute other stages at.
    return Nest(stage, tuple(loops), sizes) if stage.axes else Nest(stage, (_UNIT, *loops), sizes, (("unit", ()),))


_UNIT = Loop("unit", 1, "unit", 1, False)


class Dataflow(Interned):
    """The stages, producers first, and who reads whom. Schedules that differ only in loops share one."""

    __slots__ = ("consumers", "order", "producer", "stages")

    def __init__(self, stages: tuple[Stage, ...]) -> None:
        self.stages = stages
        self.order = {stage.name: position for position, stage in enumerate(stages)}
        self.producer: dict[Buffer, Stage] = {buffer: stage for stage in stages for buffer in stage.outputs}
        self.consumers: dict[str, list[Stage]] = {stage.name: [] for stage in stages}
        for stage in stages:
            for buffer in stage.inputs:
                if source := self.producer.get(buffer):
                    readers = self.consumers[source.name]
                    if not readers or readers[-1] is not stage:
                        readers.append(stage)


@functools.lru_cache(maxsize=1024)
def _constant_stages(
    flow: Dataflow, inputs: tuple[Buffer, ...], constants: tuple[int, ...], stored: frozenset[Buffer]
) -> frozenset[str]:
    fixed = {inputs[position] for position in constants}
    for stage in flow.stages:
        if fixed.issuperset(stage.inputs) and stored.isdisjoint(stage.outputs) and not stage.symbols:
            fixed.update(stage.outputs)
    return frozenset(stage.name for stage in flow.stages if stage.outputs[0] in fixed)


class Rewritten(NamedTuple):
    """The stages that rewrites added. If one of the scalars `flags` is not zero, a call is run again by `fallback`.

    Without one, it is run again by the workload's plain loops.
    """

    stages: frozenset[str] = frozenset()
    flags: tuple[Buffer, ...] = ()
    fallback: Schedule | None = None


_UNTOUCHED = Rewritten()


class Schedule:
    """A workload's stages with their loop nests, and the trace of primitives that made them.

    Two schedules are equal when they describe the same program, whatever their traces. `smaller` is of the workload
    with narrower ranges, and runs the calls that are within those.
    """

    __slots__ = ("flow", "nests", "notes", "rewritten", "smaller", "trace", "workload")

    def __init__(
        self,
        workload: Workload,
        flow: Dataflow,
        nests: Mapping[str, Nest],
        notes: Notes,
        trace: tuple[Step, ...],
        rewritten: Rewritten = _UNTOUCHED,
        smaller: Schedule | None = None,
    ) -> None:
        self.workload, self.flow, self.nests, self.notes, self.trace = workload, flow, nests, notes, trace
        self.rewritten, self.smaller = rewritten, smaller

    def but(self, **changes: Any) -> Schedule:
        return Schedule(**{name: getattr(self, name) for name in self.__slots__} | changes)

    @staticmethod
    def of(workload: Workload) -> Schedule:
        """The schedule that computes each stage whole, in plain serial loops."""
        if not isinstance(workload, Workload):
            raise ScheduleError(f"{workload!r} is not a Workload; make one with parse_spec, trace or rlsched.Graph")
        nests = {stage.name: plain_nest(stage) for stage in workload.stages}
        return Schedule(workload, Dataflow(workload.stages), nests, (), ())

    def nest(self, stage: str) -> Nest:
        try:
            return self.nests[stage]
        except (KeyError, TypeError):
            raise ScheduleError(f"there is no stage {stage!r}; {suggest(str(stage), self.nests)}") from None

    def is_output(self, stage: Stage) -> bool:
        """A scatter, its base and a flag count too, as they must also be stored whole."""
        return not self.workload.stored.isdisjoint(stage.outputs) or stage.outputs[0] in self.rewritten.flags

    def after(self, step: Step, *changed: Nest) -> Schedule:
        nests = dict(self.nests)
        for nest in changed:
            nests[nest.stage.name] = nest
        return Schedule(self.workload, self.flow, nests, self.notes, (*self.trace, step), self.rewritten, self.smaller)

    def rewired(self, step: Step, flow: Dataflow, *changed: Nest) -> Schedule:
        """With another stage graph. A stage keeps its loops unless it is new or among `changed`."""
        known = {**self.nests, **{nest.stage.name: nest for nest in changed}}
        nests = {}
        for stage in flow.stages:
            nest = known.get(stage.name) or plain_nest(stage)
            nests[stage.name] = nest if nest.stage is stage else Nest(stage, *nest[1:])
        return Schedule(self.workload, flow, nests, self.notes, (*self.trace, step), self.rewritten, self.smaller)

    def hosts(self, nest: Nest) -> Iterator[tuple[Nest, int]]:
        """The nests around a nest, innermost first, each with the number of its loops that are around it."""
        while nest.host is not None:
            host = self.nests[nest.host]
            yield host, host.depth_of(nest.stage.name)
            nest = host

    def loops_around(self, nest: Nest) -> Sequence[Loop]:
        around: tuple[Loop, ...] = ()
        for host, depth in self.hosts(nest):
            around = host.loops[:depth] + around
        return around

    def attached(self, loop: Loop) -> list[Nest]:
        """The stages computed at a loop, producers first."""
        return [self.nests[name] for name in sorted(loop.attached, key=self.flow.order.__getitem__)]

    def family(self, nest: Nest) -> list[Nest]:
        """A nest and every nest inside it."""
        return [nest, *(n for loop in nest.loops for name in loop.attached for n in self.family(self.nests[name]))]

    def roots(self) -> list[Nest]:
        return [nest for nest in self.nests.values() if nest.host is None]

    def constant_stages(self) -> frozenset[str]:
        """The intermediates that depend on constants alone."""
        workload = self.workload
        if not workload.constants:
            return frozenset()
        return _constant_stages(self.flow, workload.inputs, workload.constants, workload.stored)

    def constant_buffers(self) -> frozenset[str]:
        """The names of the constant inputs, and of the stages that depend on them alone."""
        inputs, constants = self.workload.inputs, self.workload.constants
        return self.constant_stages().union([inputs[position].name for position in constants])

    def folded(self) -> frozenset[str]:
        """The stages that run once ahead of the calls: the constant ones, unless they are inside one that is not."""
        roots = [nest for name in self.constant_stages() if (nest := self.nests[name]).host is None]
        return frozenset([member.stage.name for root in roots for member in self.family(root)])

    def fallback(self) -> Schedule:
        return self.rewritten.fallback or Schedule.of(self.workload)

    def narrowed_in(self, whole: Workload) -> list[Symbol]:
        """Those of its symbols that have narrower ranges than the whole workload's."""
        return [own for own in self.workload.symbols if own not in whole.symbols]

    def _identity(self) -> tuple[Any, ...]:
        return (self.workload.key, self.notes, self.rewritten.fallback, self.smaller, *self.nests.values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __str__(self) -> str:
        folded = self.folded()
        lines = [f"# {key} = {value}" for key, value in self.notes]
        for nest in self.roots():
            lines += ["# once, from the constants"] * (nest.stage.name in folded) + self._format(nest, "")
        if flags := " or ".join(flag.name for flag in self.rewritten.flags):
            lines += [f"if {flags}:", textwrap.indent(str(self.fallback()), "  ")]
        if self.smaller:
            test = " and ".join(f"{own.name} <= {own.hi}" for own in self.smaller.narrowed_in(self.workload))
            lines = [
                f"if {test}:",
                textwrap.indent(str(self.smaller), "  "),
                "else:",
                textwrap.indent("\n".join(lines), "  "),
            ]
        return "\n".join(lines)

    __repr__ = __str__

    def _format(self, nest: Nest, indent: str) -> list[str]:
        lines = []
        if nest.host is not None or nest.packing or nest.padding:
            packing = ", ".join(f"{nest.stage.axes[dim].name}/{block}" for dim, block in nest.packing)
            layout = f" packed as ({packing})" * bool(packing) + f" with rows padded by {nest.padding}" * bool(
                nest.padding
            )
            lines.append(
                f"{indent}{nest.stage.name} = {nest.scope}{list(nest.sizes)}{layout}{', swizzled' * nest.is_swizzled}"
            )
        for loop in nest.loops:
            if loop.extent > 1 or loop.attached:
                notes = "".join(f", {key}={value}" for key, value in loop.notes)
                kind = "range" if loop.kind is SERIAL else loop.kind
                lines.append(f"{indent}for {loop.name} in {kind}({loop.extent}{notes}):")
                indent += "  "
            for child in self.attached(loop):
                lines += self._format(child, indent)
        instruction = nest.intrinsic or nest.tensor_core
        return [*lines, indent + format_stage(nest.stage) + (f"  # by {instruction.name}" if instruction else "")]
