"""The machine code: instruction sets, registers, shuffles, threads and memory."""

import ctypes
import dataclasses
import gc
import mmap
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rlsched import backends
from rlsched.backends.cpu.llvm import compile_module
from rlsched.errors import Error
from rlsched.ir.expr import Load, cast
from rlsched.ir.workload import Graph
from rlsched.schedule import replay
from rlsched.space import Space
from rlsched.targets import resolve
from rlsched.targets.cpu import INSTRUCTION_SETS
from rlsched.workloads.specs import parse_spec
from tests.backends.cpu.fuzz import failure_of
from tests.backends.cpu.harness import HOST, ISAS, check, random_inputs


def assembly(schedule, target):
    return compile_module(backends.build(schedule, target).source, target, assembly=True).decode()


def inner_loops(text):
    """The blocks that end by jumping to their own start."""
    blocks = re.findall(r"^(\.LBB\w+):(.*?)(?=^\.L)", text, re.M | re.S)
    return [block[: jump.end()] for label, block in blocks if (jump := re.search(rf"{re.escape(label)}\b", block))]


def matmul(target, rows, columns=128):
    trace = [
        ("split", "out0", "i", (None, rows)),
        ("split", "out0", "j", (None, 2 * target.lanes)),
        ("reorder", "out0", ("i.0", "j.0", "k", "i.1", "j.1")),
        ("unroll", "out0", "i.1"),
        ("vectorize", "out0", "j.1"),
    ]
    return replay(parse_spec(f"matmul:m=48,n={columns},k=100"), trace)


@pytest.mark.parametrize(
    ("isa", "rows", "fma", "stack"),
    [
        ("avx512", 12, r"vfmadd\w+ps.*%zmm", "%[re][sb]p"),
        ("avx2", 6, r"vfmadd\w+ps.*%ymm", "%[re][sb]p"),
        ("neon", 8, r"fmla\s+v\d+\.4s", r"\bsp\b"),
    ],
)
def test_accumulators_stay_in_registers(isa, rows, fma, stack):
    target = resolve(f"cpu:{isa}")
    (loop,) = inner_loops(assembly(matmul(target, rows), target))
    assert len(re.findall(fma, loop)) == 2 * rows
    assert not re.search(rf"[xyz]mm.*\)$|\bst[rp]\b|[(\[]{stack}", loop, re.M), loop


def spilling(target):
    """A tile with more accumulators than there are registers."""
    schedule = matmul(target, 24)
    return replay(schedule.workload, [*schedule.trace, ("parallel", "out0", "j.0")])


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("isa", "register"), [("avx2", "ymm"), ("avx512", "zmm")])
def test_spilled_vectors_are_aligned(isa, register, threads):
    target = dataclasses.replace(resolve(f"cpu:{isa}"), threads=threads)
    text = assembly(spilling(target), target)
    moves = set(re.findall(rf"(vmov\w+)\s+%{register}\d+, -?\d*\(%r[sb]p\)", text))
    assert moves and moves <= {"vmovaps", "vmovapd", "vmovdqa", "vmovdqa64"}


@pytest.mark.parametrize("threads", [1, 2])
def test_a_kernel_that_spills_runs_from_any_depth_of_the_stack(threads):
    target = dataclasses.replace(HOST, threads=threads)
    executable = backends.load(backends.build(schedule := spilling(target), target), target)
    a, b = random_inputs(schedule.workload)
    for words in range(16):
        out = np.full((48, 128), np.nan, np.float32)
        executable.setup(addresses := [own.ctypes.data for own in (a, b, out)])
        # The kernel ignores the further arguments, which only take room on the stack.
        address = ctypes.cast(executable.entry, ctypes.c_void_p).value
        entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * words)(address)
        entry(executable._frame(addresses, executable.folded[1]), *range(words))
        np.testing.assert_allclose(out, a @ b, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("isa", "vectors", "rows", "broadcasts"), [("avx2", 3, 4, 12), ("avx512", 4, 6, 18), ("avx2", 1, 2, 4)]
)
def test_unrolled_taps_share_loads_only_while_registers_last(isa, vectors, rows, broadcasts):
    # The generic level, whatever the host: under LLVM's model of Zen 4 and 5, the fullest tile still spills.
    target = dataclasses.replace(resolve(f"cpu:{isa}"), llvm_cpu=INSTRUCTION_SETS[isa][1], llvm_features="")
    tile = {"vector_axis": "j", "vector_width": vectors * target.lanes, "register.m": rows, "register.l": 1}
    space = Space(parse_spec("conv2d:n=1,h=3,w=14,ci=17,co=192,kernel=3"), target)
    choices = {f"out0.{key}": value for key, value in tile.items()}
    schedule = space.complete({**choices, "out0.pack.in0": "none", "out0.unroll": 3 if vectors > 1 else 9}).schedule
    (loop,) = [loop for loop in inner_loops(assembly(schedule, target)) if "vfmadd" in loop]
    taps = loop.count("vfmadd") // (vectors * rows)
    assert taps % 3 == 0 and loop.count("vbroadcastss") == broadcasts * taps // 3
    assert not re.search(r"[xyz]mm.*\)$|\(%rsp", loop, re.M), loop


