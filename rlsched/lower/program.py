"""The lowered form: statements that are neutral to the target, and their printer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rlsched.ir.buffer import Buffer
from rlsched.ir.expr import FALSE, TRUE, Expr, Load, Symbol, Var
from rlsched.ir.printer import format_expr
from rlsched.ir.stage import Reducer
from rlsched.schedule.state import SERIAL, Kind, Notes
from rlsched.targets import Intrinsic


class For(NamedTuple):
    """`extent` is at most the variable's own, and may be zero or negative. `notes` are the schedule loop's."""

    var: Var
    extent: Expr
    kind: Kind
    body: Body
    notes: Notes = ()


class If(NamedTuple):
    condition: Expr
    then: Body
    otherwise: Body = ()


class Store(NamedTuple):
    """Writes the element that `place` names, where its mask holds. With `lane`, for all its values at once."""

    place: Load
    value: Expr
    lane: Var | None = None


class Instruction(NamedTuple):
    """One use of an intrinsic. The accumulators and each operand are a vector, along their own one of `lanes`."""

    intrinsic: Intrinsic
    place: Load
    operands: tuple[Expr, ...]
    lanes: tuple[Var, ...]


class Allocate(NamedTuple):
    buffer: Buffer
    body: Body


class Barrier(NamedTuple):
    """Waits for all the threads of a GPU block."""


class Commit(NamedTuple):
    """Ends a group of a thread's stores to these shared buffers, which need not land until an `Await` covers them."""

    buffers: frozenset[str]


class Await(NamedTuple):
    """Waits for all but the latest `pending` groups of this thread's stores."""

    pending: int


class AllReduce(NamedTuple):
    """Combines each accumulator across thread.x. The first thread of each row receives the result."""

    places: tuple[Load, ...]
    reducer: Reducer


class Invoke(NamedTuple):
    """Calls one of the CUDA back end's helpers, such as a tensor core's product, on the addresses of `places`."""

    helper: str
    constants: tuple[int, ...] = ()
    places: tuple[Load, ...] = ()


Statement = For | If | Store | Instruction | Invoke | Allocate | Barrier | Commit | Await | AllReduce
Body = tuple[Statement, ...]


