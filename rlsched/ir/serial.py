"""Stage graphs as JSON: a table of nodes that refer to earlier rows."""

from collections.abc import Iterable, Sequence
from typing import Any

from rlsched.ir.buffer import GLOBAL, Buffer, Digit
from rlsched.ir.dtypes import DTYPE_BYTES
from rlsched.ir.expr import ARITY, Affine, Call, Const, Expr, Hole, Load, Symbol, Var, affine, call, terms_of
from rlsched.ir.rewrite import nodes
from rlsched.ir.sizes import Size, length_of, size_of, varies
from rlsched.ir.stage import SCATTERS, Into, Reducer, Stage, make_axes


def encode(inputs: Sequence[Buffer], stages: Sequence[Stage], outputs: Sequence[Buffer]) -> dict[str, Any]:
    buffers = {buffer: n for n, buffer in enumerate([*inputs, *(b for stage in stages for b in stage.outputs)])}
    return {
        "buffers": [[_encode_shape(b.dims), b.dtype, [list(digit) for digit in b.layout]] for b in buffers],
        "inputs": len(inputs),
        "outputs": [buffers[buffer] for buffer in outputs],
        "stages": [_encode_stage(stage, buffers) for stage in stages],
    }


def _encode_shape(shape: Iterable[int]) -> list[Any]:
    return [_encode_size(size.expr) if isinstance(size, Size) else size for size in shape]


def _encode_size(size: Expr) -> list[Any]:
    if isinstance(size, Symbol):
        return ["size", *size.fields]
    if isinstance(size, Call):
        return [size.op, *map(_encode_size, size.args)]
    terms, offset = terms_of(size)
    return ["affine", [[_encode_size(atom), factor] for atom, factor in terms], offset]


def _decode_shape(data: Sequence[Any]) -> list[int]:
    return [size_of(_decode_size(size)) if isinstance(size, list) else int(size) for size in data]


def _decode_size(data: Any) -> Expr:
    match data:
        case ["size", int(number), int(lo), int(hi)] if number >= 0 and 1 <= lo < hi:
            return Symbol(number, lo, hi)
        case ["affine", terms, int(offset)]:
            return affine([(_decode_size(atom), int(factor)) for atom, factor in terms], offset)
        case ["mul" | "floordiv" | "mod" | "min" | "max" as op, a, b]:
            return call(op, _decode_size(a), _decode_size(b))
    raise ValueError(f"unknown size {data!r}")


def _encode_stage(stage: Stage, buffers: dict[Buffer, int]) -> dict[str, Any]:
    identity, combine = stage.reducer or ((), ())
    rows = {node: n for n, node in enumerate(nodes([*stage.values, *identity, *combine]))}

    def row(node: Expr) -> list[Any]:
        match node:
            case Symbol():
                return _encode_size(node)
            case Var():
                return ["axis", stage.all_axes.index(node)]
            case Const():
                return ["const", *node.fields]
            case Hole():
                return ["hole", *node.fields]
            case Affine():
                return ["affine", [[rows[atom], factor] for atom, factor in node.terms], node.offset]
            case Load():
                return ["load", buffers[node.buffer], [rows[index] for index in node.indices]]
            case Call():
                return [node.op, [rows[arg] for arg in node.args], node.dtype]
        raise TypeError(node)

    into = stage.into and {
        "base": buffers[stage.into.base],
        "op": stage.into.op,
        "axes": _encode_shape(map(length_of, stage.axes)),
    }
    return ({"into": into} if into else {}) | {
        "outputs": [buffers[buffer] for buffer in stage.outputs],
        "over": _encode_shape(map(length_of, stage.all_axes[len(stage.axes) :])),
        "nodes": [row(node) for node in rows],
        "values": [rows[value] for value in stage.values],
        "identity": [rows[value] for value in identity],
        "combine": [rows[value] for value in combine],
    }


def decode(data: dict[str, Any]) -> tuple[list[Buffer], list[Stage], list[Buffer]]:
    """Raises ValueError, LookupError or TypeError on damaged data. No text in it reaches the IR unchecked."""
    buffers = [_decode_buffer(f"b{n}", *fields) for n, fields in enumerate(data["buffers"])]
    stages = [_decode_stage(stage, buffers) for stage in data["stages"]]
    return buffers[: data["inputs"]], stages, [buffers[n] for n in data["outputs"]]


def _decode_buffer(name: str, shape: Sequence[Any], dtype: str, layout: Sequence[Any]) -> Buffer:
    if varies(*(dims := _decode_shape(shape))):
        return Buffer.dense(name, dims, _dtype(dtype))
    return Buffer(name, tuple(dims), _dtype(dtype), GLOBAL, tuple(Digit(*map(int, digit)) for digit in layout))


def _dtype(name: str) -> str:
    if name not in DTYPE_BYTES:
        raise ValueError(f"unknown dtype {name!r}")
    return name


def _decode_stage(data: dict[str, Any], buffers: list[Buffer]) -> Stage:
    outputs, into = tuple(buffers[n] for n in data["outputs"]), data.get("into")
    axes = make_axes(_decode_shape(into["axes"]) if into else outputs[0].dims)
    reduce_axes = make_axes(_decode_shape(data["over"]), reduces=True)
    table: list[Any] = []
    for row in data["nodes"]:
        match row:
            case ["axis", position]:
                table.append((axes + reduce_axes)[position])
            case ["size", *_]:
                table.append(_decode_size(row))
            case ["const", str(text), dtype]:
                table.append(Const(text, _dtype(dtype)))
            case ["hole", int(number), dtype]:
                table.append(Hole(number, _dtype(dtype)))
            case ["affine", terms, int(offset)]:
                table.append(affine([(table[atom], int(factor)) for atom, factor in terms], offset))
            case ["load", buffer, indices]:
                table.append(buffers[buffer][[table[index] for index in indices]])
            case [op, args, dtype] if ARITY.get(op) == len(args):
                table.append(Call(op, tuple(table[arg] for arg in args), _dtype(dtype)))
            case _:
                raise ValueError(f"unknown node {row!r}")
    values, identity, combine = (tuple(table[n] for n in data[part]) for part in ("values", "identity", "combine"))
    if into:
        op = SCATTERS[SCATTERS.index(into["op"])]
        return Stage(outputs, axes, values, (), None, None, Into(buffers[into["base"]], op, reduce_axes))
    return Stage(outputs, axes, values, reduce_axes, Reducer(identity, combine) if identity else None, None)
