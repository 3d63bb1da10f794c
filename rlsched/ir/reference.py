"""The float64 reference: evaluates a workload with NumPy, and shares no code with lowering."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rlsched.errors import Error
from rlsched.ir.buffer import Buffer
from rlsched.ir.dtypes import is_float, is_narrow
from rlsched.ir.dtypes import rounded as round_to
from rlsched.ir.expr import TRUE, Affine, Call, Const, Expr, Hole, Load, Var, narrowest, terms_of
from rlsched.ir.rewrite import substituter
from rlsched.ir.stage import REDUCERS, Reducer, Stage
from rlsched.ir.workload import Workload

# The most elements in one temporary of a sum of products. Other stages take less, to stay in the cache.
_CHUNK = 1 << 22
_SMALL_CHUNK = 1 << 17
_ERF_STEPS = 1024  # table entries for each unit
_ERF = np.array([math.erf(n / _ERF_STEPS) for n in range(6 * _ERF_STEPS + 1)])  # Beyond 6 it rounds to 1.


def _erf(x: np.ndarray) -> np.ndarray:
    """erf, which NumPy lacks: a Taylor series about the nearest entry of a table, accurate to 1e-14."""
    size = np.minimum(np.abs(x), 6.0)
    entry = np.rint(np.fmin(size, 6.0) * _ERF_STEPS)
    at = entry / _ERF_STEPS
    step, square = size - at, at * at
    series = 1 + step * (step * ((2 * square - 1) / 3 + step * at * (0.5 - square / 3)) - at)
    return np.copysign(_ERF[entry.astype(np.intp)] + 2 / math.sqrt(math.pi) * np.exp(-square) * step * series, x)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power, "neg": np.negative,
    "floordiv": np.floor_divide, "mod": np.mod, "min": np.minimum, "max": np.maximum, "abs": np.abs,
    "exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": _erf, "sqrt": np.sqrt,
    "sin": np.sin, "cos": np.cos, "floor": np.floor,
    "fmod": np.fmod, "truncdiv": lambda a, b: np.floor_divide(a - np.fmod(a, b), b),
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal,
    "and": np.logical_and, "or": np.logical_or, "not": np.logical_not, "select": np.where,
    "lookup": lambda value, size: np.clip(value, 0, size - 1),
    "grouped": lambda term, scale, offset: term * scale + offset,
}  # fmt: skip

Window = dict[Var, range]
Box = tuple[range, ...]
Change = Callable[[np.ndarray], np.ndarray]


def evaluate(
    workload: Workload, inputs: Sequence[Any], rounded: bool = False, disturb: Change | None = None
) -> list[np.ndarray]:
    """The workload's outputs, with every float computed in float64. With `rounded`, they end in their own dtypes.

    A cast to a narrow float rounds. `disturb` may change each stage's floats, and each value before such a cast.
    """
    # Inputs are widened piece by piece as they are read, and an intermediate is dropped after its last reader.
    arrays = {buffer: np.asarray(x) for buffer, x in zip(workload.inputs, inputs, strict=True)}
    if any(array.shape != buffer.shape for buffer, array in arrays.items()):
        raise Error(f"the inputs must have the shapes {[buffer.shape for buffer in workload.inputs]}")
    last_reader = {buffer: stage for stage in workload.stages for buffer in stage.inputs}
    winner = set(workload.outputs).difference(last_reader) if rounded else set()
    with np.errstate(all="ignore"):
        for stage in workload.stages:
            dtypes = [b.dtype if b in winner and not stage.reducer else _wide(b.dtype) for b in stage.outputs]
            results = [_scatter(stage, arrays)] if stage.into else _run_stage(stage, arrays, dtypes, disturb)
            results = [disturb(own) if disturb and own.dtype == np.float64 else own for own in results]
            arrays.update(zip(stage.outputs, results, strict=True))
            for buffer in stage.inputs:
                if last_reader[buffer] is stage and buffer not in workload.outputs:
                    del arrays[buffer]
        return [arrays.pop(b).astype(b.dtype if rounded else _wide(b.dtype), copy=False) for b in workload.outputs]


def evaluate_boxes(
    workload: Workload, inputs: Sequence[Any], boxes: Sequence[Sequence[Box]], disturb: Change | None = None
) -> list[np.ndarray]:
    """For each output, the elements of its boxes in a row, in its own dtype. Only what those depend on is computed.

    The workload must have no scatter.
    """
    arrays, results = dict(zip(workload.inputs, map(np.asarray, inputs), strict=True)), []
    # Pages that are never written take no memory.
    arrays |= {b: np.zeros(b.shape, _wide(b.dtype)) for stage in workload.stages for b in stage.outputs}
    done: set[tuple[Stage, Box]] = set()
    with np.errstate(all="ignore"):
        for output, own in zip(workload.outputs, boxes, strict=True):
            for stage, box in (pair for wanted in own for pair in _needed(workload, output, wanted)):
                if (stage, box) not in done:
                    done.add((stage, box))
                    found = _run_stage(stage, arrays, [_wide(b.dtype) for b in stage.outputs], disturb, box)
                    for buffer, values in zip(stage.outputs, found, strict=True):
                        moved = disturb(values) if disturb and values.dtype == np.float64 else values
                        arrays[buffer][slices_of(box)] = moved
            results.append(np.concatenate([arrays[output][slices_of(box)].ravel() for box in own]).astype(output.dtype))
    return results


def slices_of(box: Box) -> tuple[Any, ...]:
    return (*(slice(own.start, own.stop) for own in box), ...)


def _needed(workload: Workload, output: Buffer, box: Box) -> list[tuple[Stage, Box]]:
    """The stages that a box of the output depends on, producers first, each with a box around what is read of it."""
    reads, found = {output: [box]}, list[tuple[Stage, Box]]()
    for stage in reversed(workload.stages):
        if not (wanted := [own for buffer in stage.outputs for own in reads.get(buffer, ())]):
            continue
        box = tuple(range(min(r.start for r in dim), max(r.stop for r in dim)) for dim in zip(*wanted, strict=True))
        inside = substituter({a: Var(a.name, len(own)) + own.start for a, own in zip(stage.axes, box, strict=True)})
        for load in stage.loads:
            ends = zip(map(inside, load.indices), load.buffer.shape, strict=True)
            read = tuple(range(min(max(at.lo, 0), size - 1), min(max(at.hi, 0), size - 1) + 1) for at, size in ends)
            reads.setdefault(load.buffer, []).append(read)
        found.append((stage, box))
    return found[::-1]


def _wide(dtype: str) -> Any:
    return np.float64 if is_float(dtype) else np.int64 if dtype == "index" else np.dtype(dtype)


def _run_stage(
    stage: Stage, arrays: dict[Buffer, np.ndarray], dtypes: Sequence[Any], disturb: Change | None, box: Box = ()
) -> list[np.ndarray]:
    """With a `box`, the results are that part alone."""
    axes, rank = stage.axes + stage.reduce_axes, len(stage.axes)
    whole = {axis: range(axis.extent) for axis in axes} | dict(zip(stage.axes, box, strict=False))
    sizes = [len(whole[axis]) for axis in stage.axes]
    start = [value.value for value in stage.reducer.identity] if stage.reducer else [0]
    results = [np.full(sizes, value, dtype) for value, dtype in zip(start, dtypes, strict=True)]
    products = _products(stage)
    factors = [factor for own in products for factor in own]
    temporaries = [factor.vars for factor in factors] + [frozenset(stage.axes)] if factors else [frozenset(axes)]
    for window in _windows(whole, temporaries, _CHUNK if factors else min(_CHUNK, _SMALL_CHUNK)):
        shape = [len(window[axis]) for axis in axes]
        place = slices_of(
            tuple(range(window[a].start - whole[a].start, window[a].stop - whole[a].start) for a in stage.axes)
        )
        value_of = _Values(window, arrays, (), disturb).of
        for own in products:
            total = _contract([np.asarray(value_of(factor), np.float64) for factor in own], shape, rank)
            results[0][place] += total if is_float(stage.values[0].dtype) else total.astype(np.int64).astype(dtypes[0])
        if products:
            continue
        values = [np.broadcast_to(value_of(value), shape) for value in stage.values]
        if stage.reducer:
            partial = _fold(stage.reducer, [value.reshape(*shape[:rank], -1) for value in values])
            values = _combine(stage.reducer, [result[place] for result in results], partial)
        for result, value in zip(results, values, strict=True):
            result[place] = value
    return results


def _scatter(stage: Stage, arrays: dict[Buffer, np.ndarray]) -> np.ndarray:
    assert stage.into
    (base, op, _), window = stage.into, {axis: range(axis.extent) for axis in stage.all_axes}
    result, value_of = np.array(arrays[base], _wide(base.dtype), order="C"), _Values(window, arrays).of
    shape = [axis.extent for axis in window]
    elements, is_written, *index = (np.broadcast_to(value_of(value), shape).ravel() for value in stage.values)
    places = (np.ravel_multi_index(index, base.shape) if index else np.zeros(len(elements), int))[is_written]
    if op == "set":
        places, latest = np.unique(places[::-1], return_index=True)
        result.reshape(-1)[places] = elements[is_written][::-1][latest]
    else:
        _FUNCTIONS[op].at(result.reshape(-1), places, elements[is_written])  # type: ignore[attr-defined]
    return result


def _products(stage: Stage) -> list[list[Expr]]:
    """The factors of each product that a stage sums, which einsum contracts without building every product."""

    def factors(value: Expr) -> list[Expr]:
        return list(value.args) if isinstance(value, Call) and value.op == "mul" else [value]

    value, term = stage.values[0], factors(stage.term)
    # A window's sum of products of narrow integers is exact in float64.
    is_exact = is_float(stage.term.dtype) or all(is_narrow(narrowest(own).dtype) for own in term)
    if len(term) < 2 or not is_exact or stage.reducer != REDUCERS["sum"](value.dtype):
        return []
    return [[*term, value.fields[1][1]], factors(value.fields[1][2])] if stage.group else [term]


def _contract(factors: list[np.ndarray], shape: list[int], rank: int) -> np.ndarray:
    operands: list[Any] = []
    used: set[int] = set()
    for factor in factors:
        dims = [dim for dim, size in enumerate(np.shape(factor)) if size > 1]
        operands += [np.squeeze(factor), dims]
        used.update(dims)
    total = np.einsum(*operands, [dim for dim in range(rank) if dim in used], optimize=True)
    repeats = math.prod(shape[dim] for dim in range(rank, len(shape)) if dim not in used)
    return np.reshape(total, [shape[dim] if dim in used else 1 for dim in range(rank)]) * repeats


def _windows(whole: Window, temporaries: list[frozenset[Var]], most: int) -> Iterator[Window]:
    steps = {axis: len(own) for axis, own in whole.items()}
    for group in temporaries:
        while math.prod(steps[axis] for axis in group) > most:
            longest = max((axis for axis in whole if axis in group), key=steps.__getitem__)
            steps[longest] = -(-steps[longest] // 2)
    pieces = [[own[at : at + steps[axis]] for at in range(0, len(own), steps[axis])] for axis, own in whole.items()]
    return (dict(zip(whole, parts, strict=True)) for parts in itertools.product(*pieces))


def _combine(reducer: Reducer, left: list[np.ndarray], right: list[np.ndarray]) -> list[np.ndarray]:
    return list(map(_Values({}, {}, left + right).of, reducer.combine))


def _fold(reducer: Reducer, values: list[np.ndarray]) -> list[np.ndarray]:
    """Reduce the last dimension by halves, which works for any reducer."""
    while (length := values[0].shape[-1]) > 1:
        half = length // 2
        pairs = _combine(reducer, [v[..., :half] for v in values], [v[..., half : 2 * half] for v in values])
        values = [np.concatenate([pair, v[..., 2 * half :]], -1) for pair, v in zip(pairs, values, strict=True)]
    return [value[..., 0] for value in values]


class _Values:
    """Evaluates expressions over a window.

    Each result has one dimension for each axis of the window, of size 1 where it does not depend on that axis.
    """

    def __init__(
        self,
        window: Window,
        arrays: dict[Buffer, np.ndarray],
        holes: Sequence[np.ndarray] = (),
        disturb: Change | None = None,
    ) -> None:
        self._window, self._arrays, self._holes, self._disturb = window, arrays, holes, disturb
        self._known: dict[Expr, Any] = {}

    def of(self, expr: Expr) -> Any:
        if expr not in self._known:
            self._known[expr] = self._compute(expr)
        return self._known[expr]

    def _compute(self, expr: Expr) -> Any:
        match expr:
            case Var():
                shape = [-1 if axis is expr else 1 for axis in self._window]
                return np.arange(self._window[expr].start, self._window[expr].stop).reshape(shape)
            case Const():
                return np.asarray(expr.value, _wide(expr.dtype))
            case Hole():
                return self._holes[expr.number]
            case Affine():
                return sum(self.of(atom) * factor for atom, factor in expr.terms) + expr.offset
            case Load():
                return np.asarray(self._load(expr), _wide(expr.dtype), order="C")
            case Call() if expr.op == "cast":
                value = np.asarray(self.of(expr.args[0]))
                if is_float(expr.dtype) and is_narrow(expr.dtype):
                    value = round_to(self._disturb(value) if self._disturb else value, expr.dtype)
                return value.astype(_wide(expr.dtype))
            case Call():
                return _FUNCTIONS[expr.op](*map(self.of, expr.args))
        raise TypeError(expr)

    def _load(self, load: Load) -> np.ndarray:
        array = self._arrays[load.buffer]
        if load.mask is not TRUE:
            index = tuple(np.clip(self.of(i), 0, n - 1) for i, n in zip(load.indices, array.shape, strict=True))
            return np.where(self.of(load.mask), array[index], np.zeros((), array.dtype))
        sums = [terms_of(index) for index in load.indices]
        if not all(isinstance(atom, Var) for terms, _ in sums for atom, _ in terms):
            return array[tuple(map(self.of, load.indices))]
        # Sums of axes make a strided view, which is much quicker than gathering.
        window: dict[Any, range] = self._window
        corner = [offset + sum(window[axis].start * factor for axis, factor in terms) for terms, offset in sums]
        steps = [dict(terms) for terms, _ in sums]
        strides = [sum(s.get(axis, 0) * n for s, n in zip(steps, array.strides, strict=True)) for axis in window]
        shape = [len(window[axis]) if any(axis in s for s in steps) else 1 for axis in window]
        first: Any = (*corner, ...)
        return as_strided(array[first], shape, strides, writeable=False)
