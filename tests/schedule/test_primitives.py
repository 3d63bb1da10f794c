"""Each primitive's effect on the loops, that it keeps the result, and what it refuses."""

import json

import pytest

from rlsched.errors import ScheduleError
from rlsched.ir.workload import Graph
from rlsched.lower import Allocate, If, Store, lower, steps, walk
from rlsched.schedule import Schedule, replay
from rlsched.schedule.tile import storage_of
from rlsched.schedule.trace import PRIMITIVES, format_trace
from tests.backends.cpu.harness import HOST, check


def _workload():
    """t0 = 2x, t1 = t0 @ w, out0 = t1 + bias."""
    graph = Graph()
    x, w, bias = graph.input((6, 10)), graph.input((10, 20)), graph.input((20,))
    doubled = graph.compute((6, 10), lambda i, j: x[i, j] * 2.0)
    product = graph.reduce("sum", (6, 20), (10,), lambda i, j, k: doubled[i, k] * w[k, j])
    shift = graph.compute((20,), lambda i: -bias[i])
    return graph.workload(graph.compute((6, 20), lambda i, j: product[i, j] - shift[j]))


WORKLOAD = _workload()
PLACED = ("compute_at", "t0", "t1", "i")
TILED = [("split", "t1", "i", (None, 4)), ("split", "t1", "j", (None, 8)), ("reorder", "t1", ("j.0", "i.1"))]
FOLLOWS = ("reverse_compute_at", "out0", "t1", "j.0")
K_OUTSIDE = ("reorder", "t1", ("k", "j"))


def loops(schedule, stage):
    own = schedule.nest(stage).loops
    return " ".join(f"{x.name}:{x.extent}" + f"/{x.kind}" * (x.kind != "serial") for x in own)


@pytest.mark.parametrize(
    ("trace", "stage", "expected"),
    [
        ([("split", "t1", "j", (None, 8))], "t1", "i:6 j.0:3 j.1:8 k:10"),
        ([("split", "t1", "k", (2, None, 2)), ("split", "t1", "k.1", (2, 2))], "t1",
         "i:6 j:20 k.0:2 k.1.0:2 k.1.1:2 k.2:2"),
        ([("fuse", "t1", ("i", "j"))], "t1", "i_j:120 k:10"),
        ([("reorder", "t1", ("k", "i"))], "t1", "k:10 j:20 i:6"),
        ([("parallel", "t1", "j")], "t1", "i:6 j:20/parallel k:10"),
        ([("vectorize", "out0", "j")], "out0", "i:6 j:20/vector"),
        ([("vectorize", "t1", "k")], "t1", "i:6 j:20 k:10/vector"),
        ([("unroll", "t1", "k")], "t1", "i:6 j:20 k:10/unrolled"),
        ([("unroll", "t1", "k", 4)], "t1", "i:6 j:20 k:10"),
        ([PLACED], "t0", "i:1 j:10"),
        ([PLACED, ("split", "t1", "k", (None, 4))], "t0", "i:1 j:12"),
        ([("split", "t1", "k", (None, 4)), ("compute_at", "t0", "t1", "k.0")], "t0", "i:1 j:4"),
        ([("fuse", "out0", ("i", "j")), ("split", "out0", "i_j", (None, 7)), ("compute_at", "t1", "out0", "i_j.0")],
         "t1", "i:6 j:20 k:10"),
        ([("cache_read", "t1", "in1", ((1, 8), (0, 1), (1, 1)))], "in1_copy", "i:10 j:20"),
        ([("cache_write", "t1")], "t1_local", "i:6 j:20 k:10"),
        ([("cache_write", "t1")], "t1", "i:6 j:20"),
        ([("split", "t1", "i", (2, 3)), ("reverse_inline", "out0", "t1")], "out0", "i.0:2 i.1:3 j:20 k:10"),
        ([("reverse_inline", "out0", "t1"), ("reorder", "out0", ("k", "i", "j"))], "out0", "k:10 i:6 j:20"),
        ([("rfactor", "t1", "k", 3)], "t1_parts", "i:3 j:6 l:20 k:4"),
        ([("rfactor", "t1", "k", 3)], "t1", "i:6 j:20 k:3"),
        ([*TILED, FOLLOWS], "out0", "i.0:2 j.0:3 i.1:4 j.1:8"),
        ([*TILED, ("vectorize", "t1", "k"), FOLLOWS], "t1", "i.1:4 j.1:8 k:10/vector"),
        ([*TILED, ("fuse", "t1", ("i.0", "j.0")), ("parallel", "t1", "i.0_j.0"),
          ("reverse_compute_at", "out0", "t1", "i.0_j.0")], "out0", "i.0_j.0:6/parallel i.1:4 j.1:8"),
        ([*TILED, ("compute_at", "t0", "t1", "i.0"), FOLLOWS], "t0", "i:4 j:10"),
        ([("reverse_compute_at", "t1", "t0", "i"), ("reverse_compute_at", "out0", "t1", "j")], "t1", "i:1 j:1 k:10"),
        ([K_OUTSIDE, ("decompose_reduction", "t1", "i")], "t1", "i:6 k:10 j:20"),
        ([("decompose_reduction", "t1", "j"), ("reorder", "t1", ("k", "i"))], "t1", "k:10 j:20 i:6"),
        ([("reverse_inline", "out0", "t1"), ("reorder", "out0", ("k", "j")), ("vectorize", "out0", "j"),
          ("decompose_reduction", "out0", "i")], "out0", "i:6 k:10 j:20/vector"),
        ([PLACED, ("storage_align", "t0", 0, 16, 1)], "t0", "i:1 j:10"),
    ],
)  # fmt: skip
def test_effect(trace, stage, expected):
    schedule = replay(WORKLOAD, trace)
    assert loops(schedule, stage) == expected
    assert replay(WORKLOAD, json.loads(json.dumps(schedule.trace))) == schedule
    check(schedule, instrumented=True)


