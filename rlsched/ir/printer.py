"""Expressions and stages as Python-like text."""

from rlsched.ir.expr import TRUE, Affine, Call, Const, Expr, Hole, Load, Var
from rlsched.ir.sizes import length_of
from rlsched.ir.stage import REDUCERS, Stage

# Symbol and precedence.
_INFIX = {
    "or": ("or", 1), "and": ("and", 2), "lt": ("<", 3), "le": ("<=", 3), "eq": ("==", 3), "ne": ("!=", 3),
    "add": ("+", 4), "sub": ("-", 4), "mul": ("*", 5), "div": ("/", 5), "floordiv": ("//", 5), "mod": ("%", 5),
}  # fmt: skip
# Shared subexpressions print once for each use, so deep ones are cut short.
_MAX_DEPTH = 14


def format_expr(expr: Expr, context: int = 0, depth: int = 0) -> str:
    def inner(child: Expr, precedence: int = 0) -> str:
        return format_expr(child, precedence, depth + 1) if depth < _MAX_DEPTH else "..."

    match expr:
        case Var():
            return expr.name
        case Const():
            return str(bool(expr.value)) if expr.dtype == "bool" else repr(expr.value)
        case Hole():
            return f"_{expr.number}"
        case Load():
            mask = "" if expr.mask is TRUE else f" if {inner(expr.mask)}"
            return f"{expr.buffer.name}[{', '.join(map(inner, expr.indices)) or '()'}{mask}]"
        case Affine():
            parts = [inner(atom, 5) + (f" * {abs(factor)}" if abs(factor) != 1 else "") for atom, factor in expr.terms]
            signs = [factor for _, factor in expr.terms]
            if expr.offset:
                parts.append(str(abs(expr.offset)))
                signs.append(expr.offset)
            text = "".join((" - " if sign < 0 else " + ") + part for sign, part in zip(signs, parts, strict=True))
            text, precedence = ("-" if signs[0] < 0 else "") + text[3:], 4
        case Call() if expr.op in _INFIX:
            symbol, precedence = _INFIX[expr.op]
            text = f"{inner(expr.args[0], precedence)} {symbol} {inner(expr.args[1], precedence + 1)}"
        case Call():
            return f"{expr.dtype if expr.op == 'cast' else expr.op}({', '.join(map(inner, expr.args))})"
        case _:
            raise TypeError(expr)
    return f"({text})" if precedence < context else text


def format_stage(stage: Stage) -> str:
    index = ", ".join(f"{axis.name}:{length_of(axis)}" for axis in stage.axes) or "()"
    if stage.into:
        (base, op, _), (element, is_written) = stage.into, map(format_expr, stage.values[:2])
        loops = "".join(f" for {axis.name} in range({length_of(axis)})" for axis in stage.all_axes)
        condition = f" if {is_written}" * (stage.values[1] is not TRUE)
        return f"{op}({format_expr(stage.target)}, {element}){loops}{condition}  # in place of {base.name}"
    value = ", ".join(map(format_expr, stage.values))
    if stage.reducer:
        dtype = stage.reducer.identity[0].dtype
        name = next((name for name, make in REDUCERS.items() if make(dtype) == stage.reducer), "reduce")
        loops = " ".join(f"for {axis.name} in range({length_of(axis)})" for axis in stage.reduce_axes)
        value = f"{name}({value} {loops})"
    if stage.epilogue is not None:
        value = format_expr(stage.epilogue).replace("_0", value)
    return f"{', '.join(f'{output.name}[{index}]' for output in stage.outputs)} = {value}"
