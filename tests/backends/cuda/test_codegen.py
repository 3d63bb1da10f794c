"""What the generated source says, and that NVRTC accepts it."""

import re

import numpy as np
import pytest

from rlsched import backends
from rlsched.backends.cuda.nvrtc import compile_source
from rlsched.errors import Error
from rlsched.ir.expr import call, cast, select
from rlsched.ir.workload import Graph
from rlsched.schedule import Schedule, bind, cache_read, compute_at, rfactor, split, vectorize
from rlsched.space import Space
from rlsched.space.postprocs import postprocess
from rlsched.targets import resolve
from rlsched.workloads.specs import parse_spec
from tests.backends.cuda.compiled import ARCHS, compile_checked, needs_nvrtc
from tests.backends.cuda.emulator import SM_90, check
from tests.backends.cuda.schedules import LARGE_TILE, copy, guided, row_reduction


def source_of(schedule):
    return backends.build(schedule, SM_90).source


@needs_nvrtc
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    "spec",
    [
        "linear:m=127,n=509,k=251,bias=1,activation=gelu",
        "layer_norm:m=128,n=2048",
        "norm:m=2048,n=2048",
        "attention:b=2,seq=33,dim=16,causal=1",
        "conv2d:n=1,h=14,w=14,ci=16,co=32,kernel=3,padding=1",
    ],
)
def test_nvrtc_compiles_and_counts_the_same_shared_bytes(spec, arch):
    target = resolve(f"cuda:{arch}")
    assert "warning" not in compile_checked(guided(spec, target), target).log


@needs_nvrtc
@pytest.mark.parametrize("across", [11, 64])
def test_nvrtc_compiles_argmax(across):
    (kernel,) = compile_checked(row_reduction("argmax", 5, 131, across, 3), SM_90).kernels
    assert kernel.shared_bytes > 0


@needs_nvrtc
def test_shared_memory_above_48_kib_is_dynamic():
    schedule = guided("matmul:m=130,n=132,k=70", **LARGE_TILE)
    artifact, (kernel,), _ = compile_checked(schedule, SM_90)
    assert artifact.launches[0].shared_bytes > 48 << 10
    assert kernel.shared_bytes == 0
    check(schedule)


@needs_nvrtc
def test_a_small_shared_array_is_not_padded_beside_another_kernels_dynamic_one():
    g = Graph()
    x, y = g.input((2, 20_000)), g.input((3, 1))
    schedule = Schedule.of(g.workload(*[g.compute(z.shape, lambda i, j, z=z: z[i, j] * 2) for z in (x, y)]))
    for stage, source in (("out0", "in0"), ("out1", "in1")):
        schedule = cache_read(bind(schedule, stage, "i", "block.x"), stage, source)
        schedule = compute_at(schedule, f"{source}_copy", stage, "i", "shared")
    schedule = postprocess(schedule, SM_90)
    assert [launch.shared_bytes for launch in compile_checked(schedule, SM_90).artifact.launches] == [80_000, 4]
    check(schedule)


@needs_nvrtc
def test_nvrtc_errors_quote_the_log():
    with pytest.raises(Error, match="undeclared_name"):
        compile_source("__global__ void f() { undeclared_name(); }", "sm_90")


@needs_nvrtc
def test_brackets_keep_the_meaning_of_an_expression():
    g = Graph()
    a, b, c = (g.input((9,)) for _ in range(3))
    values = [
        lambda i: a[i] - (b[i] - c[i]) / (a[i] * b[i]) * call("neg", -(c[i] + -1.5)),
        lambda i: select((a[i] < 0) & ((b[i] < 0) | ~(c[i] < 0)), a[i + 1], b[i - 1]) * 2,
        lambda i: select(select(a[i] < 0, b[i] < 0, c[i] < 0), call("min", a[i] - b[i], -c[i]), 1e-7),
        lambda i: call("abs", cast(a[i] * 9, "int32") - 2) * (3 - (i - 5) // 3 * 2 - (2 - i) % 4),
        lambda i: cast(a[i], "float64") / 3 + call("max", i - 4, 2 - i) * i,
    ]
    schedule = Space(g.workload(*[g.compute((9,), value) for value in values]), SM_90).default.schedule
    check(schedule)
    assert "warning" not in compile_source(source_of(schedule), "sm_90")[1]


@pytest.mark.parametrize(("columns", "start", "aligned"), [(7, 1, False), (7, 0, False), (8, 1, False), (8, 4, True)])
def test_vector_loads_need_proven_alignment(columns, start, aligned):
    g = Graph()
    x = g.input((2, columns))
    schedule = Schedule.of(g.workload(g.compute((2, 4), lambda i, j: x[i, j + start])))
    schedule = vectorize(bind(schedule, "out0", "i", "thread.x"), "out0", "j")
    assert ("(const float4*)&in0" in source_of(schedule)) == aligned
    values = np.arange(2 * columns).reshape(2, columns)
    np.testing.assert_array_equal(check(schedule, [values])[0], values[:, start : start + 4])


def test_rows_of_odd_length_are_copied_in_whole_vectors():
    schedule = Space(copy(12, 7, 9).workload, SM_90).complete({"out0.width": 4}).schedule
    assert "(const float4*)&in0" in source_of(schedule)
    assert "/" not in source_of(schedule).partition("{")[2]
    check(schedule)


def test_comparisons_of_quotients_keep_their_meaning():
    g = Graph()
    x = g.input((5,))
    values = [lambda i: x[(i - 7) // 3], lambda i: x[3 - (i - 9) // 4], lambda i: select((9 - i) // 2 > -3, x[0], x[1])]
    check(Space(g.workload(*[g.compute((40,), value) for value in values]), SM_90).default.schedule)


@needs_nvrtc
def test_nvrtc_compiles_uneven_parts_of_uneven_parts():
    schedule = rfactor(Schedule.of(parse_spec("matmul:m=1,n=5,k=131")), "out0", "k", 16)
    schedule = postprocess(rfactor(schedule, "out0_parts", "k", 4), SM_90)
    compile_checked(schedule, SM_90)
    check(schedule)


@needs_nvrtc
def test_indices_widen_past_32_bits():
    g = Graph()
    a, b = g.input((46341,)), g.input((46341,))
    outer = g.workload(g.compute((46341, 46341), lambda i, j: a[i] * b[j]))
    source = source_of(Space(outer, SM_90).default.schedule)
    assert "const long long bx = blockIdx.x" in source
    assert not re.search(r"\bint\b", source)
    assert "warning" not in compile_source(source, "sm_90")[1]


def test_index_width_counts_a_padded_tail():
    def padded_to(size):
        return bind(split(copy(1000), "out0", "i", (size // 1024, 1024)), "out0", "i.1", "thread.x")

    assert "long long" not in source_of(padded_to(1 << 20))
    assert "long long" in source_of(bind(padded_to(1 << 32), "out0", "i.0", "block.x"))


def test_wide_indices_compute_the_same():
    g = Graph()
    x = g.input((7,))
    workload = g.workload(g.compute((70,), lambda i: x[(i - 9) * 1_000_000_007 // 3 % 7]))
    schedule = Space(workload, SM_90).default.schedule
    assert "long long" in source_of(schedule)
    check(schedule)


def test_a_large_batch_stays_within_the_grid():
    schedule = Space(parse_spec("batch_matmul:b=65536,m=2,n=2,k=2"), SM_90).default.schedule
    (launch,) = backends.build(schedule, SM_90).launches
    assert launch.grid[1:] == (1, 1)
