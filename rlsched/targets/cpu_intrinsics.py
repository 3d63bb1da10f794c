"""The intrinsics of x86 and Arm that come with the package."""

from rlsched.ir.workload import Graph, Workload
from rlsched.targets.cpu import INSTRUCTION_SETS
from rlsched.targets.intrinsics import Intrinsic, register_intrinsic

# Linux gives a process the tile registers only on request: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
_ASK_FOR_TILES = """
declare i64 @syscall(i64, ...)
%status = call i64 (i64, ...) @syscall(i64 158, i64 4131, i64 18)
"""


def _dots(lanes: int, depth: int, a: str, b: str) -> Workload:
    g = Graph()
    row, columns = g.input((depth,), a), g.input((lanes, depth), b)
    return g.workload(g.reduce("sum", (lanes,), (depth,), lambda j, k: row[k] * columns[j, k]))


def _call(result: str, kind: str, function: str, *arguments: tuple[str, str]) -> str:
    return (
        f"declare {kind} @llvm.{function}({', '.join(own for own, _ in arguments)})\n"
        f"%{result} = call {kind} @llvm.{function}({', '.join(map(' '.join, arguments))})\n"
    )


def _spread(lanes: int, depth: int, kind: str) -> str:
    """Defines `%x` as `%a` in every lane, and `%y` as `%b`, both of the LLVM type `kind`."""
    element, words = f"i{32 // depth}", f"<{lanes} x i32>"
    return (
        f"%word = bitcast <{depth} x {element}> %a to i32\n"
        f"%first = insertelement {words} poison, i32 %word, i32 0\n"
        f"%each = shufflevector {words} %first, {words} poison, {words} zeroinitializer\n"
        f"%x = bitcast {words} %each to {kind}\n"
        f"%y = bitcast <{lanes * depth} x {element}> %b to {kind}\n"
    )


def _fused(name: str, isa: str, feature: str, function: str, element: str, a: str, b: str) -> Intrinsic:
    """One instruction that multiplies and accumulates. LLVM takes its operands as vectors of `element`."""
    lanes, depth = INSTRUCTION_SETS[isa][2], 4 if a.endswith("8") else 2
    kind = f"<{lanes * (1 if element == 'i32' else depth)} x {element}>"
    total = f"<{lanes} x {'float' if a == 'bfloat16' else 'i32'}>"
    first, second = ("%y", "%x") if b == "uint8" else ("%x", "%y")  # The unsigned operand goes first.
    llvm = _spread(lanes, depth, kind) + _call(
        "result", total, function, (total, "%acc"), (kind, first), (kind, second)
    )
    return Intrinsic(f"{isa}.{name}", _dots(lanes, depth, a, b), llvm, isa, (feature,))


def _without_vnni(isa: str, words: str, bytes_: str) -> list[Intrinsic]:
    """vpmaddubsw saturates at 16 bits, which two products of four bits by eight never reach."""
    lanes, is_proven = INSTRUCTION_SETS[isa][2], isa == "avx2"
    total, halves, quarters = (f"<{lanes * n} x i{32 // n}>" for n in (1, 2, 4))
    add = f"%result = add {total} %acc, %sums"
    wide = _spread(lanes, 2, halves) + _call("sums", total, words, (halves, "%x"), (halves, "%y")) + add
    small = _spread(lanes, 4, quarters) + _call("pairs", halves, bytes_, (quarters, "%y"), (quarters, "%x"))
    small += _call("sums", total, words, (halves, "%pairs"), (halves, "splat (i16 1)")) + add
    return [
        Intrinsic(f"{isa}.vpmaddwd", _dots(lanes, 2, "int16", "int16"), wide, isa, (), 0.6, is_proven=is_proven),
        Intrinsic(f"{isa}.vpmaddubsw", _dots(lanes, 4, "int8", "uint4"), small, isa, (), 1.0, is_proven=is_proven),
    ]


def _vnni(isa: str, feature: str, bits: int) -> list[Intrinsic]:
    return [
        _fused(name, isa, feature, f"x86.avx512.{name.partition('.')[0]}.{bits}", "i32", a, b)
        for name, a, b in [
            ("vpdpbusd", "uint8", "int8"),
            ("vpdpbusd.swapped", "int8", "uint8"),
            ("vpdpwssd", "int16", "int16"),
        ]
    ]


def _amx(name: str, feature: str, a: str, b: str) -> Intrinsic:
    """A tile has 16 rows of 64 bytes. LLVM assigns the tile registers, and configures them in each function."""
    depth, element, total = (32, "i16", "float") if a == "bfloat16" else (64, "i8", "i32")
    g = Graph()
    rows, columns = g.input((16, depth), a), g.input((16, depth), b)
    computes = g.workload(g.reduce("sum", (16, 16), (depth,), lambda i, j, k: rows[i, k] * columns[j, k]))
    llvm, operand, sums = "", (16 * depth, element), (256, total)
    suffix = {own: f"v{own[0]}{own[1].replace('float', 'f32')}" for own in (operand, sums)}
    for own, kind in (("acc", sums), ("a", operand), ("b", operand)):
        vector = f"<{kind[0]} x {kind[1]}>", f"%{own}"
        llvm += _call(f"{own}_tile", "x86_amx", f"x86.cast.vector.to.tile.{suffix[kind]}", vector)
    shape, tiles = [("i16", n) for n in ("16", "64", "64")], [("x86_amx", f"%{own}_tile") for own in ("acc", "a", "b")]
    llvm += _call("tile", "x86_amx", f"x86.{name}.internal", *shape, *tiles)
    llvm += _call("result", f"<256 x {total}>", f"x86.cast.tile.to.vector.{suffix[sums]}", ("x86_amx", "%tile"))
    interleaved = (1, depth // 16), (0, 1), (1, 1)
    features = "amx-tile", feature
    return Intrinsic(f"amx.{name}", computes, llvm, "avx512", features, 16, ((), interleaved), _ASK_FOR_TILES)


for _intrinsic in (
    *_without_vnni("avx2", "x86.avx2.pmadd.wd", "x86.avx2.pmadd.ub.sw"),
    *_without_vnni("avx512", "x86.avx512.pmaddw.d.512", "x86.avx512.pmaddubs.w.512"),
    *_vnni("avx2", "avxvnni", 256),
    *_vnni("avx512", "avx512vnni", 512),
    _fused("vdpbf16ps", "avx512", "avx512bf16", "x86.avx512bf16.dpbf16ps.512", "bfloat", "bfloat16", "bfloat16"),
    _amx("tdpbf16ps", "amx-bf16", "bfloat16", "bfloat16"),
    _amx("tdpbssd", "amx-int8", "int8", "int8"),
    _amx("tdpbusd", "amx-int8", "uint8", "int8"),
    _fused("sdot", "neon", "dotprod", "aarch64.neon.sdot.v4i32.v16i8", "i8", "int8", "int8"),
    _fused("bfdot", "neon", "bf16", "aarch64.neon.bfdot.v4f32.v8bf16", "bfloat", "bfloat16", "bfloat16"),
):
    register_intrinsic(_intrinsic)
