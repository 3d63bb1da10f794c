"""A loop of only fused multiply-adds, or of only one intrinsic.

It measures the host's peak arithmetic rate, and detects other load on the cores.
"""

import ctypes
import re
import time

from rlsched.backends.cpu import allocate
from rlsched.backends.cpu.llvm import Library, compile_module
from rlsched.backends.cpu.values import TYPES
from rlsched.targets import CpuTarget, Intrinsic

# Enough independent chains to fill two FMA units of latency 5, and few enough to fit in 16 registers.
_CHAINS = 12
_MATRIX_CHAINS = 4
_FRAME_BYTES = 4096


class FmaLoop:
    def __init__(self, target: CpuTarget, intrinsic: Intrinsic | None = None) -> None:
        self._target, self._products = target, intrinsic.stage.points if intrinsic else target.lanes
        self._chains = _CHAINS if not intrinsic or len(intrinsic.stage.axes) == 1 else _MATRIX_CHAINS
        source = _source(target, intrinsic, range(self._chains))
        self._library = Library(compile_module(source, target), ["fma_loop"], target)
        # An intrinsic's loop loads an operand at each step, and a load across two cache lines would halve its rate.
        self._frame = (ctypes.c_int64 * (_FRAME_BYTES // 8)).from_buffer(allocate(_FRAME_BYTES).data)
        ctypes.memset(self._frame, 0, _FRAME_BYTES)  # Stray bytes could be subnormal numbers, which are slow.

    def seconds(self, steps: int) -> float:
        """How long all the target's threads take over `steps` iterations each."""
        self._frame[0] = steps
        start = time.perf_counter()
        self._library.functions[0](self._frame)
        return time.perf_counter() - start

    def operations(self, steps: int) -> int:
        return 2 * self._chains * self._products * self._target.threads * steps


def _source(target: CpuTarget, intrinsic: Intrinsic | None, chains: range) -> str:
    vector = left = right = f"<{target.lanes} x float>"
    fma = f"@llvm.fmuladd.v{target.lanes}f32"
    step = f"declare {vector} {fma}({vector}, {vector}, {vector})\n"
    step += f"%result = call {vector} {fma}({vector} %b, {vector} %b, {vector} %acc)"
    prologue, shared = [], "a|b"
    if intrinsic:
        elements, step = (intrinsic.stage.target, *intrinsic.operands), intrinsic.llvm
        vector, left, right = (f"<{own.buffer.size} x {TYPES[own.dtype]}>" for own in elements)
        prologue = intrinsic.prologue.split("\n")
    if intrinsic and len(chains) == _CHAINS:  # With operands that never change, LLVM could multiply before the loop.
        step, shared = f"%b = load volatile {right}, ptr %data, align 4\n{step}", "a|data"
    body = [
        re.sub(rf"%(?!(?:{shared})\b)(\w+)", rf"%\1.{n}", line.strip()) for n in chains for line in step.split("\n")
    ]
    lines = [
        *{line for line in body + prologue if line.startswith("declare")},
        "declare void @GOMP_parallel(ptr, ptr, i32, i32)",
        "define internal void @work(ptr %frame) #0 {",
        "entry:",
        *(line for line in prologue if not line.startswith("declare")),
        "  %steps = load i64, ptr %frame",
        "  %data = getelementptr i64, ptr %frame, i64 8",
        *(f"  %start{n} = load volatile {vector}, ptr %data, align 4" for n in chains),
        *(f"  %{name} = load volatile {kind}, ptr %data, align 4" for name, kind in (("a", left), ("b", right))),
        "  br label %loop",
        "loop:",
        "  %i = phi i64 [0, %entry], [%next, %loop]",
        *(f"  %acc.{n} = phi {vector} [%start{n}, %entry], [%result.{n}, %loop]" for n in chains),
        *(line for line in body if not line.startswith("declare")),
        "  %next = add i64 %i, 1",
        "  %more = icmp slt i64 %next, %steps",
        "  br i1 %more, label %loop, label %end",
        "end:",
        *(f"  store volatile {vector} %result.{n}, ptr %data, align 4" for n in chains),
        "  ret void",
        "}",
        "define void @fma_loop(ptr %frame) {",
        f"  call void @GOMP_parallel(ptr @work, ptr %frame, i32 {target.threads}, i32 0)",
        "  ret void",
        "}",
        f'attributes #0 = {{ nounwind "min-legal-vector-width"="{target.lanes * 32}" }}',
    ]
    return "\n".join(lines)
