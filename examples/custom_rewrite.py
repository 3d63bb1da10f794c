"""A rewrite: (a @ b) @ c takes far fewer multiplications as a @ (b @ c) when c is narrow."""

import numpy as np

import rlsched
from rlsched.ir.expr import Call, Expr, Load, Var
from rlsched.ir.stage import REDUCERS, Stage
from rlsched.space import Draft, Rewrite


def factors(value: Expr) -> tuple[Expr, ...]:
    return value.args if isinstance(value, Call) and value.op == "mul" else ()


def is_sum(stage: Stage | None) -> bool:
    return stage is not None and stage.reducer == REDUCERS["sum"]("float32") and len(stage.reduce_axes) == 1


def reassociate(stage: Stage, draft: Draft) -> Expr | None:
    match factors(stage.values[0]):
        case [Load() as ab, c] if is_sum(stage) and (first := draft.producer(ab)) and is_sum(first):
            inner, outer = Var("inner", first.reduce_axes[0].extent), stage.reduce_axes[0]
            match factors(draft.definition(ab, [inner])):
                case [a, b] if outer not in a.vars:
                    kept = [axis for axis in (inner, *stage.axes) if axis in b.vars | c.vars]
                    return draft.reduce("sum", stage.axes, [inner], a * draft.reduce("sum", kept, [outer], b * c))
    return None  # It does not apply, and is not offered.


a, b, c = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((200, 96), (96, 300), (300, 4)))
g = rlsched.Graph()
x, y, z = (g.input(array.shape) for array in (a, b, c))
xy = g.reduce("sum", (200, 300), (96,), lambda i, j, k: x[i, k] * y[k, j])
chain = g.workload(g.reduce("sum", (200, 4), (300,), lambda i, j, k: xy[i, k] * z[k, j]))
kernel = rlsched.tune(chain, target="cpu", trials=4, rules=[Rewrite(reassociate)])

assert kernel.report["moves"]["out0.reassociate"] == 1
np.testing.assert_allclose(kernel(a, b, c), a @ b @ c, atol=0.02)
print(kernel.schedule)
