"""Intrinsics: instructions that compute a small sum of products, as data. `tensorize` puts one in a loop nest."""

import functools
import re
from dataclasses import dataclass

from rlsched.errors import Error
from rlsched.ir.buffer import GLOBAL, Buffer, Packing, packed_layout
from rlsched.ir.expr import Call, Load, narrowest
from rlsched.ir.stage import REDUCERS, Stage
from rlsched.ir.workload import Workload
from rlsched.targets.cpu import INSTRUCTION_SETS, CpuTarget

INTRINSICS: dict[str, "Intrinsic"] = {}


@dataclass(frozen=True)
class Intrinsic:
    """An instruction that adds the result of `computes` to its accumulators.

    computes: one sum of `a * b` over one axis, for a vector or a matrix of results. `a` and `b` are its two inputs.
    llvm: lines of LLVM IR that define `%result` from the vectors `%acc`, `%a` and `%b`, and have no other effect. A
        narrow float comes as its bits, in an i16. Lines that start with `declare` go to the module.
    isa, features: what a CPU needs for it. The features are LLVM's names.
    cycles: from starting one to starting the next. A fused multiply-add of whole vectors takes 0.5.
    layouts: the order of each operand's elements, as `transform_layout` takes it. By default it is row-major.
    prologue: lines of LLVM IR that run at the start of each call.
    is_proven: whether it has been seen to work. If not, it is offered only after a self-test.
    """

    name: str
    computes: Workload
    llvm: str
    isa: str
    features: tuple[str, ...] = ()
    cycles: float = 0.5
    layouts: tuple[Packing, Packing] = ((), ())
    prologue: str = ""
    is_proven: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_.]*", self.name) or self.name == "none":
            raise Error(f"{self.name!r} cannot name an intrinsic; use small letters, digits, dots and underscores")
        if self.isa not in INSTRUCTION_SETS:
            raise Error(f"{self.name} is for the unknown isa {self.isa!r}; choose from: {', '.join(INSTRUCTION_SETS)}")
        stage, *others = self.computes.stages
        if others or len(stage.reduce_axes) != 1 or len(stage.axes) not in (1, 2) or not self._is_product(stage):
            raise Error(
                f"{self.name} must compute one sum of a * b over one axis, for a vector or a matrix of results; "
                "write it with Graph.reduce, and index each input by plain axes"
            )

    def _is_product(self, stage: Stage) -> bool:
        value = stage.values[0]
        if not (isinstance(value, Call) and value.op == "mul" and stage.reducer == REDUCERS["sum"](value.dtype)):
            return False
        sides = [side for side in map(narrowest, value.args) if isinstance(side, Load)]
        extents = [tuple(axis.hi + 1 for axis in side.indices if axis in stage.all_axes) for side in sides]
        buffers = tuple(side.buffer for side in sides)
        return buffers == self.computes.inputs and extents == [own.shape for own in buffers] and len(sides) == 2

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def stage(self) -> Stage:
        return self.computes.stages[0]

    @functools.cached_property
    def operands(self) -> tuple[Load, ...]:
        """The element of `a` and of `b` at a point of the stage, in buffers that have their layouts."""
        return tuple(
            Buffer(x.buffer.name, x.buffer.shape, x.dtype, GLOBAL, packed_layout(x.buffer.shape, layout))[x.indices]
            for x, layout in zip(self.stage.loads, self.layouts, strict=True)
        )

    def runs_on(self, target: CpuTarget) -> bool:
        return target.isa == self.isa and {f"+{own}" for own in self.features} <= {*target.llvm_features.split(",")}


def register_intrinsic(intrinsic: Intrinsic) -> None:
    """Let `tensorize` name it, and the search offer it."""
    if INTRINSICS.setdefault(intrinsic.name, intrinsic) != intrinsic:
        raise Error(f"another intrinsic is called {intrinsic.name}; give this one a name of its own")
