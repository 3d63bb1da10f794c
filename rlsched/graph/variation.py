"""The sizes that torch.compile has left open in a graph, and the range of them that one plan serves."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from rlsched.frontend import internals
from rlsched.frontend.internals import tree_leaves
from rlsched.frontend.symbolic import Condition, formula_of
from rlsched.ir.expr import Expr, Symbol, Var, as_expr
from rlsched.ir.rewrite import substitute
from rlsched.ir.sizes import Undecided, most, shape_at, size_of, symbols_in, varies, varying

# A plan is first made for sizes up to these, or for less if its largest tensor would then be past the bytes. The range
# does not depend on the sizes that came first, so that another process finds the stored kernels.
_MOST, _MOST_IN_A_BATCH, _MOST_BYTES = 1024, 128, 256 << 20
_GROWTH = 2  # A range reaches at least this many times the size that it is made for.


class Call(NamedTuple):
    """All that may differ between two calls of a graph, other than its tensors' values and addresses."""

    values: tuple[int, ...]  # of the open sizes
    rest: tuple[Any, ...]


class Domain(NamedTuple):
    """The calls that a plan serves. `sizes` has, for each open size, a symbol of its own, a formula or a number."""

    sizes: tuple[int, ...]
    rest: tuple[Any, ...]
    symbols: tuple[Symbol, ...]
    conditions: Sequence[Condition] = ()

    def bound(self, call: Call) -> dict[Symbol, int]:
        return {own: call.values[own.number] for own in self.symbols}

    def is_near(self, call: Call) -> bool:
        """Whether the call differs only in sizes that vary, so that other ranges may serve it."""
        pairs = zip(self.sizes, call.values, strict=True)
        return call.rest == self.rest and all(
            value > 1 if varies(own) else value == own or own < 2 <= value for own, value in pairs
        )

    def spans(self, call: Call) -> bool:
        sizes = self.bound(call)
        is_inside = call.rest == self.rest and all(own.lo <= value <= own.hi for own, value in sizes.items())
        return is_inside and shape_at(self.sizes, sizes) == call.values

    def holds(self, call: Call) -> bool:
        tests = (own.holds(*[call.values[symbol.number] for symbol in own.symbols]) for own in self.conditions)
        return self.spans(call) and all(tests)

    def replaces(self, other: "Domain") -> bool:
        """Whether it is surely the other with wider ranges."""
        if (repr(self.sizes), self.rest) != (repr(other.sizes), other.rest):
            return False
        is_freer = {own.text for own in self.conditions} <= {own.text for own in other.conditions}
        return is_freer and all(a.hi >= b.hi for a, b in zip(self.symbols, other.symbols, strict=True))


