"""Tracing with sizes that vary: PyTorch's symbolic integers on the way in, and the IR's sizes on the way out."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

from rlsched.errors import Error
from rlsched.frontend import internals
from rlsched.ir.expr import Symbol, call
from rlsched.ir.sizes import Size, Sizes, Undecided, least, size_of

_MOST_TRIED = 1 << 20  # combinations of sizes, for one condition


class Condition(NamedTuple):
    """`holds` takes the values of the symbols."""

    text: str
    symbols: tuple[Symbol, ...]
    holds: Callable[..., Any]


class Symbols:
    """One trace's. PyTorch takes a symbol for 2 or more, and notes each condition that the traced code tests."""

    def __init__(self, examples: Sizes) -> None:
        self._env = internals.shape_environment()
        self._given = {own: internals.new_symbol(self._env, own.name, own.hi, size) for own, size in examples.items()}
        self._ours = {given.node.expr: own for own, given in self._given.items()}

    def fake_mode(self) -> Any:
        return internals.FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)

    def for_torch(self, size: int) -> Any:
        def converted(expr: Any) -> Any:
            if isinstance(expr, Symbol):
                return self._given[expr]
            if hasattr(expr, "op"):
                return getattr(operator, expr.op)(*map(converted, expr.args))
            return sum((converted(atom) * factor for atom, factor in expr.terms), expr.offset) if expr.vars else expr.lo

        return converted(size.expr) if isinstance(size, Size) else size

    def from_torch(self, number: Any) -> Any:
        """A symbolic float or truth value becomes the example's, under a condition."""
        if isinstance(number, torch.SymInt):
            try:
                return formula_of(number.node.expr, lambda symbol: Size(self._ours[symbol]))
            except Undecided:
                return int(number)
        return (
            float(number)
            if isinstance(number, torch.SymFloat)
            else bool(number)
            if isinstance(number, torch.SymBool)
            else number
        )

    def equalities(self) -> dict[Symbol, int | None]:
        """What the code has found symbols equal to, or None if no size can say. The tape is then not to be used."""
        found: dict[Symbol, int | None] = {}
        for symbol in self._env.replacements.keys() & self._ours.keys():
            try:
                found[self._ours[symbol]] = formula_of(self._env.replace(symbol), lambda own: Size(self._ours[own]))
            except (Undecided, LookupError):
                found[self._ours[symbol]] = None
        return found

    def conditions(self) -> list[Condition]:
        """The tape is right where they all hold."""
        found = []
        for condition in internals.conditions_of(self._env):
            symbols = sorted(condition.free_symbols, key=str)
            ours = tuple(self._ours[own] for own in symbols)
            text = str(condition.xreplace({own: type(own)(self._ours[own].name) for own in symbols}))
            found.append(Condition(text, ours, internals.as_function(condition, symbols)))
        return found

    def narrowed(self, conditions: Sequence[Condition]) -> dict[Symbol, tuple[int, int]]:
        """The least and the greatest value that pass, for each symbol whose own conditions fail at an end of its range.

        A window fails at the low end, and a layer of a fixed size after a stride at both.
        """
        found = {}
        for symbol in self._given:
            passes = partial(_passes, [own.holds for own in conditions if own.symbols == (symbol,)])
            values = range(symbol.lo, symbol.hi + 1)
            found[symbol] = next(filter(passes, values), symbol.lo), next(filter(passes, values[::-1]), symbol.hi)
        return {symbol: ends for symbol, ends in found.items() if ends != (symbol.lo, symbol.hi)}

    def require_whole_ranges(self) -> None:
        for text, symbols, holds in self.conditions():
            ranges = [range(max(2, symbol.lo), symbol.hi + 1) for symbol in symbols]
            if math.prod(map(len, ranges)) > _MOST_TRIED or not all(
                itertools.starmap(holds, itertools.product(*ranges))
            ):
                raise Error(
                    f"the function works only where {text}, or does something else there; give the same Dim to sizes "
                    "that must agree, narrow the range, or fix that size"
                )


def _passes(tests: Sequence[Callable[[int], Any]], value: int) -> bool:
    try:
        return all(test(value) for test in tests)
    except ZeroDivisionError:
        return False


def formula_of(expr: Any, symbol: Callable[[Any], int]) -> int:
    """A size from PyTorch's SymPy expression. Raises `Undecided` for one that the IR cannot hold."""
    if expr.is_Integer or expr.is_Symbol:
        return int(expr) if expr.is_Integer else symbol(expr)
    name = type(expr).__name__
    if name not in _FORMULAS or (name == "Pow" and not (expr.args[1].is_Integer and expr.args[1] > 0)):
        raise Undecided(f"the size {expr} is not made of sums, products and quotients; fix the sizes in it")
    return _FORMULAS[name]([formula_of(argument, symbol) for argument in expr.args])


def _extreme(op: str, a: int, b: int) -> int:
    """Python's own would take a size that may be 1 for more."""
    if least(b - a) >= 0 or least(a - b) >= 0:
        return a if (least(b - a) >= 0) == (op == "min") else b
    return size_of(call(op, a, b))


_FORMULAS: dict[str, Callable[[Sequence[int]], int]] = {
    "Add": sum,
    "Mul": math.prod,
    "Pow": lambda args: math.prod([args[0]] * args[1]),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda args: args[0] // args[1]),
    **dict.fromkeys(("Mod", "PythonMod"), lambda args: args[0] % args[1]),
    "Min": partial(reduce, partial(_extreme, "min")),
    "Max": partial(reduce, partial(_extreme, "max")),
}
