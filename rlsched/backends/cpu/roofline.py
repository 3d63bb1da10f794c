"""A lower bound on a workload's time, from the host's measured arithmetic rate and memory bandwidth."""

import ctypes
import itertools
from collections.abc import Callable, Sequence

from rlsched.backends.cpu import allocate
from rlsched.backends.cpu.llvm import Library, compile_module
from rlsched.backends.cpu.peak import FmaLoop
from rlsched.targets import CpuTarget

_STEPS, _LEAST_BYTES = 200_000, 32 << 20
_STREAMS, _VECTORS = 4, 2  # One sequential stream gets less of the bandwidth. A step reads so many vectors of each.


class Roofline:
    """Two probes to time beside the kernels: a loop of FMAs, and a read of as many bytes as the workload touches."""

    def __init__(self, target: CpuTarget, flops: int, nbytes: int) -> None:
        self._loop = FmaLoop(target)
        self._library = Library(compile_module(_reader(target), target), ["read"], target)
        step = 4 * target.lanes * _STREAMS * _VECTORS
        steps, passes = -(-nbytes // (step * target.threads)), -(-_LEAST_BYTES // nbytes)
        self._data = allocate(target.threads * steps * step)
        self._data.fill(1)
        self._frame = (ctypes.c_int64 * 32)(self._data.ctypes.data, steps, passes)
        self._scales = flops / self._loop.operations(_STEPS), nbytes / (passes * self._data.nbytes)

    def probes(self) -> list[Callable[[], object]]:
        return [lambda: self._loop.seconds(_STEPS), lambda: self._library.functions[0](self._frame)]

    def limit(self, seconds: Sequence[float]) -> tuple[float, str]:
        """The lower bound in seconds, and whether "FMA" or "memory" sets it, given the probes' times."""
        return max(
            (own * scale, name) for own, scale, name in zip(seconds, self._scales, ("FMA", "memory"), strict=True)
        )


def _reader(target: CpuTarget) -> str:
    vector, streams = f"<{target.lanes} x float>", range(_STREAMS)
    loads, step = list(itertools.product(streams, range(_VECTORS))), f"[{_VECTORS} x {vector}]"
    lines = [
        "declare void @GOMP_parallel(ptr, ptr, i32, i32)",
        "declare i32 @omp_get_thread_num()",
        "define internal void @work(ptr %frame) #0 {",
        "entry:",
        "  %data = load ptr, ptr %frame",
        *(f"  %at{n} = getelementptr i64, ptr %frame, i64 {n}" for n in (1, 2)),
        "  %steps = load i64, ptr %at1",
        "  %passes = load i64, ptr %at2",
        "  %thread = call i32 @omp_get_thread_num()",
        "  %me = zext i32 %thread to i64",
        "  %first = mul i64 %me, %steps",
        "  %last = add i64 %first, %steps",
        *(f"  %skipped{n} = mul i64 %steps, {n * target.threads}" for n in streams),
        *(f"  %stream{n} = getelementptr {step}, ptr %data, i64 %skipped{n}" for n in streams),
        "  br label %pass",
        "pass:",
        "  %done = phi i64 [0, %entry], [%again, %passed]",
        "  br label %loop",
        "loop:",
        "  %i = phi i64 [%first, %pass], [%next, %loop]",
        *(f"  %p{n}.{v} = getelementptr {step}, ptr %stream{n}, i64 %i, i64 {v}" for n, v in loads),
        *(f"  %v{n}.{v} = load volatile {vector}, ptr %p{n}.{v}, align 4" for n, v in loads),
        "  %next = add i64 %i, 1",
        "  %more = icmp slt i64 %next, %last",
        "  br i1 %more, label %loop, label %passed",
        "passed:",
        "  %again = add i64 %done, 1",
        "  %left = icmp slt i64 %again, %passes",
        "  br i1 %left, label %pass, label %end",
        "end:",
        "  ret void",
        "}",
        "define void @read(ptr %frame) {",
        f"  call void @GOMP_parallel(ptr @work, ptr %frame, i32 {target.threads}, i32 0)",
        "  ret void",
        "}",
        f'attributes #0 = {{ nounwind "min-legal-vector-width"="{target.lanes * 32}" }}',
    ]
    return "\n".join(lines)
