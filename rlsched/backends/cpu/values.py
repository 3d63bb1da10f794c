"""Expressions as LLVM instructions, with explicit vectors."""

import abc
import functools
import struct
from typing import NamedTuple

import numpy as np

from rlsched.backends.cpu.strides import operation_for
from rlsched.backends.cpu.vector_math import EXPANSIONS, argument_of_one_plus_erf, one_plus_erf
from rlsched.errors import Error
from rlsched.ir.arithmetic import guarded_division, ungrouped, with_rounded_terms
from rlsched.ir.buffer import Buffer
from rlsched.ir.conversions import bits_of, by_bits
from rlsched.ir.dtypes import DTYPE_BYTES, DTYPES, is_float, is_narrow
from rlsched.ir.expr import (
    INDEX,
    Affine,
    Call,
    Const,
    Expr,
    Load,
    Var,
    affine,
    call,
    cast,
    const,
    narrowest,
    select,
    terms_of,
)
from rlsched.ir.rewrite import children, loads, substitute
from rlsched.targets.cpu import INSTRUCTION_SETS

# A narrow float is held as its bits.
TYPES = {name: f"i{8 * size}" for name, size in DTYPE_BYTES.items()} | {
    "bool": "i1",
    "tfloat32": "i32",
    "float32": "float",
    "float64": "double",
}
_SUFFIXES = {"float": "f32", "double": "f64"}
# A product is never fused into a subtraction. In `x * s - max(x * s)` that would leave the product's rounding error.
_FLOAT_OPS = {
    "add": "fadd contract", "sub": "fsub", "mul": "fmul contract", "div": "fdiv", "neg": "fneg", "fmod": "frem",
    "lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une",
}  # fmt: skip
_INTEGER_OPS = {
    "add": "add", "sub": "sub", "mul": "mul", "and": "and", "or": "or", "shl": "shl", "ashr": "ashr",
    "lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq", "ne": "icmp ne", "floordiv": "udiv", "mod": "urem",
    "quotient": "sdiv", "remainder": "srem", "bitand": "and", "bitor": "or",
}  # fmt: skip


class Value(NamedTuple):
    name: str
    scalar: str
    lanes: int = 1

    @property
    def type(self) -> str:
        return self.scalar if self.lanes == 1 else f"<{self.lanes} x {self.scalar}>"

    @property
    def suffix(self) -> str:
        """Its type as intrinsics spell it."""
        return (f"v{self.lanes}" if self.lanes > 1 else "") + _SUFFIXES.get(self.scalar, self.scalar)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def stored_type(dtype: str) -> str:
    return "i8" if dtype == "bool" else TYPES[dtype]


@functools.lru_cache(maxsize=1024)
def _literal(value: Const) -> str:
    if not is_float(value.dtype):
        return str(value.value)
    if is_narrow(value.dtype):
        return str(bits_of(value))
    with np.errstate(over="ignore"):
        return "0x" + struct.pack(">d", np.array(value.value).astype(value.dtype)).hex()


@functools.lru_cache(maxsize=1024)
def _lane_constants(index: Expr, lane: Var, scalar: str) -> Value:
    each = [f"{scalar} {substitute(index, {lane: const(n)}).lo}" for n in range(lane.extent)]
    return Value(f"<{', '.join(each)}>", scalar, lane.extent)


def _operations(expr: Expr, found: dict[Expr, None]) -> dict[Expr, None]:
    if isinstance(expr, Call) and expr.args[0].dtype != INDEX and expr not in found:
        for arg in expr.args if (x := argument_of_one_plus_erf(expr)) is None else [x]:
            _operations(arg, found)
        found[expr] = None
    return found


def _is_lane_bound(index: Expr, limit: Expr, lane: Var) -> bool:
    """Whether `index < limit` compares a constant for each lane with one scalar, and both are small."""
    if index.dtype != INDEX or lane not in index.vars or not isinstance(limit, Const) or index.looks_up:
        return False
    terms, offset = terms_of(index)
    most = abs(limit.value) + abs(offset) + sum(abs(factor) * max(-atom.lo, atom.hi) for atom, factor in terms)
    return most < 2**31 and all(lane not in atom.vars or len(atom.vars) == 1 for atom, _ in terms)