@pytest.mark.parametrize("columns", range(17, 24))
def test_avx2_stores_a_tail_without_a_mask(columns):
    target = resolve("cpu:avx2")
    assert not re.search(r"vmaskmovps.*\)$", assembly(matmul(target, 4, columns), target), re.M)
    if "avx2" in ISAS:
        check(matmul(target, 4, columns), target)


def test_avx2_code_uses_no_wider_register():
    target = resolve("cpu:avx2")
    for spec in ("linear:m=50,n=70,k=131,activation=gelu", "softmax:m=9,n=100"):
        text = assembly(Space(parse_spec(spec), target).default.schedule, target)
        assert "%ymm" in text and "%zmm" not in text and not re.search(r"%k[0-7]", text)


def test_a_tail_on_neon_does_not_branch_for_each_lane():
    target = resolve("cpu:neon")
    loops = inner_loops(assembly(matmul(target, 4, columns=23), target))
    assert [len(re.findall(r"fmla\s+v", loop)) for loop in loops] == [8, 8]


def transposition(shape, unrolled, lanes, copies=4):
    graph = Graph()
    x = graph.input(shape[::-1])
    vector = "j" if unrolled == "i" else "i"
    trace = [
        ("split", "out0", unrolled, (None, copies)),
        ("split", "out0", vector, (None, lanes)),
        ("reorder", "out0", ("i.0", "j.0", f"{unrolled}.1", f"{vector}.1")),
        ("unroll", "out0", f"{unrolled}.1"),
        ("vectorize", "out0", f"{vector}.1"),
    ]
    return replay(graph.workload(graph.compute(shape, lambda i, j: x[j, i])), trace)


@pytest.mark.parametrize("unrolled", ["i", "j"], ids=["loads", "stores"])
def test_a_transposition_moves_four_elements_at_a_time(unrolled):
    for isa in ("avx512", "avx2"):
        target = resolve(f"cpu:{isa}")
        text = assembly(transposition((64, 64), unrolled, target.lanes), target)
        assert len(re.findall(r"mm.*\(%|\(%.*mm", text)) == target.lanes + 4, text
    for isa in ISAS:
        target = resolve(f"cpu:{isa}")
        for shape in ((32, 48), (37, 22)):
            check(transposition(shape, unrolled, target.lanes), target)


@pytest.mark.parametrize("unrolled", ["i", "j"], ids=["loads", "stores"])
@pytest.mark.parametrize("copies", [2, 3, 7])
def test_a_transposition_of_fewer_than_four_stays_in_bounds(unrolled, copies):
    for isa in ISAS:
        target = resolve(f"cpu:{isa}")
        check(transposition((32 * copies, 16 * copies), unrolled, target.lanes, copies), target, instrumented=True)
    target = resolve("cpu:avx512")
    assert "movss" not in assembly(transposition((64, 64), unrolled, 16, 2), target)


def test_the_rules_transpose_in_registers_by_default():
    graph, target = Graph(), resolve("cpu:avx512")
    x = graph.input((128, 64))
    workload = graph.workload(graph.compute((64, 128), lambda i, j: x[j, i] + 1.0))
    assert not re.search("gather|scatter|movss|insertps", assembly(Space(workload, target).default.schedule, target))
    check(Space(workload, HOST).default.schedule)


def every_second(length, shift, lanes):
    graph = Graph()
    x = graph.input((2 * length - 1,))
    workload = graph.workload(graph.compute((length,), lambda i: x[2 * i + shift]))
    return replay(workload, [("split", "out0", "i", (None, lanes)), ("vectorize", "out0", "i.1")])


def test_a_stride_of_two_is_two_loads_that_stay_in_bounds():
    target = resolve("cpu:avx512")
    for length, shift in ((64, 0), (61, -1)):
        assert not re.search("gather|insert|movss", assembly(every_second(length, shift, 16), target))
    for isa in ISAS:
        target = resolve(f"cpu:{isa}")
        for length, shift, at_end in ((64, 0, True), (61, 0, True), (61, 3, True), (61, -3, False)):
            check(every_second(length, shift, target.lanes), target, at_end=at_end)


