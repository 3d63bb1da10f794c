"""Lowering: from a schedule to statements, through numbered phases."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from rlsched.errors import Error
from rlsched.ir.collection import without_collection
from rlsched.lower import passes as builtin
from rlsched.lower.nests import build_nests
from rlsched.lower.program import (
    Allocate,
    For,
    If,
    Instruction,
    Program,
    Statement,
    Store,
    map_expressions,
    map_statements,
    walk,
)
from rlsched.schedule import Schedule
from rlsched.schedule.state import Kind
from rlsched.targets import Target

__all__ = [
    "Allocate", "For", "If", "Instruction", "Kind", "Pass", "Program", "Statement", "Store", "lower", "map_expressions",
    "map_statements", "steps", "walk",
]  # fmt: skip

Pass = Callable[[Program], Program]
LAST_PHASE = 3


@without_collection()
def lower(schedule: Schedule, target: Target, passes: Sequence[tuple[int, Pass]] = ()) -> Program:
    *_, (_, program) = steps(schedule, target, passes)
    fallback = lower(schedule.fallback(), target, passes) if schedule.rewritten.flags else None
    smaller = lower(schedule.smaller, target, passes) if schedule.smaller else None
    return program._replace(fallback=fallback, smaller=smaller)


def checked_passes(passes: Iterable[tuple[int, Pass]]) -> tuple[tuple[int, Pass], ...]:
    if not isinstance(passes, Iterable):
        raise Error(f"passes={passes!r} is not a list; give a list of (phase, function) pairs")
    for pair in (listed := tuple(passes)):
        if not (isinstance(pair, Sequence) and len(pair) == 2 and callable(pair[1])):
            raise Error(f"{pair!r} is not a lowering pass; give a (phase, function) pair")
        if type(pair[0]) is not int or pair[0] < 0:
            raise Error(f"{pair[0]!r} is not a phase; give a whole number from 0 to {LAST_PHASE}")
    return listed


def _name(run: Pass, position: int) -> str:
    """A pass's name. All lambdas have the same `__name__`, so they are named by their position in the list."""
    name = getattr(getattr(run, "func", run), "__name__", type(run).__name__)
    return f"passes[{position}]" if name == "<lambda>" else name


def steps(schedule: Schedule, target: Target, passes: Sequence[tuple[int, Pass]] = ()) -> Iterator[tuple[str, Program]]:
    """The name of each pass, with the program after it.

    A custom pass is a (phase, function) pair. Phase 0 follows `<loops>`, 1 `<flatten>`, 2 `<unroll>`, and 3 or more
    `<cleanup>`. Passes in one of these four slots run in the order given.
    """
    passes = checked_passes(passes)

    def custom(slot: int) -> list[tuple[str, Pass]]:
        return [(_name(run, n), run) for n, (phase, run) in enumerate(passes) if min(phase, LAST_PHASE) == slot]

    def vectorize(program: Program) -> Program:
        folded = {buffer.name for buffer in program.folded if target.kind == "cpu"}
        return program.mapped(lambda body: builtin.vectorize(body, target.most_lanes, folded))

    # Flattening comes first, so that vectorisation sees real strides. Unrolling follows it, so that a tile's guards
    # fold into constant masks. NVRTC unrolls by itself, from a pragma.
    pipeline: list[tuple[str, Pass]] = [
        *custom(0),
        ("<flatten>", lambda program: program.mapped(builtin.flatten)),
        *custom(1),
        ("<vectorize>", vectorize),
        ("<unroll>", lambda program: program.mapped(builtin.unroll) if target.kind == "cpu" else program),
        *custom(2),
        ("<cleanup>", lambda program: program.mapped(builtin.clean_up)),
        *custom(3),
    ]
    program = build_nests(schedule, target)
    yield "<loops>", program
    for name, run in pipeline:
        try:
            program = run(program)
        except Exception as error:
            raise Error(f"the lowering pass {name} raised {type(error).__name__}: {error}") from error
        if not isinstance(program, Program):
            raise Error(f"the lowering pass {name} returned {type(program).__name__}; it must return the program")
        yield name, program
