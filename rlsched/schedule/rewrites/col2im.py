"""A convolution of an input with zeros between its elements, as a transposed one is, without multiplying the zeros.

Each true element is multiplied by every tap, and summed over the channels. Each output then adds those that reach it.
"""

import functools
import math
from typing import NamedTuple

from rlsched.ir.expr import TRUE, Call, Expr, Load, Var, const
from rlsched.ir.rewrite import nodes, rewrite_loads, zero_unless
from rlsched.ir.sizes import axis_of, within
from rlsched.ir.stage import REDUCERS, Stage
from rlsched.schedule.rewrites.draft import Draft
from rlsched.schedule.state import Dataflow


class Spread(NamedTuple):
    """A sum of `term`, whose factor `data` is `source` where `test` holds, and else zero.

    The source's dimensions `dims` move with the output's places and with `taps`.
    """

    term: Expr
    data: Load
    source: Load
    weights: Load
    test: Expr
    dims: tuple[int, ...]
    taps: tuple[Var, ...]
    channels: tuple[Var, ...]

    @property
    def saving(self) -> int:
        """The direct sum's multiplications over those that are left."""
        return math.prod(own.args[1].lo for own in nodes([self.test]) if isinstance(own, Call) and own.op == "mod")


@functools.lru_cache(maxsize=1024)
def spread_of(flow: Dataflow, stage: Stage) -> Spread | None:
    term, draft = stage.values[0], Draft(flow, stage)
    if not (stage.reducer == REDUCERS["sum"](term.dtype) and isinstance(term, Call) and term.op == "mul"):
        return None
    data, weights = map(_without_casts, term.args)
    if not (isinstance(data, Load) and isinstance(weights, Load) and data.mask is TRUE) or term.looks_up:
        return None
    match (producer := draft.producer(data)) and not producer.reducer and draft.definition(data):
        case Call(op="select", args=(test, Load() as source, zero)) if zero is const(0, data.dtype):
            return _spread(stage, data, source, weights, test)
    return None


def _without_casts(value: Expr) -> Expr:
    return _without_casts(value.args[0]) if isinstance(value, Call) and value.op == "cast" else value


def _spread(stage: Stage, data: Load, source: Load, weights: Load, test: Expr) -> Spread | None:
    dims = tuple(dim for dim, index in enumerate(source.indices) if index.vars & test.vars)
    moving = frozenset().union(*(source.indices[dim].vars for dim in dims))
    taps = tuple(axis for axis in stage.reduce_axes if axis in moving)
    channels = tuple(axis for axis in stage.reduce_axes if axis not in moving)
    is_plain = not (source.looks_up or test.looks_up) and source is source.buffer[source.indices]
    is_apart = test.vars <= moving and all(axis not in weights.vars for axis in stage.axes if axis in moving)
    is_apart &= all(moving.isdisjoint(index.vars) for dim, index in enumerate(source.indices) if dim not in dims)
    found = Spread(stage.values[0], data, source, weights, test, dims, taps, channels)
    return found if is_plain and is_apart and taps and channels and found.saving > 1 else None


def col2im(stage: Stage, draft: Draft) -> Expr | None:
    """Both new stages have the filters last, where they are the lanes of a product's tile."""
    if not (found := spread_of(draft.flow, stage)):
        return None
    source, weights, taps = found.source, found.weights, found.taps
    pixels = {dim: axis_of(f"dim{dim}", source.buffer.dims[dim]) for dim in found.dims}
    indices = [source.indices[dim] for dim in found.dims]
    places = [axis for axis in stage.axes if any(axis in index.vars for index in indices)]
    filters = [axis for axis in stage.axes if axis in weights.vars - source.vars]
    batch = [axis for axis in stage.axes if axis.extent > 1 and axis not in (*places, *filters)]
    element = source.buffer[[pixels.get(dim, index) for dim, index in enumerate(source.indices)]]
    product = rewrite_loads(found.term, lambda load: element if load is found.data else load)
    columns = draft.reduce("sum", [*batch, *pixels.values(), *taps, *filters], found.channels, product, "columns")
    reaches = found.test & within(indices, [source.buffer.dims[dim] for dim in found.dims])
    term = zero_unless(Load(columns.buffer, (*batch, *indices, *taps, *filters), TRUE), reaches)
    return draft.reduce("sum", [*batch, *places, *filters], taps, term, "sums")
