"""A plan: a graph for a range of sizes, ready to run as stretches of kernels with PyTorch's ops between them."""

import contextlib
import ctypes
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rlsched import backends
from rlsched.backends import Executable, cuda
from rlsched.backends.artifact import Artifact, Place
from rlsched.errors import BAD_INDEX, FAULTS
from rlsched.frontend import internals
from rlsched.frontend.tape import Nested, Ref, Tape, Value
from rlsched.graph import arena
from rlsched.graph.bindings import Bindings
from rlsched.graph.fusion import Group
from rlsched.graph.pytorch import empty, run_ops
from rlsched.ir.sizes import Sizes, value_at, varies
from rlsched.runtime import forks
from rlsched.runtime.arrays import torch_stream
from rlsched.runtime.marks import address
from rlsched.targets import Target

_Chain = Callable[[Sequence[int]], None]


class _Step(NamedTuple):
    """One group in PyTorch, or a stretch of kernels. `outside` are the tensors whose addresses a stretch is given.

    `flags` has the kind of each fault that its kernels can find, and the value in which they report it. `fresh` has
    each result that is a tensor of its own, with the number of its form.
    """

    groups: list[Group]
    is_native: bool
    fresh: list[tuple[Value, int]]
    outside: list[Value]
    from_arena: list[Value]
    dead: list[Value]
    flags: Sequence[tuple[str, Value]] = ()


class _Layout(NamedTuple):
    """Of the arena. It serves every call whose intermediates round up to the same powers of two."""

    offsets: dict[Value, int]
    nbytes: int


