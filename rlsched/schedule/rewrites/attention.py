"""Attention, restated so that a block of queries goes through it alone, and skips what a causal mask hides."""

import functools
import math
from typing import NamedTuple

from rlsched.ir.expr import FALSE, TRUE, ZERO, Call, Expr, Load, Var, call, cast, const, narrowest, select
from rlsched.ir.rewrite import loads, nodes, rewrite, substitute
from rlsched.ir.stage import REDUCERS, Stage
from rlsched.schedule.rewrites.draft import Draft
from rlsched.schedule.state import Dataflow
from rlsched.schedule.triangles import is_diagonal

_HIDDEN = const(-math.inf, "float32")


class Attention(NamedTuple):
    """The sum along `key` of `weight * value`, where `weight` is made from `power` and its `total`.

    `power` is `exp(logit - peak)`, and `logit` is made from `score`. A key counts only where `visible` holds.
    """

    query: Var
    key: Var
    weight: Expr
    value: Expr
    power: Expr
    total: Load
    peak: Load
    logit: Expr
    score: Load
    visible: Expr

    def logit_of(self, score: Expr) -> Expr:
        """Of a visible key. Each reduction leaves the hidden ones out, so the logit need not mark them."""
        visible = self.visible
        shown = {} if visible is TRUE else {visible: TRUE, call("le", *visible.fields[1][::-1]): FALSE}
        return _replaced(self.logit, {self.score: score, **shown})

    def weight_of(self, power: Expr, peak: Expr, total: Expr) -> Expr:
        return _replaced(_replaced(self.weight, {self.power: power}), {self.total: total, self.peak: peak})


@functools.lru_cache(maxsize=1024)
def attention_of(flow: Dataflow, stage: Stage) -> Attention | None:
    term, draft = stage.values[0], Draft(flow, stage)
    if stage.reducer != REDUCERS["sum"]("float32") or not (isinstance(term, Call) and term.op == "mul"):
        return None
    if len(stage.reduce_axes) > 1 or stage.outputs[0].dtype != "float32":
        return None
    key = stage.reduce_axes[0]

    def terms(reducer: str, value: Expr) -> dict[Expr, Load]:
        """For each such reduction along the keys that the value reads, its term."""
        found = [(own, draft.producer(own)) for own in loads([value]) if own.mask is TRUE and key not in own.vars]
        return {
            draft.expanded(draft.definition(load, [key])): load
            for load, own in found
            if own and own.reducer == REDUCERS[reducer]("float32") and own.reduce_axes == stage.reduce_axes
        }

    for side, value in (term.args, term.args[::-1]):
        weight = draft.expanded(side)
        for power, total in terms("sum", weight).items():
            match power:
                case Call(op="exp", args=(Call(op="sub", args=(logit, Load() as peak)),)) if power in nodes([weight]):
                    scores = [own for own in loads([logit]) if _is_product(draft, own) and key in own.vars]
                    queries = [axis for axis in stage.axes if axis in logit.vars - value.vars]
                    if terms("max", peak).get(logit) is peak and len(scores) == 1 and queries:
                        parts = weight, value, power, total, peak, logit, scores[0]
                        query = max(reversed(queries), key=lambda axis: axis.extent)  # Others count grouped heads.
                        return Attention(query, key, *parts, _visible(stage, logit))
    return None


def _is_product(draft: Draft, load: Load) -> bool:
    stage = draft.producer(load)
    return bool(stage and load.mask is TRUE and not load.looks_up and stage.reducer == REDUCERS["sum"]("float32"))


def _replaced(value: Expr, changes: dict[Expr, Expr]) -> Expr:
    return rewrite(value, lambda node: changes.get(node, node))


def _visible(stage: Stage, logit: Expr) -> Expr:
    """A diagonal past which the logit is minus infinity, and before which every query has a key."""
    for test in nodes([logit]):
        if isinstance(test, Call) and test.op == "lt":
            for visible, hidden in ((test, FALSE), (call("le", *test.args[::-1]), TRUE)):
                is_hiding = is_diagonal(stage, visible) and _replaced(logit, {test: hidden}) is _HIDDEN
                if is_hiding and substitute(visible, {stage.reduce_axes[0]: ZERO}) is TRUE:
                    return visible
    return TRUE


def attention(stage: Stage, draft: Draft) -> Expr | None:
    """Every new stage has the query among its axes, and the division by the total follows the second product."""
    if not (found := attention_of(draft.flow, stage)):
        return None
    key, visible, product = found.key, found.visible, draft.producer(found.score)
    assert product is not None
    rows = [axis for axis in stage.axes if axis in found.weight.vars]
    depth = [Var(f"depth{n}", axis.extent, axis.limit) for n, axis in enumerate(product.reduce_axes)]
    score = draft.reduce("sum", [*rows, key], depth, _with_keys_apart(draft, found, depth), "products")
    logit = draft.compute([*rows, key], found.logit_of(score), "scores")
    peak = draft.reduce("max", rows, [key], select(visible, logit, _HIDDEN), "peak")
    # The minimum changes no power that is used, and lets a code generator leave out the handling of overflow.
    power = draft.compute([*rows, key], call("exp", call("min", logit - peak, 0.0)), "powers")
    total = draft.reduce("sum", rows, [key], select(visible, power, 0.0), "total")

    weight = found.weight_of(power, peak, total)
    if not (is_deferred := _is_proportional(weight, power, key)):
        power = draft.compute([*rows, key], narrowest(weight), "weights")
    term = select(visible, cast(power, "float32") * found.value, 0.0)
    result = draft.reduce("sum", stage.axes, [key], term, "sums")
    return _replaced(weight, {power: result}) if is_deferred else result


def _with_keys_apart(draft: Draft, found: Attention, depth: list[Var]) -> Expr:
    """The scores' term. Keys that lie in the queries' tensor get a stage of their own, or they could not be packed."""
    term = draft.definition(found.score, depth)
    match sorted(loads([term]), key=lambda own: found.key in own.vars):
        case [queries, keys] if queries.buffer is keys.buffer and not keys.looks_up:
            axes = [own for own in (*draft.replaced.axes, found.key, *depth) if own in keys.vars]
            return _replaced(term, {keys: draft.compute(axes, keys, "keys")})
    return term


def _is_proportional(weight: Expr, power: Expr, key: Var) -> bool:
    """Whether the weight is the power times something that is the same for every key."""
    match weight:
        case Call(op="mul" | "div", args=(a, b)) if key not in b.vars:
            return _is_proportional(a, power, key)
        case Call(op="mul", args=(a, b)) if key not in a.vars:
            return _is_proportional(b, power, key)
        case Call(op="select", args=(test, a, b)) if key not in test.vars and a is const(0, "float32"):
            return _is_proportional(b, power, key)
    return weight is power
