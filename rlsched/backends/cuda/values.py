"""Expressions as CUDA C++."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from rlsched.backends.cuda.helpers import identifier
from rlsched.backends.cuda.names import Names
from rlsched.ir.arithmetic import guarded_division, ungrouped, whole_range, with_rounded_terms
from rlsched.ir.buffer import GLOBAL, SHARED
from rlsched.ir.conversions import bits_of, by_bits
from rlsched.ir.dtypes import is_float, is_narrow
from rlsched.ir.expr import INDEX, TRUE, ZERO, Affine, Call, Const, Expr, Load, Var, affine, call, const, terms_of
from rlsched.ir.rewrite import children, nodes, rewrite

# A narrow float is held as its bits, so that the source needs no header.
_TYPES = {
    "bool": "bool", "uint4": "unsigned char", "uint8": "unsigned char", "int8": "signed char", "int16": "short",
    "int32": "int", "int64": "long long", "float16": "short", "bfloat16": "short", "float32": "float",
    "tfloat32": "int", "float64": "double",
}  # fmt: skip
_BITWISE = {"bitand": "&", "bitor": "|", "ashr": ">>", "shl": "<<"}

# How tightly a piece of text binds.
_LOOSE, _OR, _AND, _COMPARE, SUM, _PRODUCT, _PREFIX, _ATOM = range(8)
_INFIX = {
    "add": ("+", SUM), "sub": ("-", SUM), "mul": ("*", _PRODUCT), "div": ("/", _PRODUCT),
    "lt": ("<", _COMPARE), "le": ("<=", _COMPARE), "eq": ("==", _COMPARE), "ne": ("!=", _COMPARE),
    "and": ("&&", _AND), "or": ("||", _OR), "quotient": ("/", _PRODUCT), "remainder": ("%", _PRODUCT),
}  # fmt: skip


def c_type(dtype: str) -> str:
    return _TYPES[dtype]


def is_vector(load: Load, lane: Var) -> bool:
    """Whether the lanes are adjacent, provably aligned, and within one access. Its mask is not looked at."""
    if load.dtype == "bool" or load.buffer.scope not in (GLOBAL, SHARED) or lane.extent * load.buffer.itemsize > 16:
        return False
    start = load.indices[0] - lane
    terms, offset = terms_of(start)
    return lane not in start.vars and math.gcd(offset, *(factor for _, factor in terms)) % lane.extent == 0


def lanes_on(mask: Expr, lane: Var) -> tuple[Expr, Expr] | None:
    """If a mask only cuts off the last lanes: its part that is the same for all, and how many the rest leaves."""
    if lane not in mask.vars:
        return mask, const(lane.extent)
    match mask:
        case Call(op="and", args=(a, b)) if (first := lanes_on(a, lane)) and (second := lanes_on(b, lane)):
            return first[0] & second[0], call("min", first[1], second[1])
        case Call(op="lt", args=(index, end)) if index.dtype == INDEX and lane not in (index - lane).vars:
            return TRUE, call("max", call("min", end - index + lane, lane.extent), 0)
    return None


def _literal(constant: Const) -> str:
    value, dtype = constant.value, constant.dtype
    if dtype == "bool":
        return "true" if value else "false"
    if not is_float(dtype):
        suffix = "LL" * (dtype == "int64")
        # The most negative integer has no literal.
        return f"({value + 1}{suffix} - 1)" if value in (-(2**31), -(2**63)) else f"{value}{suffix}"
    if is_narrow(dtype):
        return str(bits_of(constant))
    with np.errstate(over="ignore"):
        rounded = np.array(value).astype(dtype)[()]
    if np.isfinite(rounded):
        return str(rounded) + "f" * (dtype == "float32")
    return "(double)" * (dtype == "float64") + f"__int_as_float({rounded.astype(np.float32).view(np.uint32):#x})"


def _is_small_whole(value: Expr) -> bool:
    return value.dtype == "int32" and max(map(abs, whole_range(value))) < 1 << 22


def _converter(conversion: Call) -> str | None:
    """The helper for a cast that the hardware has."""
    if conversion.dtype in ("bfloat16", "float16", "tfloat32"):
        return f"to_{conversion.dtype}"
    return "from_float16" if conversion.args[0].dtype == "float16" else None


def expanded(expr: Expr) -> Expr:
    """An operation that C++ lacks, or would round otherwise, in terms of others."""
    if isinstance(expr, Call) and expr.op == "exp" and (rounded := with_rounded_terms(expr)) is not None:
        return rounded
    if isinstance(expr, Call) and expr.op in ("truncdiv", "fmod") and not is_float(expr.dtype):
        return guarded_division(expr)
    if isinstance(expr, Call) and expr.op == "cast" and not _converter(expr) and (bits := by_bits(expr)) is not None:
        return bits
    if isinstance(expr, Call) and expr.op == "grouped":
        return ungrouped(expr)
    return expr


class Writer:
    """The lines of one kernel. `known` names the values that the current statement has already computed."""

    def __init__(self, index_type: str, swizzled: Mapping[str, int]) -> None:
        self.index_type, self.swizzled = index_type, swizzled
        self.helpers: dict[str, None] = {}  # those that it uses, in order
        self.lines: list[str] = []
        self.known: dict[Expr, str] = {}
        self.names = Names()
        self._depth = 1

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextlib.contextmanager
    def braces(self, head: str) -> Iterator[None]:
        if head.startswith("else"):
            self.lines[-1] += f" {head} {{"
        else:
            self.line(f"{head} {{")
        self._depth += 1
        self.names.enter()
        yield
        self.names.leave()
        self._depth -= 1
        self.line("}")
        self.known = {}

    def define(self, kind: str, text: str, wanted: str = "v") -> str:
        """Write a line that names a value."""
        name = self.names.fresh(wanted)
        self.line(f"const {kind} {name} = {text};")
        return name

    def helper(self, name: str, *constants: object) -> str:
        self.helpers[name] = None
        return identifier(name) + (f"<{', '.join(map(str, constants))}>" if constants else "")

    def element(self, load: Load) -> str:
        return f"{self.names[load.buffer.name]}[{self._offset(load)}]"

    def address(self, load: Load) -> str:
        """Unlike the element, it may lie outside the array."""
        return f"{self.names[load.buffer.name]} + ({self._offset(load)})"

    def _offset(self, load: Load) -> str:
        index, size = load.indices[0], load.buffer.itemsize
        if not (row := self.swizzled.get(load.buffer.name)):
            return self.text(index)
        # The permutation repeats every eight rows. Whole periods stay outside it, and so become constant offsets.
        period, (terms, offset) = 8 * row // size, terms_of(index)
        outer = affine([term for term in terms if term[1] % period == 0], offset // period * period)
        inner = f"{self.helper('swizzled', (row - 16) // size)}({self.text(index - outer)})"
        return inner if outer is ZERO else f"{self.text(outer, SUM)} + {inner}"

    def choice(self, condition: Expr, if_true: str, if_false: str) -> str:
        return if_true if condition is TRUE else f"{self.text(condition, _OR)} ? {if_true} : {if_false}"

    def bound(self, expr: Expr) -> str:
        """The text of an expression, after lines that name each value it would otherwise spell out twice."""
        order = nodes([expr])
        if any(expanded(node) is not node for node in order):
            order = nodes([expr := rewrite(expr, expanded)])
        uses: Counter[Expr] = Counter()
        for node in order:
            repeats = isinstance(node, Call) and node.op in ("min", "max", "abs", "lookup")
            uses.update(list(children(node)) * (2 if repeats else 1))
        for node in order:
            is_long = isinstance(node, Call) or (isinstance(node, Load) and node.buffer.scope in (GLOBAL, SHARED))
            if uses[node] > 1 and is_long and node.dtype not in (INDEX, "bool") and node not in self.known:
                self.known[node] = self.define(c_type(node.dtype), self.text(node))
        return self.text(expr)

    def text(self, expr: Expr, rank: int = _LOOSE) -> str:
        """In brackets, if it binds less tightly than `rank`."""
        text, own = self._ranked(expr)
        return text if own >= rank else f"({text})"

    def _ranked(self, expr: Expr) -> tuple[str, int]:
        if expr in self.known:
            return self.known[expr], _ATOM
        match expr:
            case Var():
                return self.names[expr], _ATOM
            case Const():
                return _literal(expr), _PREFIX
            case Load():
                zero = _literal(const(0, expr.dtype))
                return self.choice(expr.mask, self.element(expr), zero), _ATOM if expr.mask is TRUE else _LOOSE
            case Affine():
                return self._affine(expr), SUM
            case Call() if expr.op in ("floordiv", "mod"):
                return self._divide(expr.op, *expr.args)
            case Call():
                return self._call(expr)
        raise TypeError(f"{expr} has no value here")

    def _affine(self, index: Affine) -> str:
        parts = [(self.text(atom, _PREFIX) + f" * {abs(n)}" * (abs(n) != 1), n) for atom, n in index.terms]
        parts += [(str(abs(index.offset)), index.offset)] * (index.offset != 0)
        text = "".join(f" {'+' if sign > 0 else '-'} {part}" for part, sign in parts)
        return "-" * (parts[0][1] < 0) + text[3:]

    def _divide(self, op: str, index: Expr, divisor: Expr) -> tuple[str, int]:
        # Unsigned division is cheaper, so a negative index is first lifted by a multiple of the divisor.
        # Shifts would read better, but with them NVRTC spills registers in a large matmul tile.
        lift, suffix = max(0, -(index.lo // divisor.lo)), "u" if self.index_type == "int" else "ull"
        by = f"(unsigned {self.index_type}){self.text(divisor, _ATOM)}" if divisor.vars else f"{divisor.lo}{suffix}"
        dividend = self.text(index + lift * divisor, _PREFIX)
        text = f"({self.index_type})({dividend} {'/' if op == 'floordiv' else '%'} {by})"
        return (f"{text} - {lift}", SUM) if lift and op == "floordiv" else (text, _PREFIX)

    def _call(self, expr: Call) -> tuple[str, int]:
        op, first, last = expr.op, expr.args[0], expr.args[-1]
        if op == "sub" and expr.dtype == "float32":
            # No product is fused into this form. In `x * s - max(x * s)` that would leave the product's rounding error.
            return f"__fsub_rn({self.text(first)}, {self.text(last)})", _ATOM
        if op in ("add", "sub", "mul", "neg", "abs") and expr.dtype in ("int32", "int64"):
            return self._wrapping(expr)
        if op in _INFIX:
            sign, rank = _INFIX[op]
            # Neither floating-point arithmetic nor comparison associates.
            left, right = {_OR: (_COMPARE,) * 2, _AND: (_AND,) * 2, _COMPARE: (SUM,) * 2}.get(rank, (rank, rank + 1))
            return f"{self.text(first, left)} {sign} {self.text(last, right)}", rank
        match op:
            case "select":
                return self.choice(first, self.text(expr.args[1], _OR), self.text(last, _OR)), _LOOSE
            case "lookup":
                number, end = self.text(first, _PREFIX), self.text(last - 1, _PREFIX)
                return f"{number} < 0 ? 0 : {number} > {end} ? {end} : ({self.index_type}){number}", _LOOSE
            case "bitcast" if "float32" in (expr.dtype, first.dtype):
                return f"{'__int_as_float' if expr.dtype == 'float32' else '__float_as_int'}({self.text(first)})", _ATOM
            case "bitand" | "bitor" | "ashr" | "shl":
                bits = "(unsigned)" * (op == "shl") + self.text(first, _PREFIX)
                return f"(int)({bits} {_BITWISE[op]} {self.text(last, _PREFIX)})", _PREFIX
            case "cast" if converter := _converter(expr):
                return f"{self.helper(converter)}({self.text(first)})", _ATOM
            case "cast" if expr.dtype == "float32" and _is_small_whole(first):
                # Converting is slow. At 1.5 * 2**23 a float's last bit is worth 1, so adding to its bits does it too.
                return f"__int_as_float(0x4b400000 + {self.text(first, _PRODUCT)}) - 12582912.0f", SUM
            case "cast" | "bitcast":
                return f"({c_type(expr.dtype)}){self.text(first, _PREFIX)}", _PREFIX
            case "neg" | "not":
                return ("-" if op == "neg" else "!") + self.text(first, _ATOM), _PREFIX
            case "min" | "max" if expr.dtype != INDEX or self.index_type != "int":
                # fmaxf would drop a NaN.
                a, b = self.text(first, SUM), self.text(last, SUM)
                keeps_nan = f" || {a} != {a}" if is_float(expr.dtype) else ""
                return f"{a} {'<' if op == 'min' else '>'} {b}{keeps_nan} ? {a} : {b}", _LOOSE
        arguments = ", ".join([self.text(argument) for argument in expr.args])
        return f"{'fabs' if op == 'abs' else op}{'f' * (expr.dtype == 'float32')}({arguments})", _ATOM

    def _wrapping(self, expr: Call) -> tuple[str, int]:
        """Integer arithmetic goes through unsigned types, as C++ leaves signed overflow undefined."""
        kind, a = c_type(expr.dtype), self.text(expr.args[0], _PREFIX)
        if len(expr.args) == 2:
            return f"({kind})((unsigned {kind}){a} {_INFIX[expr.op][0]} {self.text(expr.args[1], _PREFIX)})", _PREFIX
        negated = f"({kind})-(unsigned {kind}){a}"
        return (negated, _PREFIX) if expr.op == "neg" else (f"{a} < 0 ? {negated} : {a}", _LOOSE)
