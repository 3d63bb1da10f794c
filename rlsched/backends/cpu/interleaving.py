"""Interleaving the instructions of neighbouring statements that are long chains, as a polynomial is.

Each step of a chain waits for the one before. A core looks only some dozens of instructions ahead, so it overlaps
several chains only if their steps alternate in the code.
"""

import itertools
import re
from collections.abc import Iterator, Sequence

from rlsched.backends.cpu.vector_math import EXPANSIONS
from rlsched.ir.expr import Call, Expr, Load
from rlsched.ir.rewrite import loads, nodes
from rlsched.lower.program import Store

_NAME = re.compile(r"%v\d+")


def chains_of(run: Sequence[Store], registers: int) -> Iterator[Sequence[Store]]:
    """The run in parts whose values may all be computed before any is stored. Most parts are one store."""
    if len(run) == 1 or not (needed := _registers_for(run[0].value)) or not all(_is_apart(own, run) for own in run):
        yield from ([store] for store in run)
        return
    parts = -(-len(run) // min(4, registers // needed))
    yield from (run[len(run) * n // parts : len(run) * (n + 1) // parts] for n in range(parts))


def _registers_for(value: Expr) -> int:
    """Those that one chain keeps busy, or 0 if the value is none."""
    functions = {node.op for node in nodes([value]) if isinstance(node, Call)} & EXPANSIONS.keys()
    return 8 if functions - {"exp"} else 4 * len(functions)


def _is_apart(store: Store, run: Sequence[Store]) -> bool:
    """Whether it reads nothing that the others write."""
    written = {own.place.buffer for own in run}
    reads: list[Load] = loads([store.value, *store.place.indices])
    is_alone = sum(own.place is store.place for own in run) == 1
    return is_alone and all(load.buffer not in written or load is store.place for load in reads)


def interleaved(blocks: Sequence[list[str]]) -> list[str]:
    """Lines of each block in turn. A block may use what an earlier one defines. Any branch keeps them as they are."""
    lines = list(itertools.chain(*blocks))
    if not all(line.startswith("  %") for line in lines):
        return lines
    waiting, result = {_NAME.findall(line)[0] for line in lines}, list[str]()
    left = [own[::-1] for own in blocks]
    while waiting:
        for own in filter(None, left):
            name, *operands = _NAME.findall(own[-1])
            if waiting.isdisjoint(operands):
                result.append(own.pop())
                waiting.remove(name)
    return result
