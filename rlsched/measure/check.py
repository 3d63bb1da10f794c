"""Checking a kernel: test inputs, the reference result, and poisoned outputs that reveal missing writes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlsched.backends import cpu
from rlsched.ir.buffer import Buffer
from rlsched.ir.expr import COMPARISONS, Call, is_float
from rlsched.ir.reference import evaluate
from rlsched.ir.rewrite import loads, nodes
from rlsched.ir.workload import Workload

TOLERANCE = 1e-4  # of an element's own size, or of its tensor's scale if that is larger
_OUTLIER = 32  # A magnitude more than this many times the upper quartile is an outlier.
_PIECE = 1 << 20  # elements compared at once, which bounds the temporaries
_POISON = 0x7E  # in every byte: about 8e37 as a float32, and neither true nor false
_GUARD_BYTES = 256
_JUMPS = (*COMPARISONS, "floor", "fmod")


def scale_of(expected: np.ndarray) -> float:
    """The largest ordinary magnitude in a tensor. An element that cancels to nearly zero keeps errors of that order.

    Outliers above 1 do not count. Those up to 1 do, as a sharp softmax has few values that are not tiny.
    """
    # A histogram of the magnitudes, by their exponent and first seven bits. It leaves out zero, infinity and NaN.
    counts, flat = np.zeros(1 << 15, np.int64), expected.reshape(-1)
    for start in range(0, flat.size, _PIECE):
        with np.errstate(over="ignore"):
            bits = np.abs(flat[start : start + _PIECE].astype(np.float32, copy=False)).view(np.int32)
        counts += np.bincount(bits >> 16, minlength=counts.size)
    bins = np.flatnonzero(counts).astype(np.int32)
    sizes = (bins << 16).view(np.float32)
    counted = (sizes > 0) & (sizes < np.inf)
    sizes, counts = sizes[counted].astype(float), counts[bins[counted]]
    if not sizes.size:
        return float(np.finfo(np.float32).tiny)
    # A value that fills much of the tensor, as a mask's does, counts once.
    ranks = np.cumsum(np.where(counts * 100 > counts.sum(), 1, counts))
    quartile = sizes[np.searchsorted(ranks, (ranks[-1] - 1) * 3 // 4, "right")]
    return float(sizes[sizes <= max(_OUTLIER * quartile, 1)][-1])


def mismatch(actual: Any, expected: Any, scale: float | None = None) -> str | None:
    """Describes the first wrong element, as "[1, 2] is 3.0, and should be 4.0". None if all are right.

    The arrays have one shape. NaN, infinities, integers and booleans must match exactly. CuPy arrays need `scale`,
    which is otherwise `scale_of(expected)`.
    """
    is_rounded = expected.dtype.kind == "f"
    if is_rounded and scale is None:
        scale = scale_of(expected)
    ours, theirs = actual.reshape(-1), expected.reshape(-1)
    for start in range(0, theirs.size, _PIECE):
        a, b = ours[start : start + _PIECE], theirs[start : start + _PIECE]
        with np.errstate(all="ignore"):
            # Nearly always every error is within the smallest tolerance, which is much quicker to see.
            if is_rounded and scale and max((error := a - b).max(), -error.min()) <= TOLERANCE * scale:
                continue
            right = a == b
            if is_rounded:
                # Compare a quotient, so that an infinite reference value does not give an infinite tolerance.
                right |= abs(a - b) / abs(b).clip(scale, None) <= TOLERANCE
                right |= (a != a) & (b != b)
        if not right.all():
            at = start + int(right.argmin())
            return f"{[int(i) for i in np.unravel_index(at, expected.shape)]} is {ours[at]}, and should be {theirs[at]}"
    return None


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
        if buffer in tables:
            most = min(tables[buffer], 16) if has_angles else tables[buffer]
            arrays.append(np.asarray(random.integers(most, size=buffer.shape), buffer.dtype))
            continue
        # In place, as the arrays may be huge.
        values = np.asarray(random.standard_normal(buffer.shape, np.float32))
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
    return arrays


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


def inputs_and_answers(workload: Workload) -> tuple[list[np.ndarray], list[np.ndarray]]:
    inputs = random_inputs(workload)
    answers = evaluate(workload, inputs, rounded=True)
    if not all((answer < np.inf).all() for answer in answers):
        # Retry with positive inputs: NaN from a root or logarithm would hide mistakes. The -inf of a mask hides none.
        del inputs, answers
        inputs = random_inputs(workload, positive=True)
        answers = evaluate(workload, inputs, rounded=True)
    return inputs, answers


class Bench:
    """One workload's arrays on the device. `xp` is NumPy or CuPy."""

    def __init__(
        self, workload: Workload, inputs: Sequence[np.ndarray], answers: Sequence[np.ndarray], xp: Any
    ) -> None:
        self._xp, self._workload = xp, workload
        self._blocks = [self._block(buffer) for buffer in workload.inputs + workload.outputs]
        arrays = [
            self._view(block, b) for block, b in zip(self._blocks, workload.inputs + workload.outputs, strict=True)
        ]
        for array, values in zip(arrays, inputs, strict=False):
            array[...] = xp.asarray(values).view(array.dtype)
        self._originals = [block.copy() for block in self._blocks[: len(inputs)]]
        self._outputs = arrays[len(inputs) :]
        with np.errstate(over="ignore"):
            answers = [a.astype(out.dtype, copy=False) for a, out in zip(answers, self._outputs, strict=True)]
        self._answers, self._scales = list(map(xp.asarray, answers)), list(map(scale_of, answers))
        self.addresses = [array.ctypes.data if xp is np else array.data.ptr for array in arrays]
        self.nbytes = 2 * sum(block.nbytes for block in self._blocks)

    def _block(self, buffer: Buffer) -> Any:
        nbytes = buffer.nbytes + 2 * _GUARD_BYTES
        block = cpu.allocate(nbytes) if self._xp is np else self._xp.empty(nbytes, np.uint8)
        block.fill(_POISON)
        return block

    @staticmethod
    def _view(block: Any, buffer: Buffer) -> Any:
        dtype = "uint8" if buffer.dtype == "bool" else buffer.dtype
        return block[_GUARD_BYTES:-_GUARD_BYTES].view(dtype).reshape(buffer.shape)

    def poison(self) -> None:
        for block in self._blocks[len(self._originals) :]:
            block.fill(_POISON)
        for output, position in self._workload.updates.items():
            self._blocks[len(self._originals) + output][...] = self._originals[position]

    def why_wrong(self) -> str | None:
        return self.why_inputs_changed() or self.why_outputs_wrong()

    def why_inputs_changed(self) -> str | None:
        for buffer, block, original in zip(self._workload.inputs, self._blocks, self._originals, strict=False):
            if not self._xp.array_equal(block, original):
                return f"it changed its input {buffer.name}"
        return None

    def why_outputs_wrong(self) -> str | None:
        inputs = len(self._originals)
        for n, buffer in enumerate(self._workload.outputs):
            block, output, answer = self._blocks[inputs + n], self._outputs[n], self._answers[n]
            if (block[:_GUARD_BYTES] != _POISON).any() or (block[-_GUARD_BYTES:] != _POISON).any():
                return f"it wrote outside {buffer.name}"
            if wrong := mismatch(output, answer, self._scales[n]):
                return buffer.name + wrong
        return None
