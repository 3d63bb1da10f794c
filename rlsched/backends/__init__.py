"""Back ends: code generation, loading and launching."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from rlsched.backends import cpu, cuda
from rlsched.backends.artifact import Artifact, Place
from rlsched.backends.cpu import chain as cpu_chain
from rlsched.backends.cuda import chain as cuda_chain
from rlsched.errors import Error
from rlsched.lower import Pass, lower
from rlsched.schedule import Schedule
from rlsched.targets import CpuTarget, Target


class Executable(Protocol):
    """Both methods take the addresses of the inputs and the outputs, and then the sizes. `setup` folds the constants.

    While `poisons` is set, new scratch and folded memory is filled with NaN, so that correct values left by an earlier
    kernel cannot hide a missing write.
    """

    poisons: bool

    def setup(self, addresses: Sequence[int]) -> None: ...
    def run(self, addresses: Sequence[int]) -> None: ...


def build(schedule: Schedule, target: Target, passes: Sequence[tuple[int, Pass]] = ()) -> Artifact:
    program = lower(schedule, target, passes)
    if target.kind != "cpu" and len(program.versions()) > 1:
        raise Error("only a CPU kernel can choose among schedules at run time; leave out split_range and winograd")
    return cpu.build(program, target) if isinstance(target, CpuTarget) else cuda.build(program, target)


def require_device(target: Target) -> None:
    if not target.runnable:
        raise Error(f"{target} is not a device of this machine, so nothing can run on it; trials=0 gives its source")


def load(artifact: Artifact, target: Target) -> Executable:
    require_device(target)
    return cpu.Executable(artifact, target) if isinstance(target, CpuTarget) else cuda.Executable(artifact, target)


def chain(calls: Sequence[tuple[Any, Sequence[Place]]], target: Target) -> Callable[[Sequence[int]], None]:
    """A function that takes the base addresses and runs the executables in order.

    Each executable must already be set up, and comes with the places of its arguments.
    """
    return cpu_chain.Chain(calls, target) if isinstance(target, CpuTarget) else cuda_chain.Chain(calls)


def scratch_bytes(artifact: Artifact, target: Target) -> int:
    """What a chain needs at the start of base 1 for this kernel."""
    return artifact.scratch[0] if isinstance(target, CpuTarget) else cuda_chain.scratch_offsets(artifact)[-1]
