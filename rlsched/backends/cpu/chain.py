"""Many kernels, one after another, in a single call from Python."""

import array
import ctypes
import functools
from collections.abc import Sequence

from rlsched.backends.artifact import Place
from rlsched.backends.cpu import Executable
from rlsched.backends.cpu.llvm import Library, compile_module
from rlsched.targets import CpuTarget

# A job is the address of a table, followed by the bases. The table holds the largest argument count of any kernel; then
# each kernel's address, argument count and one (base, offset) for each argument; and last a null. For a
# negative base, the argument is read from the address that its complement gives.
_SOURCE = """
define void @chain(ptr %job) nounwind {
entry:
  %table = load ptr, ptr %job
  %bases = getelementptr i64, ptr %job, i64 1
  %most = load i64, ptr %table
  %frame = alloca i64, i64 %most
  %first = getelementptr i64, ptr %table, i64 1
  br label %kernel
kernel:
  %row = phi ptr [%first, %entry], [%next.pair, %call]
  %function = load ptr, ptr %row
  %is.last = icmp eq ptr %function, null
  br i1 %is.last, label %done, label %head
head:
  %count.at = getelementptr i64, ptr %row, i64 1
  %count = load i64, ptr %count.at
  %pairs = getelementptr i64, ptr %row, i64 2
  br label %argument
argument:
  %n = phi i64 [0, %head], [%next.n, %argument]
  %pair = phi ptr [%pairs, %head], [%next.pair, %argument]
  %given = load i64, ptr %pair
  %sign = ashr i64 %given, 63
  %which = xor i64 %given, %sign
  %base.at = getelementptr i64, ptr %bases, i64 %which
  %base = load i64, ptr %base.at
  %offset.at = getelementptr i64, ptr %pair, i64 1
  %offset = load i64, ptr %offset.at
  %address = add i64 %base, %offset
  %slot = getelementptr i64, ptr %frame, i64 %n
  store i64 %address, ptr %slot
  %is.read = icmp slt i64 %given, 0
  %pointer = inttoptr i64 %address to ptr
  %source = select i1 %is.read, ptr %pointer, ptr %slot
  %value = load i64, ptr %source
  store i64 %value, ptr %slot
  %next.n = add i64 %n, 1
  %next.pair = getelementptr i64, ptr %pair, i64 2
  %has.more = icmp ult i64 %next.n, %count
  br i1 %has.more, label %argument, label %call
call:
  call void %function(ptr %frame)
  br label %kernel
done:
  ret void
}
"""


@functools.cache
def _loop(target: CpuTarget) -> Library:
    return Library(compile_module(f'target triple = "{target.triple}"\n{_SOURCE}', target), ["chain"], target)


class Chain:
    def __init__(self, calls: Sequence[tuple[Executable, Sequence[Place]]], target: CpuTarget) -> None:
        self._run, self._calls = _loop(target).functions[0], calls
        rows = []
        for executable, places in calls:
            frame = [*places, *(Place(0, address) for address in executable.folded[1]), Place(1, 0)]
            entry = ctypes.cast(executable.entry, ctypes.c_void_p).value or 0
            rows.append([entry, len(frame), *(number for place in frame for number in place)])
        self._table = array.array("q", [max(row[1] for row in rows), *(n for row in rows for n in row), 0])
        self._address = self._table.buffer_info()[0]

    def __call__(self, bases: Sequence[int]) -> None:
        self._run(array.array("q", [self._address, *bases]).tobytes())
