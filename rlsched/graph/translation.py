"""From a few of a tape's ops to one workload, whose inputs and outputs are the values' memory as it lies."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from rlsched.errors import Error
from rlsched.frontend import aten
from rlsched.frontend.tape import Kind, Op, Ref, Value, dense_strides, span
from rlsched.frontend.translation import Translator
from rlsched.ir.sizes import Undecided, least, varies
from rlsched.ir.workload import Workload
from rlsched.ops.builder import View
from rlsched.ops.elementwise import convert
from rlsched.ops.memory_order import MemoryOrderBuilder, strided

_ALIGNMENT = 16  # bytes, as a GPU's vector loads assume of each input


class Translation(NamedTuple):
    """`inputs` gives each of the workload's as a value, and the element of it where the input starts.

    Its outputs are those that were asked for, then the `flags` of its faults, then the inputs that it updates.
    """

    workload: Workload
    inputs: list[tuple[Value, int]]
    flags: dict[str, Value]


class Translations:
    """A model repeats its layers, so ops that differ only in their values are translated once."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[list[Value], Translation] | Error] = {}

    def of(self, ops: Sequence[Op], outputs: Sequence[Ref]) -> Translation:
        numbers: dict[Value, int] = {}

        def described(ref: Ref) -> tuple[Any, ...]:
            value, number = ref.value, numbers.setdefault(ref.value, len(numbers))
            return number, value.dtype, value.size, value.is_constant, value.is_int4, ref.shape, ref.strides, ref.offset

        calls = [
            (
                op.name,
                op.function,
                op.kind,
                op.overwritten,
                op.limit and op.limit[0].hi,
                op.arguments.filled(list(map(described, op.reads))),
            )
            for op in ops
        ]
        results = [ref and described(ref) for ref in (*(own for op in ops for own in op.outputs), *outputs)]
        if (key := repr((calls, results))) not in self._known:
            try:
                self._known[key] = list(numbers), _translate(ops, outputs)
            except Error as error:
                self._known[key] = error
        if isinstance(known := self._known[key], Error):
            raise known
        ours, (workload, inputs, flags) = dict(zip(known[0], numbers, strict=True)), known[1]
        flags = {kind: Value(flag.dtype, flag.device, 1) for kind, flag in flags.items()}
        return Translation(workload, [(ours[value], start) for value, start in inputs], flags)


def _translate(ops: Sequence[Op], outputs: Sequence[Ref]) -> Translation:
    builder = MemoryOrderBuilder()
    inputs: dict[tuple[Value, int, tuple[int, ...]], View] = {}
    made = {ref.value for op in ops for ref in op.results}

    def read_input(ref: Ref) -> View:
        value, (start, shape) = ref.value, _block_around(ref)
        if value in made:
            raise Error("one of its results has no kernel")
        if (value, start, shape) not in inputs:
            dtype = aten.dtype_name(value.dtype, "an input")
            inputs[value, start, shape] = builder.input(
                *shape, dtype=dtype, constant=value.is_constant, is_int4=value.is_int4 and value.is_constant
            )
        return strided(inputs[value, start, shape], ref.shape, ref.strides, ref.offset - start)

    def stored(ref: Ref) -> View:
        return convert(translator.memories.get(ref.value) or read_input(ref), aten.dtype_name(ref.value.dtype))

    translator = Translator(builder, read_input)
    for op in ops:
        first = (op.results or op.reads)[0]
        builder.order = {Kind.OTHER: None, Kind.CONVOLUTION: first.order}.get(op.kind, range(len(first.shape)))
        translator.bind(op, translator.apply(op))
    name = "+".join(dict.fromkeys(op.name.strip("_") for op in ops if not op.is_prologue))
    lead = next((op for op in ops if not op.is_prologue), ops[0])
    operands, builder.order = lead.reads or lead.results, None
    widest = [ref for ref in operands if len(ref.shape) == max(len(other.shape) for other in operands)]
    shapes = " ".join("x".join(map(str, ref.shape)) or "1" for ref in widest[:2])
    views, flags = list(map(stored, outputs)), builder.flags()
    workload, device = builder.workload([*views, *flags.values()], f"{name} {shapes}"), operands[0].value.device
    places, values = [(value, start) for value, start, _ in inputs], [value for value, _, _ in inputs]
    if any(values.count(values[position]) > 1 for position in workload.updates.values()):
        raise Error("it reads the input that it writes")
    return Translation(workload, places, {kind: Value(torch.bool, device, 1) for kind in flags})


def _block_around(ref: Ref) -> tuple[int, tuple[int, ...]]:
    """The start and shape of a dense block of the value that holds the view, with a dimension for each of its own."""
    dims = [(ref.strides[dim], ref.shape[dim]) for dim in ref.order if ref.shape[dim] > 1 and ref.strides[dim]]
    if ref.varies or varies(ref.value.size):
        return 0, _whole_shape(ref.value.size, [stride for stride, _ in dims])
    end, step = ref.offset + span(ref.shape, ref.strides), _ALIGNMENT // ref.value.dtype.itemsize
    if dims:
        (outer, rows), strides = dims[0], [stride for stride, _ in dims]
        start = ref.offset - ref.offset % outer
        shape = (rows, *(a // b for a, b in itertools.pairwise([*strides, 1] if strides[-1] > 1 else strides)))
        nests = list(dense_strides(shape)[: len(strides)]) == strides
        if nests and not start % step and end <= start + rows * outer <= ref.value.size:
            return start, shape
    start = ref.offset - ref.offset % step
    return start, (end - start,)


def _whole_shape(size: int, strides: Sequence[int]) -> tuple[int, ...]:
    """A shape for all of a value, with as many of these falling strides as divide one another."""
    shape: list[int] = []
    for stride in strides:
        with contextlib.suppress(Undecided):
            if stride > 1 and size % stride == 0 and least(size // stride) > 0:
                shape, size = [*shape, size // stride], stride
    return (*shape, size)
