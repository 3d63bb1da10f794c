"""Views, and the builder that turns operations on them into stages with affine indices."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rlsched.ir.buffer import Buffer
from rlsched.ir.expr import (
    FALSE,
    INDEX,
    LARGE_INDEX,
    TRUE,
    ZERO,
    Call,
    Expr,
    Load,
    Operand,
    Var,
    affine,
    all_of,
    as_expr,
    call,
    cast,
    is_size,
    terms_of,
)
from rlsched.ir.rewrite import loads, nodes, substituter
from rlsched.ir.sizes import divided, length_of, most, size_of, varies
from rlsched.ir.stage import make_axes
from rlsched.ir.workload import MAX_RANK, GeneratedGraph, Overwritten, Workload, check_size

Index = Sequence[Expr]
_MOST_FLAGS = 64  # in one expression


@dataclass(frozen=True, eq=False)
class View:
    """A tensor that needs no stage of its own. Its `element`, over `make_axes(shape)`, is a load or reads no memory."""

    builder: Builder
    shape: tuple[int, ...]
    element: Expr

    @property
    def dtype(self) -> str:
        return self.element.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, index: Sequence[Expr | int]) -> Expr:
        """An element. Outside the shape it is safe to evaluate, but may be any value."""
        place = substituter(dict(zip(make_axes(self.shape), map(as_expr, index), strict=True)))
        if isinstance(self.element, Load):
            return self.element.buffer[[place(part) for part in self.element.indices]]
        return place(self.element)

    def reindexed(self, shape: Sequence[int], source: Callable[[Index], Sequence[Expr | int]]) -> View:
        """The view whose element at `index` is this one's at `source(index)`."""
        view = self.builder.view(shape, lambda index: self[source(index)])
        if view.element.index_size > LARGE_INDEX and self.element.index_size > 1:
            # Each reshape of a transposed view multiplies the size of its index, and a stage starts it afresh.
            stored = self.builder.stored_as_it_is(self)
            return self.builder.view(shape, lambda index: stored[source(index)])
        return view

    def moved_to(self, buffer: Buffer) -> View:
        """The same elements of another buffer of the same shape."""
        assert isinstance(self.element, Load)
        return View(self.builder, self.shape, buffer[self.element.indices])

    def reshaped(self, shape: Sequence[int]) -> View:
        if tuple(shape) == self.shape:
            return self
        return self.reindexed(shape, lambda index: _regroup(index, shape, self.shape))


def flatten(index: Index, shape: Sequence[int]) -> Expr:
    """The row-major position of an index."""
    return affine([(part * math.prod(shape[dim + 1 :]), 1) for dim, part in enumerate(index)])


