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
from rlsched.graph.picking import picker
from rlsched.graph.pytorch import empty, run_ops
from rlsched.ir.sizes import Sizes, most, shape_at, value_at, varies
from rlsched.runtime import forks
from rlsched.runtime.arrays import torch_stream
from rlsched.runtime.marks import address, places
from rlsched.runtime.results import allocator_for
from rlsched.targets import Target

_Chain = Callable[[Sequence[int]], None]
_Form = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # a shape, strides and a dtype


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


class _Shaped(NamedTuple):
    """What follows from a call's sizes: the layout with its key, the fresh results' forms, and the symbols' values."""

    key: tuple[int, ...]
    layout: _Layout
    forms: list[_Form]
    lengths: list[int]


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
        self._forms: dict[_Form, int] = {}  # of the fresh results, each with its number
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
        self.may_write_a_weight = bool(tape.written and self._copied)
        self._harmless: object = None  # the addresses and sizes of the latest call that wrote no weight
        self.compared_bytes = 0  # of weights, by the latest call
        self.quickly = self._quick_call()

    def release(self) -> None:
        """Free the packed weights and the arenas, until the next call."""
        self._bindings.clear()
        self._arenas.clear()

    def writes_a_weight(self, arguments: Sequence[Any], sizes: Sizes) -> bool:
        """Whether an input that the graph writes overlaps one that it folds or packs. None did when it was recorded."""
        if not self.may_write_a_weight:
            return False
        inputs, values = [*arguments, *self._tape.captured], self._tape.inputs
        if (now := (places([inputs[n] for n in (*self._tape.written, *self._copied)]), sizes)) == self._harmless:
            return False
        written, copied = (
            np.array([(start := address(inputs[n]), start + value_at(values[n].nbytes, sizes)) for n in own])
            for own in (self._tape.written, self._copied)
        )
        overlaps = bool(((written[:, :1] < copied[:, 1]) & (copied[:, 0] < written[:, 1:])).any())
        self._harmless = None if overlaps else now
        return overlaps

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
        return self._forms.setdefault((ref.shape, ref.strides, ref.value.dtype), len(self._forms))

    def _layout(self, key: tuple[int, ...]) -> _Layout:
        if key not in self._layouts:
            counts = {size: 1 << bits for size, bits in zip(self._varying, key, strict=True)}
            placed = arena.place(self._lives, self._scratch, lambda v: counts.get(v.size, v.size) * v.dtype.itemsize)
            self._layouts[key] = _Layout(*placed)
        return self._layouts[key]

    def _shaped(self, sizes: Sizes) -> _Shaped:
        key = tuple([(value_at(size, sizes) - 1).bit_length() for size in self._varying])
        forms = [(shape_at(shape, sizes), shape_at(strides, sizes), dtype) for shape, strides, dtype in self._forms]
        return _Shaped(key, self._layout(key), forms, [sizes[symbol] for symbol in self._symbols])

    def __call__(self, arguments: Sequence[Any], sizes: Sizes) -> tuple[Any, ...]:
        if self.quickly and (outputs := self.quickly(arguments, sizes)) is not None:
            return outputs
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
            key, (offsets, nbytes), forms, lengths = self._shaped(sizes)
            block = self._take_arena(nbytes)
            bases = [0, block.data_ptr(), *lengths]
            if self._tape.written:  # First, as a call that raises has made some of its writes.
                torch.autograd.graph.increment_version([inputs[position] for position in self._tape.written])
            for step, chain in zip(self._steps, binding.linked(key), strict=True):
                if chain:
                    for value, form in step.fresh:
                        tensors[value] = empty(*forms[form], value.device)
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
        return self._results([tensors[ref.value] for ref, _ in self._returned], sizes)

    def _results(self, tensors: Sequence[torch.Tensor], sizes: Sizes) -> tuple[Any, ...]:
        """From the tensor that holds each returned view."""
        pairs = zip(self._returned, tensors, strict=True)
        found = [tensor if is_fresh else ref.at(sizes).of(tensor) for (ref, is_fresh), tensor in pairs]
        outputs = self._outputs.filled(found, sizes)
        # A graph that needs gradients has no plan, so an input that has them was detached on its way here.
        return tuple([y.detach() if getattr(y, "requires_grad", False) else y for y in outputs])

    def _quick_call(self) -> Callable[[Sequence[Any], Sizes], tuple[Any, ...] | None] | None:
        """For one stretch of CPU kernels, as a decoding step is, a call with the least Python.

        It gives None if the call needs the full path, as the first does and one after a change to a weight.
        """
        (step, *others), tape, plan = self._steps, self._tape, weakref.proxy(self)
        positions = {value: n for n, value in tape.inputs.items()}
        find, written = self._bindings.finder(positions), picker(tape.written)
        positions |= {value: n - len(step.fresh) for n, (value, _) in enumerate(step.fresh)}
        if others or self._on_gpu or any(ref.value not in positions for ref, _ in self._returned):
            return None
        outside, returned = (
            picker([positions[value] for value in own]) for own in (step.outside, [r.value for r, _ in self._returned])
        )
        forms, captured, arenas = picker([form for _, form in step.fresh]), tape.captured, self._arenas
        is_plain = self._outputs.refs == tape.outputs and all(is_fresh for _, is_fresh in self._returned)
        is_fixed = not (self._symbols or self._varying or any(varies(*a, *b) for a, b, _ in self._forms))
        fixed, data_ptr = is_fixed and self._shaped({}), torch.Tensor.data_ptr
        empty_on_cpu = allocator_for(max((most(value.nbytes) for value, _ in step.fresh), default=0))

        def call(arguments: Sequence[Any], sizes: Sizes) -> tuple[Any, ...] | None:
            if (binding := find(tensors := [*arguments, *captured])) is None:
                return None
            forks.follow_torch()
            key, layout, shapes, lengths = fixed or plan._shaped(sizes)
            block = plan._take_arena(layout.nbytes)
            if tape.written:
                torch.autograd.graph.increment_version(written(tensors))
            tensors += itertools.starmap(empty_on_cpu, forms(shapes))
            binding.linked(key)[0]([0, data_ptr(block), *lengths, *map(data_ptr, outside(tensors))])
            if step.flags:
                plan._raise_faults(step, block, layout.offsets)
            arenas.append(block)
            return tuple(returned(tensors)) if is_plain else plan._results(returned(tensors), sizes)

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
        try:
            if (block := self._arenas.pop()).numel() >= nbytes:
                return block
            del block
        except IndexError:
            pass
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

        def arguments(group: Group) -> list[Place]:
            limits = {symbol: place(value, 0).read() for symbol, value in group.limits.items()}
            sizes = [limits.get(symbol) or Place(bases[symbol], 0) for symbol in group.symbols]
            return [*itertools.starmap(place, group.arguments), *sizes]

        return backends.chain([(executables[group], arguments(group)) for group in step.groups], self._target)


def _made(group: Group) -> list[Value]:
    return [ref.value for ref in group.outputs]
