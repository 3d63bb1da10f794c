"""Timing each kernel beside PyTorch's own ops, in the model's order and on its weights, so with its cold caches."""

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from rlsched import backends
from rlsched.backends.artifact import Artifact
from rlsched.errors import BAD_INDEX
from rlsched.frontend.internals import keep_gpu_busy, without_autocast
from rlsched.frontend.tape import Value
from rlsched.graph.fusion import Group
from rlsched.graph.pytorch import Tensors, run_ops
from rlsched.ir.expr import Symbol
from rlsched.ir.sizes import value_at
from rlsched.measure import stalls
from rlsched.measure.locks import exclusive_use
from rlsched.runtime.arrays import torch_stream
from rlsched.runtime.marks import address
from rlsched.targets import Target

_ROUNDS = 5  # after one that warms up
_HEAD_START_CYCLES = 2_000_000  # about a millisecond


class _Middling(dict[Symbol, int]):
    """A workload's middling timed sizes. A symbol that it lacks is at its low end."""

    def __init__(self, group: Group) -> None:
        assert group.translation
        samples = group.translation.workload.samples
        super().__init__(samples[len(samples) // 2].sizes)

    def __missing__(self, symbol: Symbol) -> int:
        return symbol.lo

    def __bool__(self) -> bool:
        return True


Way = Callable[[], None]


def time_beside_pytorch(
    kernels: Mapping[Group, Artifact], constants: Tensors, target: Target
) -> dict[Group, tuple[float, float]]:
    """Each group's seconds in PyTorch, and as a kernel. Activations are made up, so no input is read or changed.

    A group is left out if PyTorch refuses those as indices or divisors, or on a GPU, where that is fatal, if it might.
    """
    on_gpu = target.kind == "cuda"
    with torch.no_grad(), without_autocast(), torch_stream(str(target)) if on_gpu else contextlib.nullcontext():
        ways = _ways({g: own for g, own in kernels.items() if not (on_gpu and g.flags)}, constants, target)
        ways = {group: pair for group, pair in ways.items() if not (group.flags or group.symbols) or _succeeds(pair[0])}
        timers = [_pytorch_seconds, _gpu_seconds] if on_gpu else [_cpu_timer()] * 2
        times = _medians([(timers[side], pair[side]) for side in (0, 1) for pair in ways.values()], target)
    return dict(zip(ways, zip(times[: len(ways)], times[len(ways) :], strict=True), strict=True))


def time_kernels(kernels: Mapping[Group, Artifact], constants: Tensors, target: Target) -> dict[Group, float]:
    """Each group's seconds as a kernel on a CPU."""
    ways, timer = _ways(kernels, constants, target), _cpu_timer()
    return dict(zip(ways, _medians([(timer, pair[1]) for pair in ways.values()], target, 3 * _ROUNDS), strict=True))


def _cpu_timer() -> Callable[[Way], float]:
    """A stalled sample is not taken again at once, as its caches would then be warm."""
    return stalls.Stopwatch(patience=0).sample


def _medians(turns: Sequence[tuple[Callable[[Way], float], Way]], target: Target, count: int = _ROUNDS) -> list[float]:
    with exclusive_use(target):
        rounds = [[timer(way) for timer, way in turns] for _ in range(1 + count)][1:]
    return list(map(stalls.median, zip(*rounds, strict=True)))


def _ways(kernels: Mapping[Group, Artifact], constants: Tensors, target: Target) -> dict[Group, tuple[Way, Way]]:
    """For each group, a call of PyTorch's ops and one of its kernel."""
    loaded = {own: backends.load(own, target) for own in set(kernels.values())}

    @functools.cache
    def stand_in(size: int, dtype: torch.dtype, device: torch.device, number: int, has_indices: bool) -> torch.Tensor:
        if has_indices and not dtype.is_floating_point:
            return torch.zeros(size, dtype=dtype, device=device)
        return torch.linspace(1, 1.9, size, dtype=torch.float32, device=device).to(dtype)

    def both_ways(group: Group) -> tuple[Callable[[], None], Callable[[], None]]:
        values: list[Value] = [*group.reads, *(ref.value for ref in group.outputs), *group.flags.values()]
        sizes, reads = _Middling(group), group.reads
        tensors = {
            v: constants[v]
            if v.is_constant
            else stand_in(value_at(v.size, sizes), v.dtype, v.device, n, BAD_INDEX in group.flags)
            for n, v in enumerate(values)
        }
        addresses = [address(tensors[value]) + start * value.dtype.itemsize for value, start in group.arguments]
        addresses += map(sizes.__getitem__, group.symbols)
        (executable := copy.copy(loaded[kernels[group]])).setup(addresses)

        def in_pytorch() -> None:
            run_ops(group.ops, {value: tensors[value] for value in reads}, group.outputs, sizes)

        def as_kernel(_: Tensors = tensors) -> None:  # It keeps the memory behind the addresses alive.
            executable.run(addresses)

        return in_pytorch, as_kernel

    return {group: both_ways(group) for group in kernels}


def _succeeds(run: Callable[[], None]) -> bool:
    try:
        run()
    except (IndexError, RuntimeError):
        return False
    return True


def _pytorch_seconds(run: Callable[[], None]) -> float:
    """On the device, or on the host if that takes longer. Kernels cost the host nothing, as they share one launch."""
    spent: list[float] = []

    def clocked() -> None:
        began = time.perf_counter()
        run()
        spent.append(time.perf_counter() - began)

    return max(_gpu_seconds(clocked), *spent)


def _gpu_seconds(run: Callable[[], None]) -> float:
    """The launches queue up behind a kernel that only waits, so the time that Python takes over them is left out."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    keep_gpu_busy(_HEAD_START_CYCLES)
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