class Program(NamedTuple):
    """Kernels that run one after another. `setup` runs only when a constant input changes, and fills `folded`."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    folded: tuple[Buffer, ...]
    temporaries: tuple[Buffer, ...]
    setup: tuple[Body, ...]
    kernels: tuple[Body, ...]
    symbols: tuple[Symbol, ...] = ()
    is_small: Expr = FALSE  # whether the call's sizes leave too little work for threads
    swizzled: tuple[tuple[str, int], ...] = ()  # the names of those buffers, and the bytes of their rows
    has_failed: Expr = FALSE  # whether, after the kernels, the call must be run again by `fallback`
    fallback: Program | None = None
    smaller: Program | None = None  # It runs the calls that are within its own symbols' ranges.

    def versions(self) -> list[Program]:
        """Itself, and every program that a call may take in its place."""
        return [self, *(each for own in (self.fallback, self.smaller) if own for each in own.versions())]

    def mapped(self, change: Callable[[Body], Body]) -> Program:
        """With `change` applied to the body of every kernel."""
        return self._replace(setup=tuple(map(change, self.setup)), kernels=tuple(map(change, self.kernels)))

    def __str__(self) -> str:
        titled = [("setup", body) for body in self.setup] + [("kernel", body) for body in self.kernels]
        return "\n".join(line for title, body in titled for line in [f"{title}:", *_format(body, "  ")])


def when(condition: Expr, then: Body, otherwise: Body = ()) -> Body:
    """An `If`, unless the outcome is known."""
    if condition is TRUE or condition is FALSE:
        return then if condition is TRUE else otherwise
    return (If(condition, then, otherwise),) if then or otherwise else ()


def allocate(buffers: Sequence[Buffer], body: Body) -> Body:
    for buffer in reversed(buffers):
        body = (Allocate(buffer, body),)
    return body


def walk(body: Body) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, If):
            yield from walk(statement.then + statement.otherwise)
        elif isinstance(statement, For | Allocate):
            yield from walk(statement.body)


def expressions(body: Body) -> Iterator[Expr]:
    for statement in walk(body):
        match statement:
            case For():
                yield statement.extent
            case If():
                yield statement.condition
            case Store():
                yield from (statement.place, statement.value)
            case Instruction():
                yield from (statement.place, *statement.operands)
            case AllReduce() | Invoke():
                yield from statement.places


def map_statements(body: Body, change: Callable[[Statement], Body]) -> Body:
    """Replace every statement by `change(statement)`, from the inside out."""
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, If):
            then, otherwise = map_statements(statement.then, change), map_statements(statement.otherwise, change)
            statement = If(statement.condition, then, otherwise)
        elif isinstance(statement, For | Allocate):
            statement = statement._replace(body=map_statements(statement.body, change))
        result += change(statement)
    return tuple(result)


def map_expressions(body: Body, change: Callable[[Expr], Expr]) -> Body:
    """Replace every expression by `change(expression)`, and drop what can then never run."""
    result: list[Statement] = []
    for statement in body:
        match statement:
            case Store(place, value, lane):
                if isinstance(changed := change(place), Load):
                    result.append(Store(changed, change(value), lane))
            case Instruction(intrinsic, place, operands, lanes):
                if isinstance(changed := change(place), Load):
                    result.append(Instruction(intrinsic, changed, tuple(map(change, operands)), lanes))
            case If(condition, then, otherwise):
                test = change(condition)
                then = () if test is FALSE else map_expressions(then, change)
                result += when(test, then, () if test is TRUE else map_expressions(otherwise, change))
            case For(var, extent, kind, inner, notes):
                result.append(For(var, change(extent), kind, map_expressions(inner, change), notes))
            case Allocate(buffer, inner):
                result.append(Allocate(buffer, map_expressions(inner, change)))
            case AllReduce() | Invoke():
                places = tuple(own for own in map(change, statement.places) if isinstance(own, Load))
                result.append(statement._replace(places=places))
            case _:
                result.append(statement)
    return tuple(result)


def _format(body: Body, indent: str) -> Iterator[str]:
    deeper = indent + "  "
    for statement in body:
        match statement:
            case For(var, extent, kind, inner, notes):
                marks = "".join(f", {key}={value}" for key, value in notes)
                yield f"{indent}for {var.name} in {'range' if kind is SERIAL else kind}({format_expr(extent)}{marks}):"
                yield from _format(inner, deeper)
            case If(condition, then, otherwise):
                yield f"{indent}if {format_expr(condition)}:"
                yield from _format(then, deeper)
                if otherwise:
                    yield f"{indent}else:"
                    yield from _format(otherwise, deeper)
            case Store(place, value, lane):
                lanes = "" if lane is None else f"  # {lane.extent} lanes"
                yield f"{indent}{format_expr(place)} = {format_expr(value)}{lanes}"
            case Instruction(intrinsic, place, operands, _):
                yield f"{indent}{format_expr(place)} += {intrinsic.name}({', '.join(map(format_expr, operands))})"
            case Allocate(buffer, inner):
                yield f"{indent}{buffer.name} = {buffer.scope}{list(buffer.shape)}"
                yield from _format(inner, indent)
            case Invoke(helper, constants, places):
                yield f"{indent}{helper}({', '.join([*map(format_expr, places), *map(str, constants)])})"
            case Barrier():
                yield f"{indent}barrier()"
            case Commit(buffers):
                yield f"{indent}commit({', '.join(sorted(buffers))})"
            case Await(pending):
                yield f"{indent}await(pending={pending})"
            case AllReduce(places, _):
                yield f"{indent}all_reduce({', '.join(map(format_expr, places))})"
