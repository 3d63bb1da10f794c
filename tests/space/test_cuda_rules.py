"""The GPU rules give every workload a schedule, and every schedule that they give is right."""

import pytest

from rlsched import Error, backends
from rlsched.ir.workload import Graph
from rlsched.space import Extensions, Space
from rlsched.space.rules import CrossThreadReduction
from rlsched.targets import resolve
from rlsched.workloads.operators import OPERATORS
from rlsched.workloads.specs import parse_spec
from rlsched.workloads.suites import PAPER, RACE, suite
from tests.backends.cuda.compiled import needs_nvrtc
from tests.backends.cuda.emulator import SM_90, check
from tests.backends.cuda.fuzz import FAMILIES, FORMS, run_case
from tests.backends.cuda.schedules import guided


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_every_listed_workload_has_a_default(arch):
    gpu, target = suite("gpu"), resolve(f"cuda:{arch}")
    for spec in [*gpu.train[:160], *gpu.held_out, *RACE.values(), *PAPER.values()]:
        assert Space(parse_spec(spec), target).default.reason is None


def test_the_fuzzer_covers_every_operator():
    assert FORMS.keys() == OPERATORS.keys()


@needs_nvrtc
@pytest.mark.parametrize("seed", range(len(FAMILIES)))
def test_random_schedule(seed):
    run_case(seed)


@pytest.mark.parametrize(
    "spec", ["matmul:m=256,n=256,k=256", "softmax:m=512,n=1024", "max_pool2d:n=1,h=64,w=64,c=8,kernel=2,stride=2"]
)
def test_the_thread_extent_mutator_halves_and_doubles_a_block(spec):
    space = Space(parse_spec(spec), SM_90)

    def threads(candidate):
        (launch,) = backends.build(candidate.schedule, SM_90).launches
        return launch.block[0] * launch.block[1]

    changes = [change for name, *change in space.mutations(space.default) if name == "thread extent"]
    reached = {threads(space.vary(space.default, *change, True)) / threads(space.default) for change in changes}
    assert {0.5, 2} <= reached <= {0.5, 1, 2}


def test_a_users_thread_extents_replace_the_built_in_ones():
    extensions = Extensions(rules=(CrossThreadReduction([48, 7]),))
    space = Space(parse_spec("layer_norm:m=5,n=300"), SM_90, extensions)
    assert [made.options for made in space.default.decisions if made.key.endswith(".threads")] == [(7, 48)]
    assert len(space.default.schedule.roots()) == 1
    check(space.default.schedule)


@pytest.mark.parametrize("extents", [(), 32, (32.0,), (-1, 32)])
def test_bad_thread_extents(extents):
    with pytest.raises(Error, match="positive whole numbers"):
        CrossThreadReduction(extents)


def test_a_tile_of_many_outputs_needs_a_warp():
    tile = {"out0.threads.i": 2, "out0.threads.j": 8}
    assert "outside its range of 32 to 1024" in Space(parse_spec("matmul:m=64,n=64,k=8"), SM_90).complete(tile).reason
    assert Space(parse_spec("matmul:m=8,n=8,k=8"), SM_90).complete(tile).reason is None


def test_a_long_prefetch_with_a_tail():
    tile = {"register_i": 4, "register_j": 4, "threads_i": 1, "threads_j": 2, "chunk_k": 16}
    check(guided("matmul:m=9,n=7,k=70", **tile, across=0, pipeline=1))


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
@pytest.mark.parametrize("depth", [2, 3, 4])
def test_asynchronous_copies_with_tails_become_plain_stores_where_there_are_none(arch, depth):
    tile = {"register_i": 4, "register_j": 4, "threads_i": 4, "threads_j": 8, "chunk_k": 8, "by_rows_i": depth % 2}
    schedule, target = guided("matmul:m=19,n=36,k=44", **tile, pipeline=depth), resolve(f"cuda:{arch}")
    assert ("copy_async<16>" in backends.build(schedule, target).source) == (arch == "sm_90")
    check(schedule, target=target)


@pytest.mark.parametrize("slices", [2, 8])
def test_slices_of_a_block_share_a_reduction_and_its_epilogue_runs_once(slices):
    tile = {"register_i": 2, "register_j": 4, "threads_i": 4, "threads_j": 4, "chunk_k": 4, "slices": slices}
    schedule = guided("linear:m=19,n=22,k=131,bias=1,activation=gelu", **tile, pipeline=2)
    assert [launch.block for launch in backends.build(schedule, SM_90).launches] == [(16, slices, 1)]
    check(schedule)


@pytest.mark.parametrize("shared", [0, 1])
def test_padding_is_computed_where_it_is_fetched_and_tiles_divide_an_odd_size(shared):
    tile = {"register_m": 7, "threads_m": 2, "threads_l": 7, "chunk_k": 2, "shared_t0": shared, "pipeline": 2}
    schedule = guided("conv2d:n=1,h=14,w=14,ci=6,co=8,kernel=3,padding=1", **tile)
    assert len(schedule.roots()) == 1
    check(schedule)


def test_a_transposition_is_tiled_through_shared_memory_with_vectors_at_both_ends():
    schedule = guided("transpose:b=2,m=100,n=132", tile=32)
    assert all(text in backends.build(schedule, SM_90).source for text in ("float4*)&in0[", "float4*)&out0["))
    check(schedule)


def test_a_tile_that_spans_its_whole_input_is_not_staged_by_default():
    g = Graph()
    a, b = g.input((8192, 64)), g.input((64, 256))
    workload = g.workload(g.reduce("sum", (16384, 256), (64,), lambda i, j, k: a[i % 8192, k] * b[k, j]))
    choices = Space(workload, SM_90).default.choices
    assert (choices["out0.shared.in0"], choices["out0.shared.in1"]) == (0, 1)


def test_a_convolutions_default_tile_spans_channels_and_columns():
    choices = Space(parse_spec(RACE["conv_stem"]), SM_90).default.choices
    assert min(choices[f"out0.{part}.{axis}"] for part in ("register", "threads") for axis in "jm") > 1


def test_a_prefetch_too_large_for_registers_is_not_offered():
    tile = {"out0.register.i": 16, "out0.threads.i": 4, "out0.threads.j": 1, "out0.chunk.k": 64}
    space = Space(parse_spec("matmul:m=512,n=512,k=512"), SM_90)
    assert "out0.pipeline" in space.default.choices
    assert [own.options for own in space.complete(tile).decisions if own.key == "out0.pipeline"] == [(0, 2, 3, 4)]


@pytest.mark.parametrize(
    "spec",
    [
        "linear:m=50000,n=16,k=64",
        "depthwise_conv2d:n=2,h=224,w=56,c=64,kernel=2,stride=2,channels_last=1",
        "conv_transpose2d:n=1,h=56,w=56,ci=512,co=512,kernel=2,stride=2",
    ],
)
def test_long_thin_tiles_fit_in_shared_memory_by_default(spec):
    assert Space(parse_spec(spec), resolve("cuda:sm_75")).default.reason is None


@pytest.mark.parametrize(("shared", "marks"), [(1, "k.1 in range(64, unroll=32)"), (0, "k.1 in range(64, unroll=8)")])
def test_a_long_chunk_is_unrolled_in_part(shared, marks):
    tile = {"register_i": 8, "register_j": 8, "threads_i": 4, "threads_j": 8, "chunk_k": 64}
    schedule = guided("matmul:m=33,n=67,k=131", **tile, shared_in1=shared)
    assert marks in str(schedule)
    check(schedule)
