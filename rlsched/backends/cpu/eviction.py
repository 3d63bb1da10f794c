"""Dropping memory from every cache of an x86 CPU, so that a kernel can be timed as it runs in a large model."""

import ctypes
from collections.abc import Iterable

import numpy as np

from rlsched.backends.cpu.llvm import Library, compile_module
from rlsched.targets import CpuTarget

_SOURCE = """
declare void @llvm.x86.{flush}(ptr)
declare void @llvm.x86.sse2.mfence()
define void @evict(ptr %frame) nounwind "target-features"="{features}" {{
entry:
  %first = load ptr, ptr %frame
  %end.at = getelementptr ptr, ptr %frame, i64 1
  %end = load ptr, ptr %end.at
  br label %line
line:
  %at = phi ptr [%first, %entry], [%next, %line]
  call void @llvm.x86.{flush}(ptr %at)
  %next = getelementptr i8, ptr %at, i64 64
  %more = icmp ult ptr %next, %end
  br i1 %more, label %line, label %done
done:
  call void @llvm.x86.sse2.mfence()
  ret void
}}
"""


def can_evict(target: CpuTarget) -> bool:
    return target.triple.startswith("x86_64")


class Evictor:
    def __init__(self, target: CpuTarget) -> None:
        is_quick = "+clflushopt" in target.llvm_features.split(",")
        flush, features = ("clflushopt", "+sse2,+clflushopt") if is_quick else ("sse2.clflush", "+sse2")
        source = f'target triple = "{target.triple}"\n' + _SOURCE.format(flush=flush, features=features)
        self._library, self._most = Library(compile_module(source, target), ["evict"], target), 4 * target.caches[2]

    def __call__(self, blocks: Iterable[np.ndarray]) -> None:
        """A block that is far larger than the caches evicts itself as it is read."""
        for block in (own for own in blocks if 0 < own.nbytes <= self._most):
            self._library.functions[0]((ctypes.c_int64 * 2)(start := block.ctypes.data, start + block.nbytes))
