"""A plan: a graph at fixed shapes, ready to run as stretches of kernels with PyTorch's ops between them."""

import contextlib
import copy
import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from rlsched import backends
from rlsched.backends import cuda
from rlsched.backends.arrays import torch_stream
from rlsched.backends.artifact import Artifact, Place
from rlsched.targets import Target
from rlsched.tuning.model import arena
from rlsched.tuning.model.fusion import Group
from rlsched.tuning.model.pytorch import Tensors, empty, fold, run_ops
from rlsched.tuning.model.tape import Ref, Tape, Value, found_in
from rlsched.tuning.model.weights import Watch
from rlsched.workloads.tracing import mapped


class _Step(NamedTuple):
    """One group in PyTorch, or a stretch of kernels. `outside` are the tensors whose addresses a stretch is given."""

    groups: list[Group]
    is_native: bool
    fresh: list[Ref]
    outside: list[Value]
    from_arena: list[Value]
    dead: list[Value]


class _Binding(NamedTuple):
    """What depends on the weights. It does not keep them alive, and goes when one of them does."""

    watch: Watch
    folded: Tensors
    chains: list[Callable[[Sequence[int]], None] | None]
    alarms: list[Any]


class Plan:
    """`kernels` has an artifact for each group that is not left to PyTorch. Any thread may call a plan."""

    def __init__(self, tape: Tape, groups: Sequence[Group], kernels: Mapping[Group, Artifact], target: Target) -> None:
        self._tape, self._target, self._on_gpu = tape, target, target.kind == "cuda"
        loaded = {artifact: backends.load(artifact, target) for artifact in set(kernels.values())}
        self._executables = {group: loaded[artifact] for group, artifact in kernels.items()}
        last = {value: n for n, group in enumerate(groups) for value in [*group.reads, *_made(group)]}
        lives = {v: (n, last[v]) for n, g in enumerate(groups) if g in kernels for v in _made(g) if not v.escapes}
        scratch = 0 if self._on_gpu else max((artifact.scratch[0] for artifact in loaded), default=0)
        self._offsets, self._arena_bytes = arena.place(lives, scratch)
        self._arenas: list[torch.Tensor] = []
        returned = {ref.value for ref in found_in(tape.outputs, Ref)}
        self._wanted = returned.union(last)
        dying: dict[Group, list[Value]] = defaultdict(list)
        for value in last.keys() - returned:
            dying[groups[last[value]]].append(value)
        self._steps: list[_Step] = []
        for is_native, run in itertools.groupby(groups, kernels.__contains__):
            for own in [list(run)] if is_native else [[group] for group in run]:
                self._steps.append(self._step(own, is_native, [value for group in own for value in dying[group]]))
        bound = {ref.value for op in tape.folds for ref in op.reads}.union(*(group.reads for group in kernels))
        self._weights = [n for n, value in tape.inputs.items() if value.is_constant and value in bound]
        self._bindings: dict[tuple[int, ...], _Binding] = {}
        self._lock = threading.Lock()

    def _step(self, groups: list[Group], is_native: bool, dead: list[Value]) -> _Step:
        reads = list(dict.fromkeys(value for group in groups for value in group.reads))
        if not is_native:
            return _Step(groups, False, [], [], [value for value in reads if value in self._offsets], dead)
        fresh = [ref for group in groups for ref in group.outputs if ref.value.escapes]
        used = dict.fromkeys([*reads, *(ref.value for ref in fresh)])
        return _Step(groups, True, fresh, [v for v in used if not (v.is_constant or v in self._offsets)], [], dead)

    def __call__(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        inputs = [*arguments, *self._tape.captured]
        tensors = {value: inputs[n] for n, value in self._tape.inputs.items()}
        with torch.no_grad(), torch_stream(str(self._target)) if self._on_gpu else contextlib.nullcontext():
            binding = self._binding([inputs[n] for n in self._weights], tensors)
            tensors |= binding.folded
            block = self._take_arena()
            for step, chain in zip(self._steps, binding.chains, strict=True):
                if chain:
                    for ref in step.fresh:
                        tensors[ref.value] = empty(ref)
                    chain([0, block.data_ptr(), *[tensors[value].data_ptr() for value in step.outside]])
                else:
                    for value in step.from_arena:
                        tensors[value] = block.narrow(0, self._offsets[value], value.nbytes).view(value.dtype)
                    run_ops(step.groups[0].ops, tensors, step.groups[0].outputs)
                for value in step.dead:
                    tensors.pop(value, None)
            if not self._on_gpu:  # There, PyTorch's allocator knows when the stream is done with it.
                self._arenas.append(block)
        outputs = mapped(lambda ref: ref.of(tensors[ref.value]), Ref, self._tape.outputs)
        # A graph that needs gradients has no plan, so an input that has them was detached on its way here.
        return tuple([y.detach() if getattr(y, "requires_grad", False) else y for y in outputs])

    def _take_arena(self) -> torch.Tensor:
        with contextlib.suppress(IndexError):
            return self._arenas.pop()
        device = str(self._target) if self._on_gpu else "cpu"
        return torch.empty(self._arena_bytes, dtype=torch.uint8, device=device)

    def _binding(self, weights: list[torch.Tensor], tensors: Tensors) -> _Binding:
        """One for each set of weights, as layers or models of one class share a graph."""
        key = tuple([weight.data_ptr() for weight in weights])
        if self._on_gpu and cuda.is_capturing():  # The folds become part of the graph, so replays see new weights.
            return self._bind(key, weights, tensors)
        with self._lock:
            if (binding := self._bindings.get(key)) is None or not binding.watch.is_current(weights):
                binding = None
                self._bindings.pop(key, None)  # Frees the old packed weights before the new are made.
                binding = self._bindings[key] = self._bind(key, weights, tensors)
        return binding

    def _bind(self, key: tuple[int, ...], weights: list[torch.Tensor], tensors: Tensors) -> _Binding:
        watch, bindings = Watch(weights), self._bindings
        folded = fold(self._tape.folds, tensors, self._wanted)
        addresses = {value: tensor.data_ptr() for value, tensor in (tensors | folded).items() if value.is_constant}
        chains = [self._chain(step, addresses) if step.is_native else None for step in self._steps]
        alarms = [weakref.ref(weight.untyped_storage(), lambda _: bindings.pop(key, None)) for weight in weights]
        return _Binding(watch, folded, chains, alarms)

    def _chain(self, step: _Step, constants: Mapping[Value, int]) -> Callable[[Sequence[int]], None]:
        def place(value: Value, start: int) -> Place:
            offset = start * value.dtype.itemsize
            if value in constants:
                return Place(0, constants[value] + offset)
            if value in self._offsets:
                return Place(1, self._offsets[value] + offset)
            return Place(2 + step.outside.index(value), offset)

        calls = []
        for group in step.groups:
            places = [place(*argument) for argument in group.arguments]
            executable = copy.copy(self._executables[group])  # It shares the code, and packs weights of its own.
            executable.setup([offset if base == 0 else 0 for base, offset in places])
            calls.append((executable, places))
        return backends.chain(calls, self._target)


def _made(group: Group) -> list[Value]:
    return [ref.value for ref in group.outputs]
