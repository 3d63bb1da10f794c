"""Stages: what is computed at each point of a tensor, independent of the loop order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rlsched.ir.buffer import Buffer
from rlsched.ir.dtypes import is_float, whole_numbers
from rlsched.ir.expr import TRUE, Call, Const, Expr, Hole, Load, Symbol, Var, as_expr, call, const, select
from rlsched.ir.interned import Interned
from rlsched.ir.rewrite import fill, loads
from rlsched.ir.sizes import Sizes, axis_of, length_of, symbols_in, value_at


class Reducer(NamedTuple):
    """An associative and commutative operation on tuples of n accumulators.

    In `combine`, holes 0 to n-1 are one tuple and holes n to 2n-1 the other. The identity's dtypes are the
    accumulators' dtypes.
    """

    identity: tuple[Const, ...]
    combine: tuple[Expr, ...]

    def apply(self, left: Sequence[Expr], right: Sequence[Expr]) -> list[Expr]:
        return [fill(expr, [*left, *right]) for expr in self.combine]


def _extreme(dtype: str, sign: int) -> Const:
    if is_float(dtype):
        return const(sign * math.inf, dtype)
    if dtype == "bool":
        return const(sign > 0, dtype)
    return const(whole_numbers(dtype)[sign > 0], dtype)


def _binary(op: str, identity: Const) -> Reducer:
    return Reducer((identity,), (call(op, Hole(0, identity.dtype), Hole(1, identity.dtype)),))


def _argmax(dtype: str) -> Reducer:
    """Over (value, position). As in PyTorch, NaN is the largest value and the first of equals wins."""
    a, i, b, j = Hole(0, dtype), Hole(1, "int64"), Hole(2, dtype), Hole(3, "int64")
    a_nan, b_nan = call("ne", a, a), call("ne", b, b)
    keep = (a > b) | (a_nan & ~b_nan) | ((call("eq", a, b) | (a_nan & b_nan)) & (i < j))
    return Reducer((_extreme(dtype, -1), _extreme("int64", 1)), (select(keep, a, b), select(keep, i, j)))


REDUCERS: dict[str, Callable[[str], Reducer]] = {
    "sum": lambda dtype: _binary("add", const(0, dtype)),
    "prod": lambda dtype: _binary("mul", const(1, dtype)),
    "max": lambda dtype: _binary("max", _extreme(dtype, -1)),
    "min": lambda dtype: _binary("min", _extreme(dtype, 1)),
    "argmax": _argmax,
}


SCATTERS = ("set", "add", "mul", "min", "max")


class Into(NamedTuple):
    """Makes a stage a scatter. Its output takes over the memory of `base`, of which no stage reads what is overwritten.

    The stage's values are an element, whether to write it, and its indices in the output. `op`, one of `SCATTERS`,
    combines it with what is there. Points that differ along the stage's axes never write the same element. Points that
    differ only along `ordered` may, so those axes have no loops to schedule, and always run in order.
    """

    base: Buffer
    op: str
    ordered: tuple[Var, ...]


class Stage(Interned):
    """`outputs[axes] = epilogue(reduce(values over reduce_axes))`.

    Without a reducer, there is one value and one output. An epilogue has the reduction's result as hole 0;
    workloads have none, and schedules make them by fusing a consumer.
    """

    __slots__ = (
        "axes",
        "epilogue",
        "inputs",
        "into",
        "loads",
        "name",
        "outputs",
        "reduce_axes",
        "reducer",
        "symbols",
        "values",
    )

    def __init__(
        self,
        outputs: tuple[Buffer, ...],
        axes: tuple[Var, ...],
        values: tuple[Expr, ...],
        reduce_axes: tuple[Var, ...],
        reducer: Reducer | None,
        epilogue: Expr | None,
        into: Into | None = None,
    ) -> None:
        self.outputs, self.axes, self.values, self.into = outputs, axes, values, into
        self.reduce_axes, self.reducer, self.epilogue = reduce_axes, reducer, epilogue
        self.name = outputs[0].name
        self.loads = tuple(loads(values if epilogue is None else (*values, epilogue)))
        self.inputs = tuple(dict.fromkeys([load.buffer for load in self.loads] + ([into.base] if into else [])))
        limits = [axis.limit for axis in self.all_axes if axis.limit is not None]
        dims = [as_expr(size) for buffer in (*outputs, *self.inputs) if buffer.varies for size in buffer.dims]
        self.symbols: tuple[Symbol, ...] = symbols_in(
            [*limits, *dims, *values, *([] if epilogue is None else [epilogue])]
        )

    @staticmethod
    def elementwise(output: Buffer, axes: tuple[Var, ...], value: Expr) -> Stage:
        return Stage((output,), axes, (value,), (), None, None)

    @property
    def all_axes(self) -> tuple[Var, ...]:
        return self.axes + (self.into.ordered if self.into else self.reduce_axes)

    @property
    def group(self) -> tuple[Var, ...]:
        """Of a sum of `grouped` terms, the axes that run through one group."""
        value = self.values[0]
        if not (isinstance(value, Call) and value.op == "grouped" and self.reducer == REDUCERS["sum"]("float32")):
            return ()
        return tuple(axis for axis in self.reduce_axes if axis not in value.args[1].vars | value.args[2].vars)

    @property
    def term(self) -> Expr:
        """What the innermost sum adds."""
        return self.values[0].fields[1][0] if self.group else self.values[0]

    @property
    def target(self) -> Load:
        """The element of its first output that a point writes."""
        return Load(self.outputs[0], self.values[2:], TRUE) if self.into else self.outputs[0][self.axes]

    @property
    def points(self) -> int:
        """How many times its values are evaluated."""
        return math.prod(axis.extent for axis in self.all_axes)

    def points_at(self, sizes: Sizes) -> int:
        return math.prod(value_at(length_of(axis), sizes) for axis in self.all_axes)

    @property
    def index_size(self) -> int:
        return max(expr.index_size for expr in (*self.values, self.epilogue) if expr is not None)

    def mapped(self, change: Callable[[Expr], Expr]) -> Stage:
        """The same stage with `change` applied to its values and its epilogue."""
        epilogue = None if self.epilogue is None else change(self.epilogue)
        values, into = tuple(map(change, self.values)), self.fields[6:]
        return Stage(self.outputs, self.axes, values, self.reduce_axes, self.reducer, epilogue, *into)


def make_axes(shape: Sequence[int], reduces: bool = False) -> tuple[Var, ...]:
    """Axes are named by position, so that a trace means the same for any workload of the same structure."""
    letters = "krstuvw" if reduces else "ijlmnopq"
    return tuple(axis_of(letters[n] if n < len(letters) else f"{letters[0]}{n}", size) for n, size in enumerate(shape))
