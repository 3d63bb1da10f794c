"""Attention in two passes over the keys, each of which needs only one tile of scores at a time.

The first finds each query's largest logit and its softmax's total, and the second computes the scores again and weighs
the values. So the weights are rounded to a narrow type after they are normalised, as the workload rounds them.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from rlsched.ir.expr import Call, Expr, Hole, Var, call, cast, const, narrowest, select
from rlsched.ir.rewrite import zero_unless
from rlsched.ir.stage import Reducer, Stage
from rlsched.schedule.rewrites.attention import Attention, attention_of
from rlsched.schedule.rewrites.draft import Draft
from rlsched.schedule.state import Dataflow

DEPTH_UNIT = 16  # Queries and keys are padded with zeros to a multiple of an instruction's depth.


class Operands(NamedTuple):
    """In their narrow type. `depth` runs along a query and a key, and `column` along a value."""

    attention: Attention
    query: Expr
    key: Expr
    value: Expr
    depth: Var
    column: Var


@functools.lru_cache(maxsize=1024)
def operands_of(flow: Dataflow, stage: Stage) -> Operands | None:
    """Of attention whose two products are each of one 16-bit float."""
    if not (found := attention_of(flow, stage)):
        return None
    draft, (length, *others) = Draft(flow, stage), flow.producer[found.score.buffer].reduce_axes
    columns = [axis for axis in stage.axes if axis in found.value.vars - found.weight.vars]
    if others or length.limit is not None or not columns:
        return None
    depth = Var("depth", length.extent + -length.extent % DEPTH_UNIT)
    if not (isinstance(term := draft.definition(found.score, [depth]), Call) and term.op == "mul"):
        return None
    query, key = sorted(map(narrowest, term.args), key=lambda side: found.key in side.vars)
    value, weight = narrowest(found.value), narrowest(found.weight)
    is_apart = found.query in query.vars - key.vars and found.key in (key.vars - query.vars) & value.vars
    is_narrow = {own.dtype for own in (query, key, value, weight)} in ({"bfloat16"}, {"float16"})
    if not (is_apart and is_narrow and depth in query.vars & key.vars):
        return None
    query, key = (zero_unless(side, depth < length.extent) for side in (query, key))
    return Operands(found, query, key, value, depth, columns[-1])


def _peak_and_total() -> Reducer:
    """Over (peak, the sum of exp(logit - peak)), with one exp. Equal peaks may be infinite, so they are set apart."""
    a, s, b, t = (Hole(n, "float32") for n in range(4))
    factor = select(call("eq", a, b), 1.0, call("exp", -call("abs", a - b)))
    total = select(a < b, s, t) * factor + select(a < b, t, s)
    return Reducer((const(-math.inf, "float32"), const(0, "float32")), (call("max", a, b), total))


def two_passes(stage: Stage, draft: Draft) -> Expr | None:
    """Each pass has its own copies of the operands, with the query or the key second to last."""
    if not (operands := operands_of(draft.flow, stage)):
        return None
    found, depth = operands.attention, operands.depth
    query, key, visible = found.query, found.key, found.visible

    def axes_of(value: Expr, *last: Var) -> list[Var]:
        return [*(axis for axis in stage.axes if axis in value.vars and axis not in last), *last]

    def copied(value: Expr, last: Sequence[Var], name: str) -> Expr:
        return cast(draft.compute(axes_of(value, *last), value, name), "float32")

    def logit(suffix: str) -> Expr:
        term = copied(operands.query, (query, depth), f"queries{suffix}")
        term *= copied(operands.key, (key, depth), f"keys{suffix}")
        return found.logit_of(draft.reduce("sum", [*rows, key], [depth], term, f"products{suffix}"))

    rows, reducer = axes_of(found.weight, query), _peak_and_total()
    terms = draft.compute([*rows, key], logit(""), "scores"), const(1, "float32")
    counted = [select(visible, *pair) for pair in zip(terms, reducer.identity, strict=True)]
    peak, total = draft.reduce_tuple(reducer, rows, [key], counted, "peak")
    weight = narrowest(found.weight_of(call("exp", logit("2") - peak), peak, total))
    weights = draft.compute([*rows, key], select(visible, weight, 0.0), "weights")
    term = cast(weights, "float32") * copied(operands.value, (key, operands.column), "values")
    return draft.reduce("sum", stage.axes, [key], select(visible, term, 0.0), "sums")
