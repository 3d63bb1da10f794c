"""Workloads, and the builder that writes them."""

from __future__ import annotations

import collections
import hashlib
import itertools
import json
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from rlsched.errors import Error, suggest
from rlsched.ir import ranges, serial
from rlsched.ir.buffer import Buffer
from rlsched.ir.dtypes import DTYPE_BYTES, wide
from rlsched.ir.expr import FALSE, INDEX, TRUE, WRITING, Expr, Load, Operand, Symbol, Var, as_expr, cast, lookup
from rlsched.ir.printer import format_stage
from rlsched.ir.rewrite import loads, rewrite_loads
from rlsched.ir.sizes import Size, Sizes, least, symbols_in, within
from rlsched.ir.stage import REDUCERS, Into, Reducer, Stage, make_axes

MAX_RANK = 12
MAX_STAGES = 2048
MAX_BYTES = 16 << 30
MAX_POINTS = 1 << 42
_GRAPHS = itertools.count()


@dataclass(frozen=True)
class Workload:
    """A computation: stages in an order where producers come first. It never changes.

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

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The sizes that vary. A kernel takes their values after its outputs."""
        dims = [as_expr(size) for buffer in self.inputs if buffer.varies for size in buffer.dims]
        return symbols_in([*dims, *(symbol for stage in self.stages for symbol in stage.symbols)])

    @cached_property
    def samples(self) -> list[ranges.Sample]:
        """The calls that are timed together, smallest first. With fixed sizes there is one."""
        return ranges.timed_samples(self)

    def at(self, sizes: Sizes) -> Workload:
        """With a value for each symbol."""
        if not self.symbols:
            return self
        inputs, outputs = (tuple(ranges.buffer_at(b, sizes) for b in own) for own in (self.inputs, self.outputs))
        stages = tuple(ranges.stage_at(stage, sizes) for stage in self.stages)
        return replace(self, inputs=inputs, stages=stages, outputs=outputs)

    def narrowed(self, symbol: Symbol, lo: int, hi: int) -> Workload:
        """With a part of one symbol's range."""
        old, new = (json.dumps(["size", symbol.number, *ends]) for ends in ((symbol.lo, symbol.hi), (lo, hi)))
        data = json.loads(json.dumps({**self.to_json(), "name": ""}).replace(old, new))
        return Workload.from_json({**data, "name": f"{self.name} for {symbol.name}={lo}..{hi}"})

    @cached_property
    def largest_timed(self) -> Workload:
        return self.at(self.samples[-1].sizes)

    @cached_property
    def timed_points(self) -> int:
        return sum(stage.points_at(sizes) * repeats for sizes, repeats in self.samples for stage in self.stages)

    @cached_property
    def overwritten(self) -> Mapping[Buffer, Buffer]:
        """For the base of each scatter, the last result that takes over its memory."""
        found: dict[Buffer, Buffer] = {}
        for stage in reversed(self.stages):
            if stage.into:
                found[stage.into.base] = found.get(stage.outputs[0], stage.outputs[0])
        return found

    @cached_property
    def updates(self) -> Mapping[int, int]:
        """By their positions, the outputs that must hold an input's values when a kernel starts, with that input's.

        The kernel never touches the input, so passing the same memory for both updates it in place.
        """
        inputs = [(n, self.overwritten[own]) for n, own in enumerate(self.inputs) if own in self.overwritten]
        return {self.outputs.index(last): n for n, last in inputs}

    @cached_property
    def stored(self) -> frozenset[Buffer]:
        """The buffers that every schedule keeps whole and in their own layouts: outputs, and what scatters write."""
        return frozenset([*self.outputs, *self.overwritten, *self.overwritten.values()])

    def with_constants(self, positions: Iterable[int]) -> Workload:
        chosen = list(positions)
        if any(type(position) is not int or not 0 <= position < len(self.inputs) for position in chosen):
            raise Error(f"constants={chosen} must be positions of inputs, from 0 to {len(self.inputs) - 1}")
        for position in set(chosen).intersection(self.updates.values()):
            raise Error(f"input {position} is written in place, so it is no constant; leave it out of constants=")
        for position in (n for n in chosen if self.inputs[n].varies):
            raise Error(f"input {position} has a size that varies, so it is no constant; leave it out of constants=")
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
            f"{buffer.name}: {buffer.dtype}{list(buffer.dims)}" + ("  # constant" if n in self.constants else "")
            for n, buffer in enumerate(self.inputs)
        ]
        lines += [f"{symbol.name}: {symbol.lo}..{symbol.hi}" for symbol in self.symbols]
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
        dtypes = ["int64" if element.dtype == "bool" else wide(element.dtype) for element in elements]
        if not isinstance(reducer, Reducer):
            if reducer not in REDUCERS:
                raise Error(f"unknown reducer {reducer!r}; {suggest(str(reducer), REDUCERS)}")
            reducer = REDUCERS[reducer](dtypes[0])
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
        return self.compute(source.dims, lambda *index: source[index])

    def _buffer(self, shape: tuple[int, ...], dtype: str, suffix: str = "") -> Buffer:
        if dtype == "tfloat32":
            raise Error(
                'a tensor cannot be tfloat32; keep it in float32, and cast(x, "tfloat32") where it is multiplied'
            )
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

    def scatter(
        self,
        base: Buffer,
        op: str,
        shape: Sequence[int],
        ordered: Sequence[int],
        values: Callable[..., Sequence[Operand]],
    ) -> Buffer:
        """`base` after the writes that `Into` describes. `values` takes the axes of `shape` and then of `ordered`."""
        axes, inner = make_axes(_checked(shape)), make_axes(_checked(ordered), reduces=True)
        element, is_written, *index = self._written(values, axes + inner)
        places = [lookup(part, size) for part, size in zip(index, base.dims, strict=True)]
        terms = (cast(element, base.dtype), cast(is_written, "bool"), *places)
        output = self._buffer(base.dims, base.dtype)
        self._stages.append(Stage((output,), axes, terms, (), None, None, Into(base, op, inner)))
        return output


