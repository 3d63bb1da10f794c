"""Checking a kernel: test inputs, the reference result, and poisoned outputs that reveal missing writes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlsched.backends import cpu
from rlsched.ir.buffer import Buffer
from rlsched.ir.dtypes import is_float, is_integer, is_narrow, whole_numbers, wide
from rlsched.ir.expr import COMPARISONS, Call, Load
from rlsched.ir.reference import Box, evaluate, evaluate_boxes, slices_of
from rlsched.ir.rewrite import loads, nodes
from rlsched.ir.stage import Stage
from rlsched.ir.workload import Workload
from rlsched.measure.comparison import mismatch, scale_of
from rlsched.measure.samples import LARGE, boxes_of

_POISON = 0x7E  # in every byte: about 8e37 as a float32, and neither true nor false
_GUARD_BYTES = 256
_DISTURBANCE = 2e-5  # of a value: well above float32's rounding, and far below a narrow type's
_PERIOD = 1_000_003  # A large input repeats this many values. It is prime, so no tile or row lines up with it.
_JUMPS = (*COMPARISONS, "floor", "fmod")


def random_inputs(workload: Workload, positive: bool = False) -> list[np.ndarray]:
    """Seeded inputs. Their mean is not zero, so that a long sum does not cancel to nearly nothing."""
    random = np.random.default_rng(0)
    exprs = [e for stage in workload.stages for e in (*stage.values, *(stage.reducer.combine if stage.reducer else ()))]
    calls = [node for node in nodes(exprs) if isinstance(node, Call)]
    jumps = any(is_float(call.args[0].dtype) and (call.op in _JUMPS or call.dtype.startswith("int")) for call in calls)
    # A position that is also an angle must stay small, or rounding alone would exceed the tolerance.
    has_angles = any(call.op in ("sin", "cos") for call in calls)
    arrays, tables = [], _table_sizes(workload)
    for buffer in workload.inputs:
        shape = buffer.shape if buffer.size <= LARGE else (_PERIOD,)
        if buffer in tables:
            most = min(tables[buffer], 16) if has_angles else tables[buffer]
            arrays.append(np.asarray(random.integers(most, size=shape), buffer.dtype))
            continue
        if is_narrow(buffer.dtype) and is_integer(buffer.dtype):  # Only the ends of the range show saturation.
            low, high = whole_numbers(buffer.dtype)
            arrays.append(np.asarray(random.integers(1 if positive else low, high + 1, shape, np.int16), buffer.dtype))
            continue
        values = np.asarray(random.standard_normal(shape, np.float32))
        values += np.float32(0.1)
        if positive and buffer.dtype != "bool":
            np.abs(values, out=values)
            values /= 4
            values += 0.1
        if jumps:
            # On a coarse grid sums are exact, so float32 and float64 fall on the same side of a comparison.
            np.floor(values * 16, out=values)
            values += 0.5
            values /= 16
        scaled = values if is_float(buffer.dtype) else values > 0 if buffer.dtype == "bool" else values * 4
        arrays.append(np.asarray(scaled, buffer.dtype))
    return [
        own if own.size == b.size else np.resize(own, b.shape) for own, b in zip(arrays, workload.inputs, strict=True)
    ]


def _table_sizes(workload: Workload) -> dict[Buffer, int]:
    """For each tensor of integers that a lookup depends on, the least size that it is looked up in."""
    sizes: dict[Buffer, int] = {}
    for stage in reversed(workload.stages):
        uses = [(stage.loads, sizes[output]) for output in stage.outputs if output in sizes]
        found = nodes(value for value in stage.values if value.looks_up)
        uses += [(tuple(loads(n.args)), n.hi + 1) for n in found if isinstance(n, Call) and n.op == "lookup"]
        for reads, size in uses:
            sizes |= {r.buffer: min(size, sizes.get(r.buffer, size)) for r in reads if r.dtype.startswith("int")}
    return sizes


class Answer(NamedTuple):
    """An output's reference values, and how far the direction of the roundings inside the workload can move them.

    With `boxes`, the values are of those alone, in a row.
    """

    values: np.ndarray
    slack: Any = 0
    boxes: Sequence[Box] = ()


def answers_for(workload: Workload, inputs: Sequence[np.ndarray], may_sample: bool = False) -> list[Answer]:
    """Near a tie, float32 and float64 may round a value to different narrow ones. Disturbing it shows the effect."""
    boxes = boxes_of(workload) if may_sample else None

    def results(size: float) -> list[np.ndarray]:
        disturb = functools.partial(_disturbed, np.random.default_rng(0), size) if size else None
        return evaluate_boxes(workload, inputs, boxes, disturb) if boxes else evaluate(workload, inputs, True, disturb)

    if any(_rounds_inside(workload, stage) for stage in workload.stages):
        answers = list(map(_between, results(_DISTURBANCE), results(-_DISTURBANCE)))
    else:
        answers = list(map(Answer, results(0)))
    return [answer._replace(boxes=own) for answer, own in zip(answers, boxes, strict=True)] if boxes else answers


def _between(up: np.ndarray, down: np.ndarray) -> Answer:
    """Roundings may cancel in one element, so the widest gap holds for all. Not for truth values and positions."""
    if up.dtype.name in ("bool", "int64"):
        return Answer(up, np.where(up == down, 0, np.inf))
    with np.errstate(invalid="ignore"):
        gaps = np.asarray(abs(up.astype(float) - down.astype(float)))
    return Answer(up, 2 * float(gaps.max(where=gaps < np.inf, initial=0)))


def _rounds_inside(workload: Workload, stage: Stage) -> bool:
    """Whether it casts a computed float to a narrow type, other than as the last step of an output of floats."""
    casts = [own for own in nodes(stage.values) if isinstance(own, Call) and own.op == "cast" and is_narrow(own.dtype)]
    if is_float((output := stage.outputs[0]).dtype) and not any(output in own.inputs for own in workload.stages):
        casts = [own for own in casts if own is not stage.values[0]]
    floats = [own for own in nodes(cast.args[0] for cast in casts) if is_float(own.dtype)]
    return any(own.buffer not in workload.inputs if isinstance(own, Load) else _computes(own) for own in floats)


def _computes(node: Any) -> bool:
    return isinstance(node, Call) and node.op not in ("cast", "select")


def _disturbed(random: np.random.Generator, size: float, values: np.ndarray) -> np.ndarray:
    """Except those that float32 holds, such as whole numbers, which a kernel gets exactly."""
    moved = values * (1 + size * random.uniform(-1, 1, values.shape))
    return np.where(values.astype(np.float32) == values, values, moved)


def inputs_and_answers(
    workload: Workload, given: Mapping[int, np.ndarray] | None = None, may_sample: bool = False
) -> tuple[list[np.ndarray], list[Answer]]:
    """`given` has the values of some inputs, by position."""

    def drawn(positive: bool) -> list[np.ndarray]:
        return [(given or {}).get(n, own) for n, own in enumerate(random_inputs(workload, positive))]

    answers = answers_for(workload, inputs := drawn(False), may_sample)
    if not all((answer.values < np.inf).all() for answer in answers if is_float(answer.values.dtype.name)):
        # Retry with positive inputs: NaN from a root or logarithm would hide mistakes. The -inf of a mask hides none.
        del inputs, answers
        answers = answers_for(workload, inputs := drawn(True), may_sample)
    return inputs, answers


def _comparable(answer: np.ndarray, dtype: str) -> np.ndarray:
    """Rounded to an output's dtype, and held in one that every device has."""
    with np.errstate(over="ignore"):
        return answer.astype(dtype, copy=False).astype("uint8" if dtype == "bool" else wide(dtype), copy=False)


