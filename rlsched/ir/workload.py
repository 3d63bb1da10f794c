"""Workloads, and the builder that writes them."""

from __future__ import annotations

import hashlib
import itertools
import json
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from rlsched.errors import Error, suggest
from rlsched.ir import serial
from rlsched.ir.buffer import Buffer
from rlsched.ir.expr import DTYPE_BYTES, FALSE, INDEX, WRITING, Expr, Load, Operand, Var, as_expr, cast
from rlsched.ir.printer import format_stage
from rlsched.ir.rewrite import loads, rewrite_loads
from rlsched.ir.stage import REDUCERS, Reducer, Stage, make_axes

MAX_RANK = 12
MAX_STAGES = 2048
MAX_BYTES = 16 << 30
MAX_POINTS = 1 << 42
_GRAPHS = itertools.count()


@dataclass(frozen=True)
class Workload:
    """A computation with static shapes: stages in an order where producers come first. It never changes.

    `constants` are the positions of inputs that a kernel may repack once. `name` is only a label.
    """

    inputs: tuple[Buffer, ...]
    stages: tuple[Stage, ...]
    outputs: tuple[Buffer, ...]
    constants: tuple[int, ...] = ()
    name: str = field(default="workload", compare=False)

    @cached_property
    def key(self) -> str:
        """A digest of the structure, dtypes, layouts and constant positions."""
        return hashlib.sha256(json.dumps({**self.to_json(), "name": ""}).encode()).hexdigest()[:24]

    @cached_property
    def points(self) -> int:
        return sum(stage.points for stage in self.stages)

    def with_constants(self, positions: Iterable[int]) -> Workload:
        chosen = list(positions)
        if any(type(position) is not int or not 0 <= position < len(self.inputs) for position in chosen):
            raise Error(f"constants={chosen} must be positions of inputs, from 0 to {len(self.inputs) - 1}")
        return replace(self, constants=tuple(sorted(set(chosen))))

    def to_json(self) -> dict[str, Any]:
        graph = serial.encode(self.inputs, self.stages, self.outputs)
        return {"name": self.name, "constants": list(self.constants), **graph}

    @staticmethod
    def from_json(data: dict[str, Any]) -> Workload:
        inputs, stages, outputs = serial.decode(data)
        return _canonical(inputs, stages, outputs, str(data["name"])).with_constants(data["constants"])

    def __str__(self) -> str:
        lines = [
            f"{buffer.name}: {buffer.dtype}{list(buffer.shape)}" + ("  # constant" if n in self.constants else "")
            for n, buffer in enumerate(self.inputs)
        ]
        return "\n".join(lines + [format_stage(stage) for stage in self.stages])


class Graph:
    """Writes a workload as tensor expressions.

    >>> g = Graph()
    >>> a, b = g.input((4, 8)), g.input((8, 2))
    >>> c = g.reduce("sum", (4, 2), (8,), lambda i, j, k: a[i, k] * b[k, j])
    >>> workload = g.workload(g.compute((4, 2), lambda i, j: c[i, j] + 1))
    """

    _refuses_outside = True

    def __init__(self) -> None:
        self._number = next(_GRAPHS)
        self._inputs: list[Buffer] = []
        self._stages: list[Stage] = []

    def input(self, shape: Sequence[int], dtype: str = "float32") -> Buffer:
        self._inputs.append(self._buffer(_checked(shape), dtype))
        return self._inputs[-1]

    def compute(self, shape: Sequence[int], value: Callable[..., Operand]) -> Buffer:
        """A tensor whose element at each index is `value(*index)`."""
        shape = _checked(shape)
        axes = make_axes(shape)
        (element,) = self._written(lambda *index: [value(*index)], axes)
        self._stages.append(Stage.elementwise(self._buffer(shape, element.dtype), axes, element))
        return self._stages[-1].outputs[0]

    def reduce(self, reducer: str, shape: Sequence[int], over: Sequence[int], value: Callable[..., Operand]) -> Buffer:
        """A tensor whose element is the "sum", "prod", "max" or "min" of `value(*index, *k)` for k in `over`."""
        return self.reduce_tuple(reducer, shape, over, lambda *axes: [value(*axes)])[0]

    def reduce_tuple(
        self,
        reducer: str | Reducer,
        shape: Sequence[int],
        over: Sequence[int],
        values: Callable[..., Sequence[Operand]],
    ) -> tuple[Buffer, ...]:
        """Like `reduce`, with one result for each accumulator. "argmax" takes (value, position)."""
        shape = _checked(shape)
        axes, reduce_axes = make_axes(shape), make_axes(_checked(over) or (1,), reduces=True)
        elements = self._written(values, (*axes, *reduce_axes[: len(over)]))
        dtypes = ["int64" if element.dtype == "bool" else element.dtype for element in elements]
        if not isinstance(reducer, Reducer):
            if reducer not in REDUCERS:
                raise Error(f"unknown reducer {reducer!r}; {suggest(str(reducer), REDUCERS)}")
            reducer = REDUCERS[reducer]("float32" if dtypes[0] == "float16" else dtypes[0])
        if len(elements) != len(reducer.identity):
            raise Error(f"this reducer takes {len(reducer.identity)} values, not {len(elements)}")
        outputs = tuple(self._buffer(shape, dtype, f"_{n}") for n, dtype in enumerate(dtypes))
        terms = tuple(cast(element, start.dtype) for element, start in zip(elements, reducer.identity, strict=True))
        self._stages.append(Stage(outputs, axes, terms, reduce_axes, reducer, None))
        return outputs

    def workload(self, *outputs: Buffer, constants: Iterable[int] = (), name: str = "workload") -> Workload:
        """Finish. Stages that no output needs are dropped."""
        if not outputs:
            raise Error("a workload needs at least one output")
        own: list[Buffer] = []
        for output in outputs:
            if not isinstance(output, Buffer):
                raise Error(f"an output is a {type(output).__name__}; give each tensor as an argument of its own")
            # A kernel returns fresh tensors, so an input or a repeated output is copied.
            copied = output in self._inputs or output in own
            own.append(self._copy(output) if copied else output)
        return _canonical(self._inputs, self._stages, own, name).with_constants(constants)

    def _written(self, values: Callable[..., Sequence[Operand]], axes: Sequence[Var]) -> list[Expr]:
        """Call a user's function on these axes, and return its results as checked expressions."""
        token = WRITING.set(True)
        try:
            exprs = [as_expr(value) for value in values(*axes)]
        except TypeError as error:
            raise Error(
                f"a stage's function fails on its {len(axes)} axes: {error}. It takes one argument for each, and "
                "combines elements such as x[i] with Python's operators, and with call and select from "
                "rlsched.ir.expr"
            ) from error
        finally:
            WRITING.reset(token)
        for expr in exprs:
            expr.check_limits()
        for load in loads(exprs) if self._refuses_outside else ():
            if load.mask is FALSE:
                raise Error(
                    f"an index is always outside a tensor of shape {load.buffer.shape}, and would read only zeros; "
                    "a negative one does not count from the end, so write size - 1 for the last element"
                )
        return [cast(expr, "int64") if expr.dtype == INDEX else expr for expr in exprs]

    def _copy(self, source: Buffer) -> Buffer:
        return self.compute(source.shape, lambda *index: source[index])

    def _buffer(self, shape: tuple[int, ...], dtype: str, suffix: str = "") -> Buffer:
        if dtype not in DTYPE_BYTES or dtype == INDEX:
            raise Error(f"unknown dtype {dtype!r}; {suggest(str(dtype), (d for d in DTYPE_BYTES if d != INDEX))}")
        # Unused stages do not count towards MAX_STAGES, but this looser limit stops a runaway loop early.
        if len(self._stages) >= 2 * MAX_STAGES:
            raise _too_many(f"more than {len(self._stages)}")
        # The graph's number is in the name so that another graph's tensor is never taken for one of these.
        return Buffer.dense(f"g{self._number}_{len(self._inputs) + len(self._stages)}{suffix}", shape, dtype)


