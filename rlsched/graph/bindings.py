"""The part of a plan that depends on the weights: folded tensors and packed copies, kept in step with them."""

import copy
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from rlsched.backends import Executable, cpu
from rlsched.errors import FAULTS, NOT_INT4
from rlsched.frontend.tape import Op, Tape, Value, fits_int4
from rlsched.graph import packed
from rlsched.graph.fusion import Group
from rlsched.graph.picking import picker
from rlsched.graph.pytorch import Tensors, fold
from rlsched.runtime import forks
from rlsched.runtime.marks import address, places, summary
from rlsched.runtime.weights import Stamp, stamp

# Given the kernels that are set up and the constants' addresses, makes what a call runs.
Linker = Callable[[Mapping[Group, Executable], Mapping[Value, int]], Any]


class Binding(NamedTuple):
    """For one set of weights. It does not keep them alive, and goes when one of them does."""

    stamps: dict[Value, Stamp]
    folded: Tensors
    executables: dict[Group, Executable]
    linked: Any = None
    owners: tuple[int, ...] = ()  # the weights' ids
    alarms: Sequence[Any] = ()
    compared_bytes: int = 0
    summary: object = None  # of the watched weights, when they were last found unchanged


class Bindings(dict[tuple[int, ...], Binding]):
    """By the weights' addresses: there is one for each set, as layers or models of one class share a graph.

    `packing` are the groups whose kernels keep a copy of a constant, and `wanted` the values that a call reads.
    """

    def __init__(
        self,
        tape: Tape,
        executables: Mapping[Group, Executable],
        packing: Collection[Group],
        wanted: Collection[Value],
        is_frozen: bool,
    ) -> None:
        self._folds, self._executables, self._wanted = tape.folds, executables, wanted
        folded = {ref.value for op in tape.folds for ref in op.reads}
        read, copied = (folded.union(*(group.reads for group in own)) for own in (executables, packing))
        self._weights = [value for value in tape.inputs.values() if value.is_constant and value in read]
        self.copied = [value for value in self._weights if value in copied]
        self._watched = [] if is_frozen else self.copied
        self._lock = forks.lock()

    def current(self, tensors: Tensors, link: Linker) -> Binding:
        """Only what depends on a weight that has changed is made again."""
        with self._lock:
            now = summary([tensors[value] for value in self._watched])
            if (old := self.get(key := self._key(tensors))) is None:
                changed, old = self._watched, Binding({}, {}, {})
            elif now and now == old.summary:
                return old
            elif not (changed := [value for value, own in old.stamps.items() if not own.holds(tensors[value])]):
                self[key] = old._replace(summary=now)
                return old
            # The outdated copies are freed before the new are made, also if the same tensors have moved.
            owners, old = tuple(id(tensors[value]) for value in self._weights), self._without(old, changed)
            for outdated in [key, *(at for at, own in list(self.items()) if own.owners == owners)]:
                self.pop(outdated, None)
            if not all(fits_int4(tensors[own]) for own in self.copied if own.is_int4 and own not in old.stamps):
                raise FAULTS[NOT_INT4]()
            fresh = stamp([tensors[value] for value in changed], beside=list(tensors.values()))
            stamps = old.stamps | dict(zip(changed, fresh, strict=True))
            new, key = self.made(tensors, link, old), self._key(tensors)
            forget = _forgetter(weakref.ref(self), key)
            alarms = [weakref.ref(tensors[value].untyped_storage(), forget) for value in self._weights]
            compared = sum(value.nbytes for value, own in stamps.items() if not own.is_free)
            self[key] = new = new._replace(stamps=stamps, owners=owners, alarms=alarms, compared_bytes=compared)
            return new

    def finder(self, positions: Mapping[Value, int]) -> Callable[[Sequence[Any]], Binding | None]:
        """A quick `current` on a call's inputs, which gives None unless nothing has changed since that last ran."""
        weights, watched = (picker([positions[value] for value in own]) for own in (self._weights, self._watched))
        is_watching = bool(self._watched)

        def find(inputs: Sequence[Any]) -> Binding | None:
            found = self.get(places(weights(inputs)))
            if found is None or not is_watching:
                return found
            return found if found.summary and summary(watched(inputs)) == found.summary else None

        return find

    def _key(self, tensors: Tensors) -> tuple[int, ...]:
        return places([tensors[value] for value in self._weights])

    def _without(self, binding: Binding, changed: Collection[Value]) -> Binding:
        outdated = set(changed)
        for op in self._folds:
            if any(ref.value in outdated for ref in op.reads):
                outdated.update(ref.value for ref in op.results)
        return Binding(
            {value: own for value, own in binding.stamps.items() if value not in outdated},
            {value: own for value, own in binding.folded.items() if value not in outdated},
            {group: own for group, own in binding.executables.items() if outdated.isdisjoint(group.reads)},
        )

    def made(self, tensors: Tensors, link: Linker, kept: Binding | None = None) -> Binding:
        """From the weights as they are now, and what is `kept` of an earlier binding. It watches nothing."""
        kept = kept or Binding({}, {}, {})
        known = tensors | kept.folded
        folded = kept.folded | fold(_needed(self._folds, known, self._wanted), known, self._wanted)
        addresses = {value: address(tensor) for value, tensor in (tensors | folded).items() if value.is_constant}
        executables = dict(kept.executables)
        for group in (group for group in self._executables if group not in executables):
            executables[group] = copy.copy(self._executables[group])  # It shares the code, and packs for itself.
            given = [addresses[v] + start * v.dtype.itemsize if v.is_constant else 0 for v, start in group.arguments]
            executables[group].setup(given + [symbol.lo for symbol in group.symbols])
            if isinstance(own := executables[group], cpu.Executable):
                own.replace_folded(packed.shared)
        return Binding({}, folded, executables, link(executables, addresses))


def _forgetter(bindings: Callable[[], Bindings | None], key: tuple[int, ...]) -> Callable[[Any], Any]:
    return lambda _: (own := bindings()) and own.pop(key, None)


def _needed(folds: Sequence[Op], known: Collection[Value], wanted: Collection[Value]) -> list[Op]:
    """Those that it takes to compute the `wanted` values from the `known`."""
    missing, ops = set(wanted).difference(known), []
    for op in reversed(folds):
        if any(ref.value in missing for ref in op.results):
            ops.append(op)
            missing.update(ref.value for ref in op.reads if ref.value not in known)
    return ops[::-1]