def _has_poison(block: np.ndarray, itemsize: int) -> bool:
    """One byte of it may be a true result, so bytes are taken eight at a time."""
    size = 8 if itemsize == 1 else itemsize
    words = block[: len(block) // size * size].view(f"uint{8 * size}")
    return bool((words == int.from_bytes(bytes([_POISON] * size))).any())


class Bench:
    """One workload's arrays on the device. `xp` is NumPy or CuPy. `shared` are another's blocks, by position."""

    def __init__(
        self,
        workload: Workload,
        inputs: Sequence[np.ndarray],
        answers: Sequence[Answer],
        xp: Any,
        shared: Mapping[int, Any] | None = None,
    ) -> None:
        self._xp, self._workload, shared = xp, workload, shared or {}
        self.blocks = [
            shared[n] if n in shared else self._block(b) for n, b in enumerate(workload.inputs + workload.outputs)
        ]
        arrays = [
            self._view(block, b) for block, b in zip(self.blocks, workload.inputs + workload.outputs, strict=True)
        ]
        for array, values in zip(arrays, inputs, strict=False):
            array[...] = xp.asarray(values.view(array.dtype)).reshape(array.shape)
        self._originals = [own if n in shared else own.copy() for n, own in enumerate(self.blocks[: len(inputs)])]
        self._outputs = arrays[len(inputs) :]
        self._answers = [
            xp.asarray(_comparable(own, buffer.dtype))
            for (own, *_), buffer in zip(answers, workload.outputs, strict=True)
        ]
        self._limits = [
            (scale_of(values), xp.asarray(slack) if np.ndim(slack) else slack) for values, slack, _ in answers
        ]
        self._boxes = [own.boxes for own in answers]
        self.addresses = [array.ctypes.data if xp is np else array.data.ptr for array in arrays]
        self.nbytes = 2 * sum(block.nbytes for block in self.blocks)

    def _block(self, buffer: Buffer) -> Any:
        nbytes = buffer.nbytes + 2 * _GUARD_BYTES
        block = cpu.allocate(nbytes) if self._xp is np else self._xp.empty(nbytes, np.uint8)
        block.fill(_POISON)
        return block

    @staticmethod
    def _view(block: Any, buffer: Buffer) -> Any:
        dtype = f"uint{8 * buffer.itemsize}" if buffer.dtype == "bool" or is_narrow(buffer.dtype) else buffer.dtype
        digits = buffer.layout
        array = block[_GUARD_BYTES:-_GUARD_BYTES].view(dtype).reshape([digit.extent for digit in digits])
        # A blocked buffer has a dimension for each digit, in the order that a reshape merges.
        return array.transpose(sorted(range(len(digits)), key=lambda n: (digits[n].dim, -digits[n].block)))

    def poison(self) -> None:
        for block in self.blocks[len(self._originals) :]:
            block.fill(_POISON)
        for output, position in self._workload.updates.items():
            self.blocks[len(self._originals) + output][...] = self._originals[position]

    def why_wrong(self) -> str | None:
        return self.why_inputs_changed() or self.why_outputs_wrong()

    def why_inputs_changed(self) -> str | None:
        for buffer, block, original in zip(self._workload.inputs, self.blocks, self._originals, strict=False):
            if block is not original and not self._xp.array_equal(block, original):
                return f"it changed its input {buffer.name}"
        return None

    def why_outputs_wrong(self) -> str | None:
        inputs = len(self._originals)
        for n, buffer in enumerate(self._workload.outputs):
            block, output, answer = self.blocks[inputs + n], self._outputs[n].reshape(buffer.shape), self._answers[n]
            if (block[:_GUARD_BYTES] != _POISON).any() or (block[-_GUARD_BYTES:] != _POISON).any():
                return f"it wrote outside {buffer.name}"
            if boxes := self._boxes[n]:
                if _has_poison(block[_GUARD_BYTES:-_GUARD_BYTES], buffer.itemsize):
                    return f"it left part of {buffer.name} unwritten"
                output = np.concatenate([output[slices_of(box)].ravel() for box in boxes])
            if buffer.dtype == "bfloat16":  # CuPy may lack the type.
                output = (output.astype("uint32") << 16).view("float32")
            elif is_narrow(buffer.dtype):
                output = output.view(buffer.dtype.replace("uint4", "uint8")).astype(answer.dtype)
            if wrong := mismatch(output, answer, *self._limits[n], buffer.dtype):
                return "a sample of " * bool(boxes) + buffer.name + wrong
        return None