class Plan:
    """`kernels` has an artifact for each group that is not left to PyTorch. Any thread may call a plan."""

    def __init__(
        self, tape: Tape, groups: Sequence[Group], kernels: Mapping[Group, Artifact], target: Target, is_frozen: bool
    ) -> None:
        self._tape, self._target, self._on_gpu = tape, target, target.kind == "cuda"
        loaded = {artifact: backends.load(artifact, target) for artifact in set(kernels.values())}
        last = {value: n for n, group in enumerate(groups) for value in [*group.reads, *_made(group)]}
        lives = {v: (n, last[v]) for n, g in enumerate(groups) if g in kernels for v in _made(g) if not v.escapes}
        lives |= {flag: (n, len(groups)) for n, g in enumerate(groups) if g in kernels for flag in g.flags.values()}
        scratch = max((backends.scratch_bytes(artifact, target) for artifact in loaded), default=0)
        self._lives, self._scratch, self._layouts = lives, scratch, dict[tuple[int, ...], _Layout]()
        self._varying = list(dict.fromkeys(value.size for value in lives if varies(value.size)))
        self._symbols = list(dict.fromkeys(own for g in kernels for own in g.symbols if own not in g.limits))
        self._forms: dict[tuple[Any, ...], Ref] = {}  # one of the fresh results of each dtype, shape and strides
        self._arenas: list[torch.Tensor] = []
        self._outputs = Nested(tape.outputs)
        returned = {ref.value for ref in self._outputs.refs}
        dying: dict[Group, list[Value]] = defaultdict(list)
        # Only what a call holds as a tensor is freed, and only if PyTorch may allocate after that.
        seen = {value for group in groups if group not in kernels for value in [*group.reads, *_made(group)]}
        for value in {own for own in last if seen and (own in seen or own.escapes)} - returned:
            dying[groups[last[value]]].append(value)
        self._steps: list[_Step] = []
        for is_native, run in itertools.groupby(groups, kernels.__contains__):
            for own in [list(run)] if is_native else [[group] for group in run]:
                self._steps.append(self._step(own, is_native, [value for group in own for value in dying[group]]))
        fresh = {ref for group in kernels for ref in group.outputs}
        self._returned = [(ref, ref in fresh) for ref in self._outputs.refs]
        packing = [group for group, artifact in kernels.items() if artifact.folded]
        executables = {group: loaded[artifact] for group, artifact in kernels.items()}
        self._bindings = Bindings(tape, executables, packing, returned.union(last), is_frozen)
        self._copied = [position for position, value in tape.inputs.items() if value in set(self._bindings.copied)]
        self.compared_bytes = 0  # of weights, by the latest call
        self.quickly = self._quick_call()

    def release(self) -> None:
        """Free the packed weights and the arenas, until the next call."""
        self._bindings.clear()
        self._arenas.clear()

    def writes_a_weight(self, arguments: Sequence[Any], sizes: Sizes) -> bool:
        """Whether an input that the graph writes overlaps one that it folds or packs. None did when it was recorded."""
        if not (self._tape.written and self._copied):
            return False
        inputs, values = [*arguments, *self._tape.captured], self._tape.inputs
        written, copied = (
            np.array([(start := address(inputs[n]), start + value_at(values[n].nbytes, sizes)) for n in own])
            for own in (self._tape.written, self._copied)
        )
        return bool(((written[:, :1] < copied[:, 1]) & (copied[:, 0] < written[:, 1:])).any())

    def _step(self, groups: list[Group], is_native: bool, dead: list[Value]) -> _Step:
        reads = list(dict.fromkeys(value for group in groups for value in group.reads))
        if not is_native:
            return _Step(groups, False, [], [], [value for value in reads if value in self._lives], dead)
        fresh = [ref for group in groups for ref in group.outputs if ref.value.escapes]
        used = dict.fromkeys([*reads, *(ref.value for ref in fresh)])
        outside = [value for value in used if not (value.is_constant or value in self._lives)]
        flags = [pair for group in groups for pair in group.flags.items()]
        return _Step(groups, True, [(ref.value, self._form(ref)) for ref in fresh], outside, [], dead, flags)

    def _form(self, ref: Ref) -> int:
        self._forms.setdefault(form := (ref.value.dtype, ref.shape, ref.strides), ref)
        return list(self._forms).index(form)

    def _layout(self, key: tuple[int, ...]) -> _Layout:
        if key not in self._layouts:
            counts = {size: 1 << bits for size, bits in zip(self._varying, key, strict=True)}
            placed = arena.place(self._lives, self._scratch, lambda v: counts.get(v.size, v.size) * v.dtype.itemsize)
            self._layouts[key] = _Layout(*placed)
        return self._layouts[key]

    def __call__(self, arguments: Sequence[Any], sizes: Sizes) -> tuple[Any, ...]:
        forks.follow_torch()
        inputs = [*arguments, *self._tape.captured]
        tensors = dict(zip(self._tape.inputs.values(), map(inputs.__getitem__, self._tape.inputs), strict=True))
        stream = torch_stream(str(self._target)) if self._on_gpu else contextlib.nullcontext()
        with torch.no_grad(), internals.without_autocast(), stream:  # The tape has autocast's casts.
            if self._on_gpu and cuda.is_capturing():  # The folds become part of the graph, so replays see new weights.
                binding = self._bindings.made(tensors, self._link)
            else:
                binding = self._bindings.current(tensors, self._link)
                self.compared_bytes = binding.compared_bytes
            tensors |= binding.folded
            key = tuple([(value_at(size, sizes) - 1).bit_length() for size in self._varying])
            (offsets, nbytes), forms = self._layout(key), [ref.at(sizes) for ref in self._forms.values()]
            block = self._take_arena(nbytes)
            bases = [0, block.data_ptr(), *map(sizes.__getitem__, self._symbols)]
            if self._tape.written:  # First, as a call that raises has made some of its writes.
                torch.autograd.graph.increment_version([inputs[position] for position in self._tape.written])
            for step, chain in zip(self._steps, binding.linked(key), strict=True):
                if chain:
                    for value, form in step.fresh:
                        tensors[value] = empty(forms[form])
                    chain([*bases, *[tensors[value].data_ptr() for value in step.outside]])
                    self._raise_faults(step, block, offsets)
                else:
                    for value in step.from_arena:
                        tensors[value] = block.narrow(0, offsets[value], value_at(value.nbytes, sizes)).view(
                            value.dtype
                        )
                    run_ops(step.groups[0].ops, tensors, step.groups[0].outputs, sizes)
                for value in step.dead:
                    tensors.pop(value, None)
            if not self._on_gpu:  # There, PyTorch's allocator knows when the stream is done with it.
                self._arenas.append(block)
        found = [tensors[r.value] if is_fresh else r.at(sizes).of(tensors[r.value]) for r, is_fresh in self._returned]
        outputs = self._outputs.filled(found, sizes)
        # A graph that needs gradients has no plan, so an input that has them was detached on its way here.
        return tuple([y.detach() if getattr(y, "requires_grad", False) else y for y in outputs])

    def _quick_call(self) -> Callable[[Sequence[Any]], tuple[Any, ...] | None] | None:
        """For one stretch of CPU kernels of fixed sizes that only makes new tensors, a call with the least Python.

        It gives None if the call needs the full path, as the first does and one after a change to a weight.
        """
        (step, *others), tape, refs = self._steps, self._tape, self._outputs.refs
        is_plain = not (others or step.flags or tape.written or self._on_gpu or self._symbols or self._outputs.varies)
        fresh = [value for value, _ in step.fresh]
        if not (is_plain and refs == tape.outputs and [ref.value for ref, own in self._returned if own] == fresh):
            return None
        if len(refs) != len(fresh) or self._varying:
            return None
        positions = {value: n for n, value in tape.inputs.items()}
        find, arenas, captured = self._bindings.finder(positions), self._arenas, tape.captured
        positions |= {value: n - len(fresh) for n, value in enumerate(fresh)}
        outside, forms = [positions[own] for own in step.outside], [(r.shape, r.strides, r.value.dtype) for r in refs]

        def call(arguments: Sequence[Any]) -> tuple[Any, ...] | None:
            if (binding := find(inputs := [*arguments, *captured])) is None:
                return None
            try:
                block = arenas.pop()
            except IndexError:
                return None
            forks.follow_torch()
            inputs += (outputs := [internals.empty_on_cpu(*form) for form in forms])
            binding.linked(())[0]([0, block.data_ptr(), *[inputs[n].data_ptr() for n in outside]])
            arenas.append(block)
            return tuple(outputs)

        return call

    def _raise_faults(self, step: _Step, block: torch.Tensor, offsets: Mapping[Value, int]) -> None:
        """As in PyTorch, a GPU asserts on a bad index so that no call waits, and ignores a zero divisor."""
        for kind, flag in step.flags:
            offset = offsets[flag]
            if not self._on_gpu and ctypes.c_bool.from_address(block.data_ptr() + offset).value:
                raise FAULTS[kind]()
            if self._on_gpu and kind == BAD_INDEX:
                internals.assert_on_device(block[offset] == 0, str(FAULTS[kind]()))

    def _take_arena(self, nbytes: int) -> torch.Tensor:
        with contextlib.suppress(IndexError):
            if (block := self._arenas.pop()).numel() >= nbytes:
                return block
            del block
        return torch.empty(nbytes, dtype=torch.uint8, device=str(self._target) if self._on_gpu else "cpu")

    def _link(self, executables: Mapping[Group, Executable], constants: Mapping[Value, int]) -> Callable[..., Any]:
        """A function from the key of a layout to each step's chain. It must not keep the plan alive."""
        chains, plan = dict[tuple[int, ...], list[_Chain | None]](), weakref.proxy(self)

        def linked(key: tuple[int, ...]) -> list[_Chain | None]:
            if key not in chains:
                offsets = plan._layout(key).offsets
                chains[key] = [
                    plan._chain(s, executables, constants, offsets) if s.is_native else None for s in plan._steps
                ]
            return chains[key]

        return linked

    def _chain(
        self,
        step: _Step,
        executables: Mapping[Group, Executable],
        constants: Mapping[Value, int],
        offsets: Mapping[Value, int],
    ) -> _Chain:
        """Its bases are null, the arena, the symbols' values and the tensors outside."""
        bases: dict[object, int] = {own: n for n, own in enumerate([*self._symbols, *step.outside], 2)}

        def place(value: Value, start: int) -> Place:
            offset = start * value.dtype.itemsize
            if value in constants:
                return Place(0, constants[value] + offset)
            return Place(1, offsets[value] + offset) if value in offsets else Place(bases[value], offset)

        def places(group: Group) -> list[Place]:
            limits = {symbol: place(value, 0).read() for symbol, value in group.limits.items()}
            sizes = [limits.get(symbol) or Place(bases[symbol], 0) for symbol in group.symbols]
            return [*itertools.starmap(place, group.arguments), *sizes]

        return backends.chain([(executables[group], places(group)) for group in step.groups], self._target)


def _made(group: Group) -> list[Value]:
    return [ref.value for ref in group.outputs]
