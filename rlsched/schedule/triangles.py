"""Reductions that stop at a diagonal, as in causal attention, and what they leave unread of their producers."""

import functools
import itertools
from collections.abc import Mapping

from rlsched.ir.buffer import Buffer
from rlsched.ir.expr import TRUE, Call, Const, Expr, Load, Symbol, Var, terms_of
from rlsched.ir.rewrite import loads, substitute
from rlsched.ir.stage import Stage
from rlsched.schedule.state import Dataflow

_SAMPLES = 8  # along each axis, to estimate a share by


def is_diagonal(stage: Stage, test: Expr) -> bool:
    """Whether the test ends a reduction axis at a point that grows with the spatial axes."""
    if not (isinstance(test, Call) and test.op == "lt" and isinstance(test.args[1], Const)) or test.looks_up:
        return False
    terms = terms_of(test.args[0])[0] if test.args[0].dtype == "index" else ()
    kinds = {(atom in stage.reduce_axes, factor > 0) for atom, factor in terms if not isinstance(atom, Symbol)}
    return kinds == {(True, True), (False, False)} and all(isinstance(atom, Var) for atom, _ in terms)


def diagonal_test(stage: Stage) -> Expr:
    """The test that a point must pass to count in any of the stage's reductions. It may be TRUE."""
    identities = stage.reducer.identity if stage.reducer else ()
    test, *others = {
        value.args[0] if isinstance(value, Call) and value.op == "select" and value.args[2] is identity else TRUE
        for value, identity in zip(stage.values, identities, strict=False)
    } or {TRUE}
    return test if not others and is_diagonal(stage, test) else TRUE


def diagonal_of(stage: Stage) -> tuple[Expr, Expr]:
    """Of a reduction with one value, the test that a term must pass to count, which may be TRUE, and the term."""
    test = TRUE if stage.values[1:] else diagonal_test(stage)
    return test, stage.values[0] if test is TRUE else stage.values[0].fields[1][1]


@functools.lru_cache(maxsize=512)
def needed_parts(flow: Dataflow, stored: frozenset[Buffer]) -> Mapping[str, Expr]:
    """By stage, a test that every element passes on which a result depends. Most stages have none."""
    found: dict[str, Expr] = {}
    if all(diagonal_of(stage)[0] is TRUE for stage in flow.stages):
        return found

    def tests_for(consumer: Stage, load: Load, producer: Stage) -> set[Expr]:
        is_late = consumer.epilogue is not None and load in loads([consumer.epilogue])
        axes: dict[Var, Expr] = {i: a for i, a in zip(load.indices, producer.axes, strict=True) if type(i) is Var}
        tests = {found.get(consumer.name, TRUE), TRUE if is_late else diagonal_of(consumer)[0]} - {TRUE}
        return {substitute(own, axes) for own in tests if all(v in axes or type(v) is Symbol for v in own.vars)}

    # A scatter's axes are not its result's, and it hands on every element of the tensor that it writes into.
    whole = stored.union(own for stage in flow.stages if stage.into for own in (stage.into.base, *stage.outputs))
    for stage in (own for own in reversed(flow.stages) if whole.isdisjoint(own.outputs)):
        uses = [(c, load) for c in flow.consumers[stage.name] for load in c.loads if load.buffer in stage.outputs]
        common = set.intersection(*(tests_for(*use, stage) for use in uses)) if uses else set()
        if len(common) == 1:
            found[stage.name] = common.pop()
    return found


@functools.lru_cache(maxsize=1024)
def share_passing(test: Expr) -> float:
    """Of the points, roughly."""
    if not isinstance(test, Call):
        return 1.0
    terms, limit = terms_of(test.args[0])[0], test.args[1].lo
    steps = [
        [factor * (own.lo + (own.hi - own.lo) * (n + 0.5) / _SAMPLES) for n in range(_SAMPLES)] for own, factor in terms
    ]
    sums = [sum(parts) for parts in itertools.product(*steps)]
    return max(1, sum(own < limit for own in sums)) / len(sums)
