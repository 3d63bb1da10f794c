"""Fusion: cutting a tape into groups of ops, each of which is one kernel or is left to PyTorch."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass

from rlsched.errors import Error
from rlsched.frontend.tape import Kind, Op, Ref, Tape, Value
from rlsched.graph.translation import Translation, Translations
from rlsched.ir.expr import Symbol

_MOST_OPS = 32
_HEAVY = (Kind.PRODUCT, Kind.CONVOLUTION)


@dataclass(eq=False)
class Group:
    """It has a translation, or the reason why not. `outputs` are the results that are needed outside it.

    If it `needs_kernel`, its values have a layout that PyTorch cannot take.
    """

    ops: list[Op]
    outputs: list[Ref]
    translation: Translation | None = None
    reason: str | None = None
    needs_kernel: bool = False

    @property
    def reads(self) -> list[Value]:
        own = {ref.value for op in self.ops for ref in op.results}
        read = [ref.value for op in self.ops for ref in op.reads if ref.value not in own]
        return list(dict.fromkeys([*read, *self.limits.values()]))

    @property
    def limits(self) -> dict[Symbol, Value]:
        return dict(op.limit for op in self.ops if op.limit)

    @property
    def arguments(self) -> list[tuple[Value, int]]:
        """The kernel's inputs and then its outputs, each as a value and the element where it starts."""
        assert self.translation
        workload, inputs, flags = self.translation
        results = [(value, 0) for value in (*(ref.value for ref in self.outputs), *flags.values())]
        return [*inputs, *results, *(inputs[position] for _, position in sorted(workload.updates.items()))]

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return self.translation.workload.symbols if self.translation else ()

    @property
    def flags(self) -> dict[str, Value]:
        return self.translation.flags if self.translation else {}


def fuse(tape: Tape, translations: Translations) -> list[Group]:
    """The groups in an order to run them in: each stands where its last op did."""
    cutter, groups = _Cutter(tape.ops), {}
    # Products choose first, or the op that makes a mask would take the scores that it is applied to.
    for first in sorted(range(len(tape.ops)), key=lambda n: tape.ops[n].kind not in _HEAVY):
        if first not in cutter.taken:
            members = cutter.grow(first)
            ops = [tape.ops[n] for n in cutter.with_prologues(members)]
            groups[members[-1]] = _group(ops, cutter.outputs(members), translations)
    return [group for _, group in sorted(groups.items())]


def _group(ops: list[Op], outputs: list[Ref], translations: Translations) -> Group:
    if ops[0].reason:
        return Group(ops, outputs, reason=ops[0].reason)
    try:
        return Group(ops, outputs, translations.of(ops, outputs))
    except Error as error:
        return Group(ops, outputs, reason=str(error).partition(";")[0])


class _Cutter:
    def __init__(self, ops: list[Op]) -> None:
        self._prologues = {op.results[0].value: n for n, op in enumerate(ops) if op.is_prologue}
        self._expanded = {value for value, n in self._prologues.items() if not ops[n].repeats}
        self.ops, self.taken = ops, set(self._prologues.values())
        self.readers: dict[Value, set[int]] = defaultdict(set)
        for position, op in enumerate(ops):
            for ref in op.reads:
                self.readers[ref.value].add(position)
            if op.limit:
                self.readers[op.limit[1]].add(position)

    def with_prologues(self, members: list[int]) -> list[int]:
        found = list(members)
        for n in found:
            found += {self._prologues[ref.value] for ref in self.ops[n].reads if ref.value in self._prologues}
        return sorted(found)

    def outputs(self, members: list[int]) -> list[Ref]:
        results = [ref for n in members for ref in self.ops[n].results]
        return [ref for ref in results if ref.value.escapes or self.readers[ref.value].difference(members)]

    def grow(self, first: int) -> list[int]:
        """Add readers in their order, up to the first that cannot join. So no outside reader precedes a member."""
        members, best = [first], 1
        while not self.ops[first].reason and len(members) < _MOST_OPS:
            inside = [self.ops[n] for n in members]
            readers = {n for op in inside for ref in op.results for n in self.readers[ref.value]}.difference(members)
            if not readers or (n := min(readers)) in self.taken or not _joins(self.ops[n], inside, self._expanded):
                break
            if any(op.overwritten for op in self.ops[members[-1] : n]):
                break
            members.append(n)
            if _is_complete([*inside, self.ops[n]], self.outputs(members)):
                best = len(members)
        self.taken.update(members[:best])
        return members[:best]


def _joins(op: Op, inside: list[Op], expanded: Container[Value]) -> bool:
    """`expanded` are the results of the prologues that convert or dequantise."""
    if op.reason or op.overwritten or op.limit:
        return False
    if inside[0].kind not in _HEAVY:
        return op.kind not in _HEAVY
    made = {ref.value: ref for member in inside for ref in member.results}
    own = [ref for ref in op.reads if ref.value in made]
    if op.kind is Kind.POINTWISE:
        return all(ref == made[ref.value].in_memory_order() for ref in own)
    # Attention that is written out: a product of two activations, a softmax along its rows, and a second product.
    others = [member for member in inside[1:] if member.kind is not Kind.POINTWISE]
    if inside[0].kind is not Kind.PRODUCT or any(
        ref.value.is_constant or ref.value in expanded for ref in inside[0].reads
    ):
        return False
    if not others:
        return op.name in ("softmax", "_softmax") and op.args[1] in (-1, len(own[0].shape) - 1)
    return len(others) == 1 and op.kind is Kind.PRODUCT and own == op.reads[:1]


def _is_complete(ops: list[Op], outputs: list[Ref]) -> bool:
    """A product's tile goes through its epilogue in registers, which a second output would prevent."""
    return ops[0].kind not in _HEAVY or len(outputs) <= 1
