"""What a rewrite works with: the definitions of the tensors that a stage reads, and the stages that it adds."""

from collections.abc import Callable, Sequence

from rlsched.errors import ScheduleError, suggest
from rlsched.ir.buffer import Buffer
from rlsched.ir.dtypes import wide
from rlsched.ir.expr import TRUE, Expr, Load, Symbol, Var, cast
from rlsched.ir.rewrite import rewrite_loads, substitute, zero_unless
from rlsched.ir.sizes import length_of
from rlsched.ir.stage import REDUCERS, Reducer, Stage, make_axes
from rlsched.schedule.stages import fresh_name
from rlsched.schedule.state import Dataflow

_DEEPEST = 64  # operations in an expression that definitions are still substituted into


class Draft:
    """The stages that are to replace one. `flags` are those whose result, if it is not zero, says that they failed."""

    def __init__(self, flow: Dataflow, replaced: Stage) -> None:
        self.flow, self.replaced = flow, replaced
        self.stages: list[Stage] = []
        self.flags: list[Buffer] = []

    def compute(self, axes: Sequence[Var], value: Expr, name: str = "") -> Load:
        """Add a stage with a dimension for each of `axes`, and return its element at them."""
        return self.reduce_tuple(None, axes, (), [value], name)[0]

    def reduce(self, reducer: str, axes: Sequence[Var], over: Sequence[Var], value: Expr, name: str = "") -> Load:
        """As `compute`, of the "sum", "prod", "max" or "min" of `value` along the axes `over`."""
        if reducer not in (known := ("sum", "prod", "max", "min")):
            raise ScheduleError(f"unknown reducer {reducer!r}; {suggest(str(reducer), known)}")
        value = cast(value, wide(value.dtype))
        return self.reduce_tuple(REDUCERS[reducer](value.dtype), axes, over or [Var("unit", 1)], [value], name)[0]

    def reduce_tuple(
        self, reducer: Reducer | None, axes: Sequence[Var], over: Sequence[Var], values: Sequence[Expr], name: str
    ) -> list[Load]:
        """Add a stage with an output for each value. Only a built-in rewrite may have several."""
        used = frozenset().union(*(value.vars for value in values))
        if strays := sorted(own.name for own in used.difference(axes, over) if not isinstance(own, Symbol)):
            raise ScheduleError(f"a new stage's value uses the axis {strays[0]}; list it among the stage's axes")
        shape = [length_of(axis) for axis in axes]
        spatial, inner = make_axes(shape), make_axes([length_of(axis) for axis in over], reduces=True)
        values = tuple(substitute(own, dict(zip([*axes, *over], spatial + inner, strict=True))) for own in values)
        label = fresh_name(self.flow, f"{self.replaced.name}_{name or len(self.stages)}")
        outputs = tuple(Buffer.dense(f"{label}_{n}" if n else label, shape, own.dtype) for n, own in enumerate(values))
        self.stages.append(Stage(outputs, spatial, values, inner, reducer, None))
        return [output[list(axes)] for output in outputs]

    def producer(self, load: Load) -> Stage | None:
        """The stage that makes a tensor, unless that is an input or a stage of several values."""
        stage = self.flow.producer.get(load.buffer)
        return stage if stage and len(stage.values) == 1 and stage.epilogue is None else None

    def definition(self, load: Load, over: Sequence[Expr] = ()) -> Expr:
        """Its producer's value at the load's indices. For a reduction, that is the term at `over`."""
        if not (stage := self.producer(load)) or len(over) != len(stage.reduce_axes):
            raise ScheduleError(f"{load.buffer.name} has no definition with {len(over)} reduction axes")
        value = substitute(stage.values[0], dict(zip(stage.all_axes, (*load.indices, *over), strict=True)))
        return value if load.mask is TRUE else zero_unless(value, load.mask)

    def expanded(self, value: Expr, wanted: Callable[[Stage], bool] = lambda _: True) -> Expr:
        """With the definition of each elementwise stage in place of its element."""

        def expand(load: Load) -> Expr:
            stage = self.producer(load)
            return self.definition(load) if stage and not stage.reducer and wanted(stage) else load

        while value.depth < _DEEPEST and (deeper := rewrite_loads(value, expand)) is not value:
            value = deeper
        return value