class Variation:
    """`values` are torch.compile's stand-ins for the graph's arguments, by position, where those are symbolic."""

    def __init__(self, module: torch.fx.GraphModule, values: dict[int, Any]) -> None:
        self.formulas = {n: _formulas(value) for n, value in values.items()}
        # Each symbol is read from the first argument that has it alone.
        self._readers: dict[Any, Callable[[Sequence[Any]], int]] = {}
        self._limits: dict[Any, Any] = {}
        self._places: dict[Any, int] = {}  # among the sizes and strides of the first tensor that has it
        for n, value in values.items():
            for place, (number, read) in enumerate(_numbers(n, value)):
                if isinstance(number, torch.SymInt) and number.node.expr.is_Symbol:
                    self._readers.setdefault(number.node.expr, read)
                    self._limits[number.node.expr] = internals.largest_value(number)
                    if isinstance(value, torch.Tensor):
                        self._places.setdefault(number.node.expr, place)
        used = {symbol for own in tree_leaves(self.formulas) for symbol in getattr(own, "free_symbols", ())}
        if used - self._readers.keys():
            self._readers, self.formulas = {}, {}
        self._others = [read for n, value in values.items() if not self._readers for _, read in _numbers(n, value)]
        self._batches = {own[0][0] for own in self.formulas.values() if isinstance(own, tuple) and len(own[0]) > 1}
        made = [node.meta.get("example_value") for node in module.graph.nodes] if self._readers else []
        self._tensors = {*_volumes(tree_leaves(made)), *(_scores(module) if made else ())}

    def __bool__(self) -> bool:
        return bool(self._readers)

    @property
    def reads_anything(self) -> bool:
        return bool(self._readers or self._others)

    def call(self, arguments: Sequence[Any], rest: tuple[Any, ...]) -> Call:
        values = tuple([read(arguments) for read in self._readers.values()])
        return Call(values, (*rest, *[read(arguments) for read in self._others]))

    def domain(
        self, call: Call, fixed: Mapping[int, int], ends: Mapping[int, tuple[int, int]], earlier: Sequence[Domain]
    ) -> Domain:
        """One for the call and the `earlier` ones' ranges.

        By their numbers, `fixed` has what some sizes must equal, and `ends` the ranges of some.

        Sizes that are equal in the call, and in the same dimension of their tensors, are taken to be always equal.
        torch.compile keeps those of each layer's cache apart, which would give each layer kernels of its own.
        """
        tops, sizes, alike = self._tops(), list[int](), dict[Any, int]()
        for number, (own, value) in enumerate(zip(self._readers, call.values, strict=True)):
            wanted = tops[own] if value <= tops[own] else 1 << (_GROWTH * value - 1).bit_length()
            top = int(min(self._limits[own], max([wanted, *(most(domain.sizes[number]) for domain in earlier)])))
            low, top = ends.get(number, (2, top))
            size = value if value < 2 or top <= low else varying(number, low, top)
            sizes.append(alike.setdefault((self._places.get(own, own), value), size))
        symbols = {own.number: own for own in symbols_in(map(as_expr, sizes))}
        for number, equal in fixed.items():
            known: dict[Var, Expr] = {symbols[number]: as_expr(equal)} if number in symbols else {}
            sizes = [size_of(substitute(as_expr(size), known)) for size in sizes]
        return Domain(tuple(sizes), call.rest, symbols_in(map(as_expr, sizes)))

    def _tops(self) -> dict[Any, int]:
        tops = {
            own: int(min(self._limits[own], _MOST_IN_A_BATCH if own in self._batches else _MOST))
            for own in self._readers
        }
        while self._largest(tops) > _MOST_BYTES and max(tops.values()) > _GROWTH:
            widths = {own: top * (4 if own in self._batches and top > _GROWTH else 1) for own, top in tops.items()}
            widest = self._places.get(first := max(widths, key=widths.__getitem__), first)
            tops = {own: top // 2 or 1 if self._places.get(own, own) == widest else top for own, top in tops.items()}
        return tops

    def _largest(self, sizes: dict[Any, int]) -> int:
        return max(_evaluated(own, sizes) for own in (0, *self._tensors))

    def layouts(self, domain: Domain) -> dict[int, Any]:
        """By position: a tensor's shape and strides, or an integer. Raises `Undecided` for an odd formula."""
        sizes = dict(zip(self._readers, domain.sizes, strict=True))

        def converted(formula: Any) -> Any:
            if isinstance(formula, tuple):
                return tuple(map(converted, formula))
            return formula if isinstance(formula, int) else formula_of(formula, sizes.__getitem__)

        return {n: converted(own) for n, own in self.formulas.items()}


def _formula(number: Any) -> Any:
    return number.node.expr if isinstance(number, torch.SymInt) else number


def _formulas(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return tuple(map(_formula, value.shape)), tuple(map(_formula, value.stride()))
    return _formula(value)


def _numbers(n: int, value: Any) -> list[tuple[Any, Callable[..., int]]]:
    """Those of one argument, each with a function that reads it from a call's arguments."""
    if not isinstance(value, torch.Tensor):
        return [(value, lambda given: given[n])]
    sizes = [(size, lambda given, dim=dim: given[n].size(dim)) for dim, size in enumerate(value.shape)]
    return sizes + [(step, lambda given, dim=dim: given[n].stride(dim)) for dim, step in enumerate(value.stride())]


def _volumes(values: Iterable[Any]) -> list[Any]:
    """The bytes of each tensor whose size varies."""
    tensors = [own for own in values if isinstance(own, torch.Tensor)]
    return [_formula(own.numel()) * own.itemsize for own in tensors if isinstance(own.numel(), torch.SymInt)]


def _scores(module: torch.fx.GraphModule) -> Iterable[Any]:
    """The bytes of each attention's scores, which are no tensor of the graph."""
    for node in module.graph.nodes:
        if "scaled_dot_product" in str(node.target) and len(node.args) > 1:
            queries, keys = (own.meta["example_value"] for own in node.args[:2])
            yield _formula(queries.numel() // queries.shape[-1] * keys.shape[-2]) * 4


def _evaluated(formula: Any, sizes: dict[Any, int]) -> int:
    try:
        return 0 if isinstance(formula, int) else formula_of(formula, sizes.__getitem__)
    except (Undecided, LookupError, ZeroDivisionError):
        return 0