def test_inline_removes_the_stage():
    schedule = replay(WORKLOAD, [("inline", "t0")])
    assert list(schedule.nests) == ["t1", "t2", "out0"]
    check(schedule)


@pytest.mark.parametrize("reducing", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_reverse_inline_takes_any_producer_read_at_distinct_axes(reducing, transposed):
    graph = Graph()
    x = graph.input((6, 6, 3))
    if reducing:
        first = graph.reduce("max", (6, 6), (3,), lambda i, j, k: x[i, j, k])
    else:
        first = graph.compute((6, 6), lambda i, j: x[i, j, 1] * 3.0)
    last = graph.compute((6, 6), lambda i, j: first[(j, i) if transposed else (i, j)] - x[i, j, 0])
    schedule = replay(graph.workload(last), [("split", "t0", "j", (2, 3)), ("reverse_inline", "out0", "t0")])
    assert list(schedule.nests) == ["out0"]
    assert loops(schedule, "out0") == ("i:6 j:6" if transposed else "i:6 j.0:2 j.1:3") + " k:3" * reducing
    check(schedule, instrumented=True)
    with pytest.raises(ScheduleError, match="not the only use of out1"):
        replay(graph.workload(last, first), [("reverse_inline", "out0", "out1")])


def test_a_schedule_is_of_a_workload():
    with pytest.raises(ScheduleError, match="not a Workload; make one with parse_spec"):
        Schedule.of("matmul:m=4,n=4,k=4")
    with pytest.raises(ScheduleError, match="list of steps, not a str"):
        replay(WORKLOAD, '[["inline", "t0"]]')


def test_transform_layout_packs_the_buffer():
    schedule = replay(WORKLOAD, [("transform_layout", "t1", ((1, 8), (0, 1), (1, 1)), 1)])
    assert "packed as (j/8, i/1, j/1)" in str(schedule)
    check(schedule, instrumented=True)


def test_reverse_compute_at_keeps_one_tile_of_the_producer():
    program = lower(replay(WORKLOAD, [*TILED, FOLLOWS]), HOST)
    assert [buffer.name for buffer in program.temporaries] == ["t0", "t2"]
    held = {s.buffer.name: s.buffer.size for s in walk(program.kernels[-1]) if isinstance(s, Allocate)}
    assert held["t1"] == 4 * 8


def test_decompose_reduction_starts_the_results_apart_and_leaves_no_branch():
    def statements(*trace):
        body = next(steps(replay(WORKLOAD, [K_OUTSIDE, *trace]), HOST))[1].kernels[1]
        writes = [s for s in walk(body) if isinstance(s, Store) and s.place.buffer.name == "t1"]
        return len(body), len(writes), any(isinstance(s, If) for s in walk(body))

    assert statements() == (1, 1, True)
    assert statements(("decompose_reduction", "t1", "k")) == (1, 2, False)
    assert statements(("decompose_reduction", "t1", "i")) == (2, 2, False)


@pytest.mark.parametrize(("factor", "offset", "stride"), [(32, 1, 33), (8, 0, 24), (4, 0, 20), (1, 0, 20)])
def test_storage_align_gives_the_least_stride_that_fits(factor, offset, stride):
    schedule = replay(WORKLOAD, [("storage_align", "t1", 0, factor, offset)])
    nest = schedule.nest("t1")
    assert [digit.stride for digit in storage_of(nest, nest.stage.outputs[0]).layout] == [stride, 1]
    assert (f"t1[i * {stride} + j]" in str(lower(schedule, HOST)), "padded" in str(schedule)) == (True, stride > 20)
    check(schedule, instrumented=True)


def test_annotations_can_be_set_and_removed():
    marks = [("annotate", None, None, "parallel", 8), ("annotate", "t1", "k", "unroll", 2)]
    schedule = replay(WORKLOAD, marks)
    assert (schedule.notes, schedule.nest("t1").loops[2].notes) == ((("parallel", 8),), (("unroll", 2),))
    assert replay(WORKLOAD, marks + [(*mark[:-1], None) for mark in marks]) == Schedule.of(WORKLOAD)


def test_bind_marks_the_loop():
    schedule = replay(WORKLOAD, [("bind", "t1", "i", "block.x"), ("bind", "t1", "k", "thread.x")])
    assert loops(schedule, "t1") == "i:6/block.x j:20 k:10/thread.x"


def test_a_primitive_leaves_its_argument_alone_and_the_trace_prints_as_python():
    plain = Schedule.of(WORKLOAD)
    schedule = replay(WORKLOAD, [("split", "t1", "j", (None, 8)), PLACED])
    names = {**PRIMITIVES, "s": plain}
    exec(format_trace(schedule), names)
    assert names["s"] == schedule != plain == Schedule.of(WORKLOAD)
    assert hash(names["s"]) == hash(schedule)


@pytest.mark.parametrize(
    ("trace", "reason"),
    [
        ([("split", "t9", "i", (2, 3))], "no stage 't9'"),
        ([("split", "t1", "z", (2, 3))], "no loop 'z'"),
        ([("split", "t1", "i", (2.0, 3))], "not a positive whole number"),
        ([("split", "t1", "i", ())], "too small"),
        ([PLACED, ("unroll", "t0", "j"), ("split", "t1", "k", (None, 4))], "region of t0"),
        ([("split", "t1", "i", 4)], r"4 is not a list; give one such as \[None, 4\]"),
        ([("split", "t1", "i", (1 << 62, None))], "overflow 64-bit"),
        ([("fuse", "t1", "ij")], "'ij' is not a list"),
        ([("reorder", "t1", "ji")], "'ji' is not a list"),
        ([("transform_layout", "t1", (1, 0))], r"\(dimension, block\) pairs"),
        ([("inline", ["t0"])], "no stage"),
        ([("fuse", "t1", ("j", "k"))], "do not mix"),
        ([("fuse", "t1", ("j", "i"))], "not adjacent"),
        ([PLACED, ("fuse", "t1", ("i", "j"))], "computed between"),
        ([("reorder", "t1", ("i", "i"))], "named twice"),
        ([PLACED, ("reorder", "t1", ("j", "i"))], "t0 is computed at i"),
        ([("vectorize", "t1", "k"), ("reorder", "t1", ("k", "j"))], "stay innermost"),
        ([("parallel", "t1", "k")], "rfactor"),
        ([("parallel", "t1", "i"), ("parallel", "t1", "j")], "is parallel"),
        ([PLACED, ("parallel", "t0", "j"), ("parallel", "t1", "i")], "is parallel"),
        ([PLACED, ("parallel", "t1", "i"), ("parallel", "t0", "j")], "is parallel"),
        ([("vectorize", "t1", "j")], "only the innermost"),
        ([("compute_at", "t0", "t1", "k"), ("vectorize", "t1", "k")], "another stage is computed"),
        ([("unroll", "t1", "k"), ("vectorize", "t1", "k")], "already marked"),
        ([("unroll", "t1", "k", 0)], "not a positive whole number"),
        ([("bind", "t1", "i", "warp")], "no axis 'warp'"),
        ([("bind", "t1", "k", "block.x")], "spatial loops"),
        ([("bind", "t1", "k", "thread.z")], "thread.x and thread.y only"),
        ([("bind", "t1", "i", "block.x"), ("bind", "t1", "j", "block.x")], "another loop has"),
        ([PLACED, ("bind", "t0", "j", "thread.x")], "its own copy"),
        ([("annotate", "t1", "k", "note", "high")], "a string and a whole number"),
        ([("annotate", "t1", None, "note", 1)], "both a stage and a loop"),
        ([("annotate", "t1", "k", "unroll", 0)], "not a positive whole number"),
        ([("compute_at", "out0", "t1", "i")], "it is an output"),
        ([("compute_at", "t0", "out0", "i")], "t1 is not inside that loop. Legal: t1.i, t1.j, t1.k"),
        ([("compute_at", "t0", "t0", "i")], "not inside that loop"),
        ([("compute_at", "t0", "t1", "i", "cache")], "scope 'cache'"),
        ([PLACED, PLACED], "already computed inside"),
        ([PLACED, ("compute_at", "t1", "out0", "i")], "consumers before their producers"),
        ([("vectorize", "t1", "k"), ("compute_at", "t0", "t1", "k")], "vector loop"),
        ([("reverse_inline", "out0", "t1"), ("compute_at", "t2", "out0", "k")], "read after the reduction"),
        ([("transform_layout", "out0", ((1, 1), (0, 1)))], "it is an output"),
        ([("transform_layout", "t1", ((0, 1),))], "needs a block of 1"),
        ([("transform_layout", "t1", ((0, 1), (1, 1), (1, 2), (1, 3)))], "divide one another"),
        ([("transform_layout", "t1", ((0, 1), (1, 1)), -1)], "padding"),
        ([("cache_read", "t1", "in0")], "does not read 'in0'"),
        ([PLACED, ("cache_read", "t1", "t0")], "only parts of it exist"),
        ([PLACED, ("cache_write", "t1")], "takes part in a compute_at"),
        ([("inline", "t1")], "it is a reduction"),
        ([("inline", "out0")], "it is an output"),
        ([PLACED, ("inline", "t0")], "takes part in a compute_at"),
        ([("reverse_inline", "t1", "t0")], "it is a reduction"),
        ([("reverse_inline", "out0", "t2")], "element for element"),
        ([("reverse_inline", "t2", "t1")], "does not read t1"),
        ([PLACED, ("reverse_inline", "out0", "t1")], "takes part in a compute_at"),
        ([("rfactor", "t1", "i", 2)], "not one of the reduction axes"),
        ([("rfactor", "t1", "k", 11)], "from 1 to 10"),
        ([("reverse_compute_at", "out0", "t0", "i")], "does not read t0"),
        ([("reverse_compute_at", "out0", "t1", "k")], "not finished inside the reduction loop k. Legal: i, j"),
        ([("reverse_compute_at", "t1", "t0", "j")], "element for element along j; use compute_at. Legal: i"),
        ([*TILED, ("reorder", "t1", ("i.1", "i.0")), FOLLOWS], "gaps along i"),
        ([("fuse", "t1", ("i", "j")), ("split", "t1", "i_j", (None, 7)), ("reverse_compute_at", "out0", "t1", "i_j.0")],
         "not a box"),
        ([("compute_at", "t2", "out0", "i"), ("reverse_compute_at", "out0", "t1", "i")], "would lose its loops"),
        ([("compute_at", "t1", "out0", "i"), ("reverse_compute_at", "out0", "t1", "i")], "already computed inside"),
        ([("bind", "t1", "i", "block.x"), ("reverse_compute_at", "out0", "t1", "i")], "bind the loops afterwards"),
        ([("decompose_reduction", "t1", "i"), ("reverse_compute_at", "out0", "t1", "j")], "initialised outside i"),
        ([("decompose_reduction", "t0", "i")], "not a reduction"),
        ([K_OUTSIDE, ("decompose_reduction", "t1", "j")], "inside the reduction loop k.*Legal: i, k"),
        ([("decompose_reduction", "t1", "i"), ("decompose_reduction", "t1", "j")], "already decomposed at i"),
        ([("bind", "t1", "j", "thread.x"), ("decompose_reduction", "t1", "i")], "j is bound.*Legal: k"),
        ([("storage_align", "out0", 0, 8)], "it is an output; apply cache_write"),
        ([("storage_align", "t1", 2, 8)], r"dimensions are \[0, 1\]"),
        ([("storage_align", "t1", 0, 0)], "positive whole number"),
        ([("storage_align", "t1", 0, 8, 8)], "offset from 0"),
        ([("storage_align", "t1", 1, 8)], "align an outer dimension"),
        ([("storage_align", "t1", 0, 1 << 40)], "past the limit of 16 GiB"),
        ([("skew", "t1")], "unknown primitive"),
        ([("split", "t1")], "malformed step"),
        ([()], "malformed step"),
    ],
)  # fmt: skip
def test_refusal(trace, reason):
    replay(WORKLOAD, trace[:-1])
    with pytest.raises(ScheduleError, match=reason):
        replay(WORKLOAD, trace)
