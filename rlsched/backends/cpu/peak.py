"""A loop of only fused multiply-adds.

It measures the host's peak arithmetic rate, and detects other load on the cores.
"""

import ctypes
import time

from rlsched.backends.cpu.llvm import Library, compile_module
from rlsched.targets import CpuTarget

# Enough independent chains to fill two FMA units of latency 5, and few enough to fit in 16 registers.
_CHAINS = 12


class FmaLoop:
    def __init__(self, target: CpuTarget) -> None:
        self._target = target
        self._library = Library(compile_module(_source(target), target), ["fma_loop"], target)

    def seconds(self, steps: int) -> float:
        """How long all the target's threads take over `steps` iterations each."""
        frame = (ctypes.c_int64 * 32)(steps)
        start = time.perf_counter()
        self._library.functions[0](frame)
        return time.perf_counter() - start

    def operations(self, steps: int) -> int:
        return 2 * _CHAINS * self._target.lanes * self._target.threads * steps


def _source(target: CpuTarget) -> str:
    vector, chains = f"<{target.lanes} x float>", range(_CHAINS)
    fma = f"@llvm.fmuladd.v{target.lanes}f32"
    lines = [
        f"declare {vector} {fma}({vector}, {vector}, {vector})",
        "declare void @GOMP_parallel(ptr, ptr, i32, i32)",
        "define internal void @work(ptr %frame) #0 {",
        "entry:",
        "  %steps = load i64, ptr %frame",
        "  %data = getelementptr i64, ptr %frame, i64 8",
        *(f"  %start{n} = load volatile {vector}, ptr %data, align 4" for n in [*chains, "x"]),
        "  br label %loop",
        "loop:",
        "  %i = phi i64 [0, %entry], [%next, %loop]",
        *(f"  %a{n} = phi {vector} [%start{n}, %entry], [%b{n}, %loop]" for n in chains),
        *(f"  %b{n} = call {vector} {fma}({vector} %startx, {vector} %startx, {vector} %a{n})" for n in chains),
        "  %next = add i64 %i, 1",
        "  %more = icmp slt i64 %next, %steps",
        "  br i1 %more, label %loop, label %end",
        "end:",
        *(f"  store volatile {vector} %b{n}, ptr %data, align 4" for n in chains),
        "  ret void",
        "}",
        "define void @fma_loop(ptr %frame) {",
        f"  call void @GOMP_parallel(ptr @work, ptr %frame, i32 {target.threads}, i32 0)",
        "  ret void",
        "}",
        f'attributes #0 = {{ nounwind "min-legal-vector-width"="{target.lanes * 32}" }}',
    ]
    return "\n".join(lines)