class GeneratedGraph(Graph):
    """A graph that rlsched generates. It allows a read that is always outside its tensor, which may be padding."""

    _refuses_outside = False


def _too_many(count: object) -> Error:
    return Error(f"{count} stages are past the limit of {MAX_STAGES}; tune the function in parts")


def _checked(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise Error(f"{shape!r} is not a shape; give a tuple of whole numbers") from None
    if any(size < 1 for size in sizes):
        raise Error(f"the shape {sizes} has a size below 1; every size must be positive")
    if len(sizes) > MAX_RANK:
        raise Error(f"a tensor of rank {len(sizes)} is past the limit of {MAX_RANK}; merge some dimensions")
    return sizes


def _canonical(inputs: Sequence[Buffer], stages: Sequence[Stage], outputs: Sequence[Buffer], name: str) -> Workload:
    """Drop dead stages and name buffers by position, so that equal structures are equal and hold no user's text."""
    needed, live = set(outputs), []
    for stage in reversed(stages):
        if needed.intersection(stage.outputs):
            needed.update(load.buffer for load in stage.loads if load.mask is not FALSE)
            live.append(stage)
    if len(live) > MAX_STAGES:
        raise _too_many(len(live))
    renamed = {buffer: buffer.renamed(f"in{n}") for n, buffer in enumerate(inputs)}

    def lookup(buffer: Buffer) -> Buffer:
        if buffer not in renamed:
            raise Error("a tensor is used that this graph did not make; build a workload from one Graph")
        return renamed[buffer]

    def relink(expr: Expr) -> Expr:
        return rewrite_loads(expr, lambda load: Load(lookup(load.buffer), load.indices, load.mask))

    result = []
    for stage in reversed(live):
        values = tuple(map(relink, stage.values))
        if any(not value.vars.issubset(stage.axes + stage.reduce_axes) for value in values):
            raise Error("a stage uses an axis of another stage; use only the axes passed to its function")
        for buffer in stage.outputs:
            label = f"out{outputs.index(buffer)}" if buffer in outputs else f"t{len(renamed) - len(inputs)}"
            renamed[buffer] = buffer.renamed(label)
        written = tuple(map(lookup, stage.outputs))
        result.append(Stage(written, stage.axes, values, stage.reduce_axes, stage.reducer, None))
    workload = Workload(tuple(map(lookup, inputs)), tuple(result), tuple(map(lookup, outputs)), (), name)
    if (nbytes := sum(buffer.nbytes for buffer in renamed.values())) > MAX_BYTES:
        raise Error(f"its tensors take {nbytes >> 30} GiB, past the limit of {MAX_BYTES >> 30} GiB; use smaller sizes")
    if workload.points > MAX_POINTS:
        raise Error(f"its {workload.points:.1e} operations are past the limit of {MAX_POINTS:.1e}; use smaller sizes")
    return workload