def _too_many(count: object) -> Error:
    return Error(f"{count} stages are past the limit of {MAX_STAGES}; tune the function in parts")


def _checked(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(size if isinstance(size, Size) else operator.index(size) for size in shape)
    except TypeError:
        raise Error(f"{shape!r} is not a shape; give a tuple of whole numbers") from None
    if any(least(size) < 1 for size in sizes):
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
            needed.update([stage.into.base] if stage.into else ())
            live.append(stage)
    live = _without_needless_copies(live, outputs)
    if len(live) > MAX_STAGES:
        raise _too_many(len(live))
    renamed = {buffer: buffer.renamed(f"in{n}") for n, buffer in enumerate(inputs)}

    def known(buffer: Buffer) -> Buffer:
        if buffer not in renamed:
            raise Error("a tensor is used that this graph did not make; build a workload from one Graph")
        return renamed[buffer]

    def relink(expr: Expr) -> Expr:
        return rewrite_loads(expr, lambda load: Load(known(load.buffer), load.indices, load.mask))

    result = []
    for stage in reversed(live):
        values = tuple(map(relink, stage.values))
        if any(not value.vars.issubset(stage.all_axes + stage.symbols) for value in values):
            raise Error("a stage uses an axis of another stage; use only the axes passed to its function")
        for buffer in stage.outputs:
            label = f"out{outputs.index(buffer)}" if buffer in outputs else f"t{len(renamed) - len(inputs)}"
            renamed[buffer] = buffer.renamed(label)
        written = tuple(map(known, stage.outputs))
        into = [stage.into._replace(base=known(stage.into.base))] if stage.into else []
        result.append(Stage(written, stage.axes, values, stage.reduce_axes, stage.reducer, None, *into))
    workload = Workload(tuple(map(known, inputs)), tuple(result), tuple(map(known, outputs)), (), name)
    check_size(sum(buffer.nbytes for buffer in renamed.values()), workload.points)
    _check_scatters(workload)
    return workload


def _without_needless_copies(stages: list[Stage], outputs: Sequence[Buffer]) -> list[Stage]:
    """A scatter into a copy of an intermediate that has no other use can take that itself. The last stage is first."""
    if not any(stage.into for stage in stages):
        return stages
    uses, makers = _uses(stages, outputs), {buffer: stage for stage in stages for buffer in stage.outputs}
    changed: dict[Stage, Stage | None] = {}
    for stage in stages:
        into = stage.into
        while into and (copy := makers.get(into.base)) and not (copy.reducer or copy.into):
            source = (copy.inputs or copy.outputs)[0]
            is_copy = source.dims == into.base.dims and copy.values[0] is source[copy.axes]
            if not (is_copy and source in makers and uses[source] == uses[into.base] == 1):
                break
            into = into._replace(base=source)
            changed |= {copy: None, stage: Stage(stage.outputs, stage.axes, stage.values, (), None, None, into)}
    return [own for stage in stages if (own := changed.get(stage, stage))]


def _uses(stages: Sequence[Stage], outputs: Sequence[Buffer]) -> collections.Counter[Buffer]:
    reads = [load.buffer for stage in stages for load in stage.loads]
    return collections.Counter([*outputs, *reads, *(stage.into.base for stage in stages if stage.into)])


def check_size(nbytes: int, points: int) -> None:
    if nbytes > MAX_BYTES:
        raise Error(f"its tensors take {nbytes >> 30} GiB, past the limit of {MAX_BYTES >> 30} GiB; use smaller sizes")
    if points > MAX_POINTS:
        raise Error(f"its {points:.1e} operations are past the limit of {MAX_POINTS:.1e}; use smaller sizes")


class Overwritten(Error):
    """What a scatter overwrites has another use. A schedule could move that to after the scatter."""

    def __init__(self, position: int | None = None) -> None:
        super().__init__("a tensor is used apart from the write that overwrites it; write into a copy")
        self.position = position  # of the base, if it is an input


def _check_scatters(workload: Workload) -> None:
    if not workload.overwritten:
        return
    kept = collections.Counter([*workload.outputs, *(stage.into.base for stage in workload.stages if stage.into)])
    reads: dict[Buffer, list[Load]] = collections.defaultdict(list)
    for load in (load for stage in workload.stages for load in stage.loads):
        reads[load.buffer].append(load)
    writes: dict[Buffer, list[Load]] = {}  # for each base, all that are made to its memory
    for stage in reversed(workload.stages):
        if not stage.into:
            continue
        base, target, last = stage.into.base, stage.target, workload.overwritten[stage.into.base]
        writes[base] = [target, *writes.get(target.buffer, ())]
        is_needed = kept[base] > 1 or any(_may_meet(read, write) for read in reads[base] for write in writes[base])
        if is_needed or (base in workload.inputs and last not in workload.outputs):
            firsts = [n for n, own in enumerate(workload.inputs) if workload.overwritten.get(own) is last]
            raise Overwritten(*firsts[:1])
        if within(target.indices, base.dims) is not TRUE or base.renamed(target.buffer.name) is not target.buffer:
            raise Error("a scatter does not fit the tensor that it writes; trace the function again")


def _may_meet(a: Load, b: Load) -> bool:
    return all(x.lo <= y.hi and y.lo <= x.hi for x, y in zip(a.indices, b.indices, strict=True))