@pytest.mark.parametrize("dtype", ["float32", "int32", "int64"])
def test_a_masked_load_is_never_folded_into_arithmetic(dtype):
    graph = Graph()
    x = graph.input((16,), dtype)
    trace = [
        ("split", "out0", "k", (3, None)),
        ("split", "out0", "unit", (None, 2)),
        ("reorder", "out0", ("k.0", "unit.0", "unit.1", "k.1")),
        ("vectorize", "out0", "k.1"),
    ]
    schedule = replay(graph.workload(graph.reduce("sum", (), (16,), lambda k: x[k] * 3)), trace)
    reads = re.findall(r"^.*\(%r(?!ip)\w+.*\), %[yz]mm.*$", assembly(schedule, resolve("cpu:avx512")), re.M)
    assert reads and all(re.match(r"\tvmov.*\{%k", line) for line in reads), reads
    for isa in ISAS:
        check(schedule, resolve(f"cpu:{isa}"), at_end=True)


def test_a_kernel_can_be_called_from_several_threads_at_once():
    workload = parse_spec("attention:b=2,seq=96,dim=32")
    artifact = backends.build(Space(workload, HOST).default.schedule, HOST)
    assert artifact.scratch[0] > 0
    executable = backends.load(artifact, HOST)

    def call(seed):
        arrays = [*random_inputs(workload, seed), np.empty(workload.outputs[0].shape, np.float32)]
        executable.run([array.ctypes.data for array in arrays])
        return arrays[-1]

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(call, range(64))), list(map(call, range(64))))


class MallocInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
def test_memory_stays_flat_over_builds():
    measure = ctypes.CDLL(None).mallinfo2
    measure.restype = MallocInfo

    def in_use_after(count):
        for _ in range(count):
            backends.load(backends.build(every_second(8, 0, 4), HOST), HOST)
        gc.collect()
        return measure().in_use

    before = in_use_after(20)
    assert (in_use_after(100) - before) / 100 < 4000


def test_a_gpu_schedule_is_refused_by_name():
    with pytest.raises(Error, match="use a CUDA target"):
        backends.build(replay(parse_spec("row_sum:m=4,n=4"), [("bind", "out0", "i", "block.x")]), HOST)


def test_a_kernel_loads_where_free_pages_lie_gigabytes_apart():
    def load():
        artifact = backends.build(Space(parse_spec("softmax:m=64,n=100"), HOST).default.schedule, HOST)
        kept = [backends.load(artifact, HOST)]
        blocks = [mmap.mmap(-1, size, mmap.MAP_PRIVATE, 0) for size in [4096] * 20000 + [3 << 30] + [4096] * 2000]
        for page in blocks[19000:19100:10]:
            page.close()
            kept.append(backends.load(artifact, HOST))

    assert not failure_of(load)


@pytest.mark.parametrize("tail", range(1, 8))
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_tail_masks_neither_its_broadcasts_nor_its_packed_weights(tail, is_packed):
    target = resolve("cpu:avx2")
    tile = {"vector_axis": "j", "vector_width": 24, "register.i": 4, "unroll": 1, "pack.in0": "none", "prefetch": 0}
    space = Space(
        parse_spec(f"linear:m=8,n={40 + tail},k=100" if is_packed else f"matmul:m=8,n={40 + tail},k=100"), target
    )
    choices = tile | {"pack.in1": "whole" if is_packed else "none"}
    schedule = space.complete({f"out0.{key}": value for key, value in choices.items()}).schedule
    loops = [loop for loop in inner_loops(assembly(schedule, target)) if "vfmadd" in loop]
    assert [loop.count("vfmadd") for loop in loops] == [12, 12]
    for loop in loops:
        assert not re.search("vblend|vmaskmov|%rsp" if is_packed else "vblend", loop), loop
    if "avx2" in ISAS:
        check(schedule, target, at_end=True)


def test_the_idle_half_of_a_masked_load_of_int64_reads_nothing():
    graph = Graph()
    x = graph.input((8, 3), "int64")
    out = graph.compute((9, 16), lambda i, j: cast(Load(x, (j * 2 - 3, i), (j > 1) & (j < 6) & (i < 3)), "float32") + 1)
    trace = [
        ("split", "out0", "i", (None, 8)),
        ("split", "out0", "j", (None, 4)),
        ("reorder", "out0", ("i.0", "j.0", "j.1", "i.1")),
        ("unroll", "out0", "j.1"),
        ("vectorize", "out0", "i.1"),
    ]
    schedule = replay(graph.workload(out), trace)
    for isa in ISAS:
        assert not failure_of(lambda isa=isa: check(schedule, resolve(f"cpu:{isa},threads=1"), at_end=True))