class ValueWriter(abc.ABC):
    """Writes the instructions of one function, reusing each computed value for as long as it stays valid."""

    def __init__(self, declarations: set[str], isa: str) -> None:
        self._lanes = INSTRUCTION_SETS[isa][2]
        self._has_scalef, self._has_halves = isa == "avx512", isa != "sse"
        self.lines: list[str] = []
        self.label = "entry"  # of the block being written
        self.indices: dict[Expr, Value] = {}  # everything that reads no memory
        self.loaded: dict[Buffer, dict[Expr, Value]] = {}
        self.splats: dict[Value, Value] = {}
        self.lane: Var | None = None
        self.computed: dict[Expr, Value] = {}  # in this statement
        self._declarations = declarations
        self._count = 0

    def fresh(self, prefix: str = "v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def emit(self, instruction: str) -> str:
        name = "%" + self.fresh()
        self.lines.append(f"  {name} = {instruction}")
        return name

    def intrinsic(self, name: str, result: str, *arguments: object) -> str:
        types = [str(argument).rsplit(" ", 1)[0] for argument in arguments]
        types = [text[: text.index(">") + 1] if text.startswith("<") else text for text in types]
        self._declarations.add(f"declare {result} @{name}({', '.join(types)})")
        text = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.emit(text)
        self.lines.append("  " + text)
        return ""

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        wide = value._replace(lanes=lanes)
        if not value.name.startswith("%"):
            return wide._replace(name=f"<{', '.join([str(value)] * lanes)}>")
        if wide not in self.splats:
            one = self.emit(f"insertelement {wide.type} poison, {value}, i32 0")
            name = self.emit(f"shufflevector {wide.type} {one}, {wide.type} poison, <{lanes} x i32> zeroinitializer")
            self.splats[wide] = wide._replace(name=name)
        return self.splats[wide]

    def fenced(self, value: Value) -> Value:
        """The same value, which LLVM does not combine with its uses. That costs no instruction.

        A fence takes floats only. A narrow value is left as it is, since no arithmetic reads one.
        """
        if value.scalar in ("i8", "i16"):
            return value
        real = value._replace(scalar={"i32": "float", "i64": "double"}.get(value.scalar, value.scalar))
        if real != value:
            real = self.fenced(real._replace(name=self.emit(f"bitcast {value} to {real.type}")))
            return value._replace(name=self.emit(f"bitcast {real} to {value.type}"))
        return value._replace(name=self.intrinsic(f"llvm.arithmetic.fence.{value.suffix}", value.type, value))

    def statement_value(self, expr: Expr, lane: Var | None = None) -> Value:
        self.lane, self.computed = lane, {}
        # Operands first, so that the depth of the recursion does not grow with that of the expression.
        for operation in _operations(expr, {}):
            self.value(operation)
        return self.value(expr)

    def value(self, expr: Expr) -> Value:
        if isinstance(expr, Const):
            return Value(_literal(expr), TYPES[expr.dtype])
        if isinstance(expr, Load):
            return self.load(expr)
        if expr in self.indices:
            return self.indices[expr]
        on_indices = expr.dtype == INDEX or (isinstance(expr, Call) and expr.args[0].dtype == INDEX)
        known = self.indices if on_indices and not expr.looks_up else self.computed
        if expr not in known:
            known[expr] = self._compute(expr)
        return known[expr]

    @abc.abstractmethod
    def load(self, load: Load) -> Value: ...

    def _compute(self, expr: Expr) -> Value:
        lane = self.lane
        if lane is not None and expr.dtype == INDEX and expr.vars == {lane} and not expr.looks_up:
            return _lane_constants(expr, lane, "i64")
        match expr:
            case Call(op="lt", args=(index, limit)) if lane is not None and _is_lane_bound(index, limit, lane):
                # In 32 bits the mask takes one comparison, and the rest of the sum stays scalar.
                moving = affine([term for term in terms_of(index)[0] if lane in term[0].vars])
                room = Value(self.emit(f"trunc {self.value(limit - index + moving)} to i32"), "i32")
                return self.instruction("icmp slt", [_lane_constants(moving, lane, "i32"), room])
            case Affine() if operation := operation_for(expr, self.indices):
                return self.instruction(f"{operation[0]} nsw", [self.value(operation[1]), self.value(operation[2])])
            case Affine(terms=((atom, factor),), offset=0):
                return self.instruction("mul nsw", [self.value(atom), self.value(const(factor))])
            case Affine():
                # The last term is the likeliest to differ between neighbouring statements, so the rest is shared.
                last = const(expr.offset) if expr.offset else affine(expr.terms[-1:])
                return self.instruction("add nsw", [self.value(expr - last), self.value(last)])
            case Call(op="lookup", args=(number, size)):
                # LLVM may give a float that was out of range another value at each use, which would defeat the clamp.
                held = self.instruction("freeze", [self.value(number)])
                for name, bound in (("smax", const(0)), ("smin", size - 1)):
                    end = self.splat(self.value(bound), held.lanes)
                    held = held._replace(name=self.intrinsic(f"llvm.{name}.{held.suffix}", held.type, held, end))
                return held
            case Call():
                return self._call(expr)
        raise TypeError(f"{expr} has no value here")

    def hoist(self, expr: Expr) -> None:
        """Compute now the parts of an index or a mask that the loops about to be entered do not change."""
        if expr in self.indices or not expr.vars or loads([expr]):
            return
        if all(var in self.indices or (var is self.lane and expr.dtype == "bool") for var in expr.vars):
            self.indices[expr] = self.value(expr)
        elif isinstance(expr, Affine) and (operation := operation_for(expr, self.indices)):
            self.hoist(operation[1])
            self.hoist(operation[2])
        else:
            for part in children(expr):
                self.hoist(part)

    def instruction(self, opcode: str, operands: list[Value]) -> Value:
        lanes = max(operand.lanes for operand in operands)
        first, *rest = [self.splat(operand, lanes) for operand in operands]
        name = self.emit(f"{opcode} " + ", ".join([str(first), *(operand.name for operand in rest)]))
        return Value(name, "i1" if "cmp" in opcode else first.scalar, lanes)

    def _call(self, expr: Call) -> Value:
        if expr.op == "scale" and self._has_scalef and self.value(expr.args[0]).lanes == 16:
            number, power = (self.value(arg) for arg in expr.args[:2])
            # The last two arguments select every lane and the current rounding mode.
            arguments = (number, power, number, "i16 -1", "i32 4")
            return number._replace(name=self.intrinsic("llvm.x86.avx512.mask.scalef.ps.512", number.type, *arguments))
        if expr.op == "cast" and self._has_halves and "float16" in (expr.dtype, expr.args[0].dtype):
            return self._half(self.value(expr.args[0]))
        if (nibble := self._nibble(expr)) is not None:
            return nibble
        if expr.op in ("min", "max") and is_float(expr.dtype):
            return self._extreme(expr.op, *expr.args)
        if (simpler := _expand(expr)) is not None:
            return self.value(simpler)
        op, source = expr.op, expr.args[0].dtype
        if op == "fmod" and source == "float32":
            return self._float_remainder(*expr.args)
        operands = [self.value(arg) for arg in expr.args]
        opcodes = _FLOAT_OPS if is_float(source) else _INTEGER_OPS
        if op in opcodes:
            return self.instruction(opcodes[op], operands)
        lanes = max(operand.lanes for operand in operands)
        operands = [self.splat(operand, lanes) for operand in operands]
        result = Value("", TYPES[expr.dtype], lanes)
        if op == "select":
            name = self.emit(f"select {', '.join(map(str, operands))}")
        elif op in ("cast", "bitcast"):
            name = self.emit(
                f"{op if op == 'bitcast' else _conversion(source, expr.dtype)} {operands[0]} to {result.type}"
            )
        elif op == "erf":
            raise Error("erf is computed in float32 only; cast its argument")
        else:
            function = {"abs": "fabs", "min": "smin", "max": "smax"}.get(op, op)
            name = self.intrinsic(f"llvm.{function}.{result.suffix}", result.type, *operands)
        return result._replace(name=name)

    def _extreme(self, op: str, a: Expr, b: Expr) -> Value:
        """One instruction on x86, which keeps a NaN in `a`. A NaN in `b` needs a test of its own."""
        a, b = (b, a) if isinstance(a, Const) else (a, b)
        plain = self.value(select(a < b if op == "max" else b < a, b, a))
        if isinstance(b, Const) and b.value == b.value:
            return plain
        # Without the fence, LLVM merges the two selections, and loses that instruction.
        is_nan, other = (self.splat(self.value(own), plain.lanes) for own in (call("ne", b, b), b))
        return plain._replace(name=self.emit(f"select {is_nan}, {other}, {self.fenced(plain)}"))

    def _nibble(self, expr: Call) -> Value | None:
        """Half of a byte as an int32. LLVM alone would widen each half, where widening the byte serves both."""
        if not (expr.op == "cast" and isinstance(half := expr.args[0], Call) and half.dtype == "uint4"):
            return None
        (number,) = half.args if half.op == "cast" else (half,)
        is_high = isinstance(number, Call) and number.op == "truncdiv" and number.args[1] is const(16, "int32")
        byte = number.fields[1][0] if is_high else number
        if narrowest(byte).dtype != "uint8" or not 1 < (wide := self.value(byte)).lanes <= self._lanes:
            return None
        return self.instruction(
            "lshr" if is_high else "and", [self.fenced(wide), Value("4" if is_high else "15", "i32")]
        )

    def _half(self, value: Value) -> Value:
        """From the bits of a float16 to a float32, or back."""
        widening = [("bitcast", "half"), ("fpext", "float")]
        for opcode, scalar in widening if value.scalar == "i16" else [("fptrunc", "half"), ("bitcast", "i16")]:
            result = value._replace(scalar=scalar)
            value = result._replace(name=self.emit(f"{opcode} {value} to {result.type}"))
        return value

    def _float_remainder(self, a: Expr, b: Expr) -> Value:
        """Compute fmod in float64, which is exact while the quotient is small.

        Otherwise call the C library for each lane.
        """
        x, y = abs(cast(a, "float64")), abs(cast(b, "float64"))
        quotient = call("floor", x / y)
        size = cast(x - quotient * y, "float32")
        quick = self.value(select(a < 0, -size, select(a > 0, size, a)))
        is_exact = self.value((quotient < 2.0**28) & (size >= 0))
        every_lane = is_exact.name
        if is_exact.lanes > 1:
            every_lane = self.intrinsic(f"llvm.vector.reduce.and.{is_exact.suffix}", "i1", is_exact)
        dividend, divisor = (self.splat(self.value(operand), quick.lanes) for operand in (a, b))
        before, slow, self.label = self.label, self.fresh("remainder"), self.fresh("end")
        self.lines += [f"  br i1 {every_lane}, label %{self.label}, label %{slow}", f"{slow}:"]
        exact = self.emit(f"frem {dividend}, {divisor.name}")
        self.lines += [f"  br label %{self.label}", f"{self.label}:"]
        return quick._replace(name=self.emit(f"phi {quick.type} [{quick.name}, %{before}], [{exact}, %{slow}]"))


def _expand(expr: Call) -> Expr | None:
    """An operation that LLVM lacks, or does slowly, in terms of others."""
    op, a, b = expr.op, expr.args[0], expr.args[-1]
    if op == "exp" and (rounded := with_rounded_terms(expr)) is not None:
        return rounded
    if (x := argument_of_one_plus_erf(expr)) is not None:
        return one_plus_erf(x)
    if op in EXPANSIONS and expr.dtype == "float32":
        return EXPANSIONS[op](*expr.args)
    if op in ("floordiv", "mod") and a.lo < 0:
        lift = -(a.lo // b.lo)
        lifted = Call(op, (a + lift * b, b), INDEX)
        return lifted if op == "mod" else lifted - lift
    if op in ("truncdiv", "fmod") and not is_float(expr.dtype):
        return guarded_division(expr)
    if op in ("quotient", "remainder") and expr.dtype == "int32" and not isinstance(b, Const):
        # Only floats have a vector division, and float64 is exact here.
        quotient = cast(cast(a, "float64") / cast(b, "float64"), "int32")
        return quotient if op == "quotient" else a - quotient * b
    if op == "not":
        return Call("eq", (a, const(False, "bool")), "bool")
    if op in ("neg", "abs") and not is_float(expr.dtype):
        return 0 - a if op == "neg" else call("max", a, 0 - a)
    if op == "cast":
        return call("ne", a, 0) if expr.dtype == "bool" else by_bits(expr)
    return ungrouped(expr) if op == "grouped" else None


def _conversion(source: str, dtype: str) -> str:
    if DTYPES[source].kind in ("bool", "unsigned"):
        return "uitofp" if is_float(dtype) else "zext"
    if is_float(source) != is_float(dtype):
        return "fptosi" if is_float(source) else "sitofp"
    if DTYPE_BYTES[source] == DTYPE_BYTES[dtype]:
        return "bitcast"
    widens = DTYPE_BYTES[source] < DTYPE_BYTES[dtype]
    return ("fpext" if widens else "fptrunc") if is_float(dtype) else ("sext" if widens else "trunc")
