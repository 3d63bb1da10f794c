"""What a kernel prefetches by itself, and the layouts that suit weights in main memory."""

import dataclasses
import itertools

import numpy as np
import pytest

from rlsched import backends
from rlsched.backends import cpu
from rlsched.backends.artifact import Artifact
from rlsched.backends.cpu.llvm import compile_module
from rlsched.schedule.tile import storage_of
from rlsched.space import Space
from rlsched.targets import resolve
from rlsched.workloads.specs import parse_spec
from tests.backends.cpu.harness import check

TARGET = resolve("cpu:threads=1")
WIDTH, COLUMNS, DEPTH = 2 * TARGET.lanes, 128, 192
# Each prefetch adds its address and its locality to a log, whose first word is the count.
LOGGER = """
define void @logged(ptr %at, i32 %write, i32 %locality, i32 %data) {{
  %log = inttoptr i64 {log} to ptr
  %count = load i64, ptr %log
  %next = add i64 %count, 1
  store i64 %next, ptr %log
  %address = getelementptr [2 x i64], ptr %log, i64 %next, i64 0
  store ptr %at, ptr %address
  %kind = getelementptr [2 x i64], ptr %log, i64 %next, i64 1
  store i32 %locality, ptr %kind
  ret void
}}
"""


def linear(rows, dtype="float32", **choices):
    choices = {"vector_axis": "j", "vector_width": WIDTH, "register.i": 4, "cache.i": 64, "cache.j": WIDTH} | choices
    workload = parse_spec(f"linear:m={rows},n={COLUMNS},k={DEPTH},dtype={dtype}")
    return Space(workload, TARGET).complete({f"out0.{key}": value for key, value in choices.items()}).schedule


def prefetched(schedule, rows):
    """The lines that a call asks for: of the packed weights into the second cache, and of the output into the first."""
    log, built = np.zeros((1 << 16, 2), np.int64), backends.build(schedule, TARGET)
    source = built.source.replace("call void @llvm.prefetch.p0", "call void @logged")
    source += LOGGER.format(log=log.ctypes.data)
    executable = cpu.Executable(Artifact(source, compile_module(source, TARGET), built.folded, built.scratch), TARGET)
    arrays = [cpu.allocate(buffer.nbytes) for buffer in (*schedule.workload.inputs, *schedule.workload.outputs)]
    arguments = [own.ctypes.data for own in arrays] + [rows] * len(schedule.workload.symbols)
    executable.setup(arguments)
    executable.run(arguments)
    entries, starts = log[1 : 1 + log[0, 0]], {2: executable.folded[1][0], 3: arrays[-1].ctypes.data}
    return [(entries[entries[:, 1] == locality, 0] - start) // 64 for locality, start in starts.items()]


@pytest.mark.parametrize(("spec_rows", "rows"), [(64, 64), (22, 22), ("1..64", 37)])
def test_each_panel_of_weights_is_fetched_during_the_one_before(spec_rows, rows):
    weights, _ = prefetched(linear(spec_rows, unroll=2), rows)
    panel, lines = WIDTH * DEPTH // 16, COLUMNS * DEPTH // 16
    assert set(range(panel, lines)) <= set(weights) and weights.min() == panel
    # They come at an even pace: no line is asked for more than one panel ahead of the share of the work that is done.
    assert (weights <= panel * 1.1 + lines * np.arange(len(weights)) / len(weights)).all()


def test_a_range_builds_with_any_loops_shared_out():
    space = Space(parse_spec("linear:m=1..512,n=96,k=64"), target := dataclasses.replace(TARGET, threads=2))
    for rows, outermost in itertools.product((16, 128), "ij"):
        choices = {"register.i": 4, "cache.i": rows, "cache.j": 48, "outermost": outermost, "parallel": 32}
        check(space.complete({f"out0.{key}": value for key, value in choices.items()}).schedule, target)


def test_a_tile_fetches_the_lines_of_its_results():
    _, results = prefetched(linear(64), 64)
    assert set(results) == set(range(64 * COLUMNS // 16))


@pytest.mark.parametrize(
    ("rows", "dtype", "choices", "streams"),
    [
        (1, "float32", {"vector_width": 4 * TARGET.lanes}, 4),
        (1, "bfloat16", {"vector_axis": "k", "register.j": 5, "instruction": "none"}, 5),
        (3, "float32", {"register.i": 3}, 2),
        (8, "float32", {}, None),
    ],
)
def test_weights_that_are_read_once_are_packed_in_streams(rows, dtype, choices, streams):
    schedule = linear(rows, dtype, **choices)
    nest = schedule.nests["in1_copy"]
    _, block, count, _ = storage_of(nest, nest.stage.outputs[0]).layout[0]
    assert (count, block) == (COLUMNS // WIDTH, WIDTH) if streams is None else count == streams
    check(schedule, TARGET)