def unflatten(position: Expr, shape: Sequence[int]) -> list[Expr]:
    if varies(*shape):
        index = [position]
        for size in reversed(shape[1:]):
            index[:1] = divided(index[0], as_expr(size))
        return index
    return [position // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape)]


def _regroup(index: Index, shape: Sequence[int], target: Sequence[int]) -> list[Expr]:
    """The index into `target` with the same row-major position."""
    return unflatten(flatten(index, shape), target)


class Recipe(NamedTuple):
    """A stage before it is added to the graph. If it `keeps_order`, no builder sorts its reduction axes."""

    reducer: str | None
    shape: tuple[int, ...]
    over: tuple[int, ...]
    values: tuple[Expr, ...]
    keeps_order: bool = False

    def at(self, index: Index, inner: Index) -> tuple[Expr, ...]:
        axes = make_axes(self.shape) + make_axes(self.over, reduces=True)
        return tuple(map(substituter(dict(zip(axes, [*index, *inner], strict=True))), self.values))

    def divisions(self) -> list[Call]:
        calls = [node for node in nodes(self.values) if isinstance(node, Call) and node.op in ("floordiv", "mod")]
        return [own for own in calls if not is_size(own)]

    def split(self, axis: Var, factor: int) -> Recipe:
        def halved(axes: Sequence[Var]) -> tuple[int, ...]:
            return tuple(n for a in axes for n in ((length_of(a) // factor, factor) if a is axis else (length_of(a),)))

        shape, over = halved(make_axes(self.shape)), halved(make_axes(self.over, reduces=True))
        index = _regroup(make_axes(shape), shape, self.shape)
        inner = _regroup(make_axes(over, reduces=True), over, self.over)
        return Recipe(self.reducer, shape, over, self.at(index, inner))


class Write(NamedTuple):
    """For each point of `shape`, in order: an index, the element to combine there by `op`, and whether to do so."""

    shape: Sequence[int]
    op: str
    point: Callable[[Index], tuple[Sequence[Expr], Expr, Operand]]


def _next_split(recipe: Recipe) -> tuple[Var, int] | None:
    for division in recipe.divisions():
        divisor = size_of(division.args[1])
        for atom, scale in terms_of(division.args[0])[0]:
            factor = divisor // math.gcd(scale, *_coefficients(divisor))
            if type(atom) is Var and factor not in (1, length := length_of(atom)) and length % factor == 0:
                return atom, factor
    return None


def _coefficients(size: int) -> list[int]:
    terms, offset = terms_of(as_expr(size))
    return [offset, *(factor for _, factor in terms)]


def without_divisions(recipe: Recipe) -> Recipe:
    """Split the axes that a reshape merged: `x[i // 4, i % 4]` over 12 becomes `x[i, j]` over (3, 4)."""
    best = recipe
    while max(len(recipe.shape), len(recipe.over)) < MAX_RANK and (split := _next_split(recipe)):
        recipe = recipe.split(*split)
        if len(recipe.divisions()) < len(best.divisions()):
            best = recipe
    return best


def _in_tf32(value: Callable[[Index, Index], Expr], index: Index, inner: Index) -> Expr:
    """A product with no axis that is one factor's alone, such as a depthwise one, has no use for tensor cores."""
    if not (isinstance(term := value(index, inner), Call) and term.op == "mul" and term.dtype == "float32"):
        return term
    longer = frozenset().union(*(own.vars for own in index if own.hi))
    a, b = (side.vars & longer for side in term.args)
    return cast(term.args[0], "tfloat32") * cast(term.args[1], "tfloat32") if a - b and b - a else term


class Builder:
    """A `Graph` whose tensors are views. `dtype` is that of an input which names none.

    If it `checks_int4`, a kernel raises when the numbers of an input that it packs in four bits do not fit them.
    While it `uses_tf32`, the float32 factors of a matrix product or a convolution are rounded to tfloat32.
    """

    checks_int4, uses_tf32 = True, False

    def __init__(self, dtype: str = "float32") -> None:
        self.dtype, self._int4 = dtype, set[Buffer]()
        if dtype == "tfloat32":
            self.dtype, self.uses_tf32 = "float32", True
        self.dtypes: set[str] = set()  # of the inputs and the elementwise stages
        self._elementwise: dict[Buffer, Recipe] = {}
        self.updated: dict[int, Buffer] = {}  # by the position of each input that has been overwritten
        self._graph = GeneratedGraph()
        self._is_constant: list[bool] = []
        self._unread: dict[Buffer, Recipe] = {}
        self._positions: dict[Buffer, int] = {}  # of the inputs, and of what has taken their place
        self._scatters: dict[Expr, tuple[View, Write]] = {}  # by the element of each result
        self._faults: dict[str, list[View]] = {}

    def input(self, *shape: int, dtype: str | None = None, constant: bool = False, is_int4: bool = False) -> View:
        """One that `is_int4` is a constant of int8 whose numbers are all from -8 to 7."""
        self._positions[buffer := self._graph.input(shape, dtype or self.dtype)] = len(self._is_constant)
        self._is_constant.append(constant)
        self.dtypes.add(buffer.dtype)
        self._int4.update([buffer] * is_int4)
        return self._whole(buffer)

    def is_int4(self, value: Expr) -> bool:
        return isinstance(value, Load) and value.buffer in self._int4

    def definition(self, load: Load) -> Expr | None:
        """What an elementwise stage computes for an element of its result."""
        recipe = self._elementwise.get(load.buffer)
        return recipe.at(load.indices, ())[0] if recipe and load.mask is TRUE else None

    def view(self, shape: Sequence[int], element: Callable[[Index], Operand]) -> View:
        value = as_expr(element(make_axes(shape)))
        return View(self, tuple(shape), cast(value, "int64") if value.dtype == INDEX else value)

    def compute(self, shape: Sequence[int], value: Callable[[Index], Operand]) -> View:
        return self.add(Recipe(None, tuple(shape), (), (as_expr(value(make_axes(shape))),)))[0]

    def reduce(
        self, reducer: str, shape: Sequence[int], over: Sequence[int], value: Callable[[Index, Index], Expr]
    ) -> View:
        if self.uses_tf32 and reducer == "sum":
            value = functools.partial(_in_tf32, value)
        return self.reduce_tuple(reducer, shape, over, lambda index, inner: [value(index, inner)])[0]

    def reduce_tuple(
        self, reducer: str, shape: Sequence[int], over: Sequence[int], values: Callable[[Index, Index], Sequence[Expr]]
    ) -> list[View]:
        # A size of 1, as in a pointwise convolution's window, needs no axis.
        extents = tuple(size for size in over if size != 1)
        terms = values(make_axes(shape), _regroup(make_axes(extents, reduces=True), extents, over))
        return self.add(Recipe(reducer, tuple(shape), extents, tuple(terms)))

    def stored_as_it_is(self, view: View) -> View:
        """The same values, from a stage of their own."""
        return self._whole(self._graph.compute(view.shape, lambda *index: view.element))

    def scatter(self, x: View, write: Write) -> View:
        """A copy of `x` after the writes."""
        result = self._whole(self._scattered(self.stored_as_it_is(x), write))
        self._scatters[result.element] = x, write
        return result

    def overwrite(self, target: View, new: View) -> Buffer:
        """Write into part of an input, and return all of it. If `new` is a scatter into it, only that is done."""
        old = target.element.buffer if isinstance(target.element, Load) else None
        if old not in self._positions:
            raise Overwritten
        base, write = self._scatters.get(new.element, (None, None))
        if base is None or write is None or base.element is not target.element:
            base, write = target, Write(target.shape, "set", lambda index: (index, new[index], True))
        position, buffer = self._positions[old], self._scattered(base, write)
        self._positions[buffer], self.updated[position], self._is_constant[position] = position, buffer, False
        return buffer

    def _scattered(self, x: View, write: Write) -> Buffer:
        axes = make_axes(write.shape)
        index, element, is_written = write.point(axes)
        target = x[index]
        assert isinstance(target, Load)
        # An axis that is an index by itself keeps the writes apart. Those are sorted as they lie in memory.
        alone = {
            terms[0][0] for part in index if len(terms := [t for t in terms_of(part)[0] if not is_size(t[0])]) == 1
        }
        strides = dict(terms_of(target.buffer.largest_offset(target.indices))[0])
        free = sorted([axis for axis in axes if axis in alone], key=lambda axis: -abs(strides.get(axis, 0)))
        ordered = [axis for axis in axes if axis.extent > 1 and axis not in alone]
        shape, over = (list(map(length_of, own)) for own in (free, ordered))
        renamed: dict[Var, Expr] = dict.fromkeys(axes, ZERO)
        renamed.update(zip(free + ordered, make_axes(shape) + make_axes(over, reduces=True), strict=True))
        values = list(map(substituter(renamed), [element, as_expr(is_written), *target.indices]))
        self._note_reads(values)
        return self._graph.scatter(target.buffer, write.op, shape, over, lambda *_: values)

    def fault(self, kind: str, shape: Sequence[int], is_wrong: Callable[[Index], Expr]) -> None:
        """Note that PyTorch raises one of `FAULTS` if a condition holds at any point."""
        if is_wrong(make_axes(shape)) is not FALSE:
            found = self.reduce("max", (), shape, lambda _, index: cast(is_wrong(index), "int32"))
            self._faults.setdefault(kind, []).append(found)

    def flags(self) -> dict[str, View]:
        """For each kind of fault that can occur, whether it has."""

        def any_of(found: Sequence[View]) -> View:
            if len(found) > _MOST_FLAGS:
                found = [any_of(found[start : start + _MOST_FLAGS]) for start in range(0, len(found), _MOST_FLAGS)]
            return self.compute((), lambda _: ~all_of(call("eq", own[()], 0) for own in found))

        return {kind: any_of(found) for kind, found in self._faults.items()}

    def workload(self, outputs: Sequence[View], name: str) -> Workload:
        """The inputs that were overwritten follow the outputs, unless they are among them."""
        sources = [view.element.buffer if isinstance(view.element, Load) else None for view in outputs]
        for source in sources:
            if source is not None and sources.count(source) > 1:
                self._unread.pop(source, None)
        constants = [position for position, constant in enumerate(self._is_constant) if constant]
        stored = list(map(self._stored, outputs))
        updated = [buffer for buffer in self.updated.values() if buffer not in stored]
        return self._graph.workload(*stored, *updated, constants=constants, name=name)

    def _whole(self, buffer: Buffer) -> View:
        return self.view(buffer.dims, lambda index: buffer[index])

    def add(self, recipe: Recipe) -> list[View]:
        return [self._whole(buffer).reshaped(recipe.shape) for buffer in self._emit(without_divisions(recipe))]

    def _note_reads(self, values: Sequence[Expr]) -> None:
        for load in loads(values):
            self._unread.pop(load.buffer, None)

    def _emit(self, recipe: Recipe) -> tuple[Buffer, ...]:
        check_size(0, math.prod(map(most, recipe.shape + recipe.over)))
        self._note_reads(recipe.values)
        if recipe.reducer is None:
            buffers: tuple[Buffer, ...] = (self._graph.compute(recipe.shape, lambda *_: recipe.values[0]),)
            self._elementwise[buffers[0]] = recipe
            self.dtypes.add(buffers[0].dtype)
        else:
            buffers = self._graph.reduce_tuple(recipe.reducer, recipe.shape, recipe.over, lambda *_: recipe.values)
        if len(buffers) == 1:
            self._unread[buffers[0]] = recipe
        return buffers

    def _stored(self, view: View) -> Buffer:
        """A dense buffer for an output. Where possible, the producing stage is rewritten to avoid a copy."""
        element = view.element
        if isinstance(element, Load):
            source = element.buffer
            if source.dims == view.shape and element is self._whole(source).element:
                return source
            if (recipe := self._unread.get(source)) and most(view.size) <= source.size:
                values = recipe.at(element.indices, make_axes(recipe.over, reduces=True))
                moved = recipe._replace(shape=view.shape, values=values)
                is_small = all(value.index_size <= LARGE_INDEX for value in values)
                if is_small and (recipe.reducer is None or not moved.divisions()):
                    return self._emit(moved)[0]
        return self._emit(Recipe(None, view.shape, (), (element,)))[0]
