"""Register pressure in an unrolled reduction.

Neighbouring taps of a convolution read the same elements. LLVM loads each once and keeps it, and if the registers run
out it spills accumulators, which costs far more than loading the element again.
"""

import itertools
from collections.abc import Sequence

from rlsched.ir.buffer import REGISTER
from rlsched.ir.expr import Load
from rlsched.ir.rewrite import loads
from rlsched.lower.program import Store

# This fence emits no instruction, but LLVM neither merges nor moves loads across it.
BARRIER = '  fence syncscope("singlethread") seq_cst'
# The usable share of the registers. LLVM also hoists loads, so it needs some to spare.
_USABLE = 0.85


def pieces(run: Sequence[Store], registers: int) -> list[Sequence[Store]]:
    """Cut a run of accumulator stores into its reduction steps, unless the shared loads fit in the registers."""
    if any(store.place.buffer.scope != REGISTER for store in run):
        return [run]
    starts, written = [0], set[Load]()
    for n, store in enumerate(run):
        if store.place in written:
            starts.append(n)
            written = set()
        written.add(store.place)
    if len(starts) == 1 or len(written) + _most_kept(run) <= _USABLE * registers:
        return [run]
    return [run[start:stop] for start, stop in itertools.pairwise([*starts, len(run)])]


def _most_kept(run: Sequence[Store]) -> int:
    """The largest number of loaded values that are live at once."""
    spans: dict[Load, tuple[int, int]] = {}
    for n, store in enumerate(run):
        for load in loads([store.value]):
            if load.buffer.scope != REGISTER:
                spans[load] = spans.get(load, (n, n))[0], n
    changes = [0] * (len(run) + 1)
    for first, last in spans.values():
        changes[first] += 1
        changes[last + 1] -= 1
    return max(itertools.accumulate(changes))
