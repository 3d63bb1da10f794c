"""Placing intermediate results in one block of memory, so that a dead one's place is used again."""

from collections.abc import Callable, Mapping

from rlsched.backends.cpu.codegen import aligned
from rlsched.frontend.tape import Value


def place(
    lives: Mapping[Value, tuple[int, int]], start: int, nbytes: Callable[[Value], int]
) -> tuple[dict[Value, int], int]:
    """Each value's offset, from `start` on, and the block's size. A life is its first and last step, inclusive."""
    offsets: dict[Value, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end, last step
    size = start = aligned(start)
    for value, (first, last) in sorted(lives.items(), key=lambda item: item[1][0]):
        live, offset, length = sorted(own for own in live if own[2] >= first), start, aligned(nbytes(value))
        for low, high, _ in live:
            if offset + length <= low:
                break
            offset = high
        offsets[value], size = offset, max(size, offset + length)
        live.append((offset, offset + length, last))
    return offsets, size
