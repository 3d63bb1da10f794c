"""Virtual threads: each real thread does the work of several, side by side."""

import pytest

from rlsched import backends
from rlsched.errors import ScheduleError
from rlsched.schedule import Schedule, bind, cache_read, compute_at, reorder, split
from rlsched.space.postprocs import postprocess
from rlsched.targets import resolve
from rlsched.workloads.specs import parse_spec
from tests.backends.cuda.emulator import SM_90, check
from tests.backends.cuda.schedules import copy


def matmul(rows, columns):
    """Bound as (blocks, virtual threads, threads), with the reduction inside all three."""
    schedule = split(Schedule.of(parse_spec("matmul:m=19,n=45,k=22")), "out0", "k", (None, 8))
    schedule = split(split(schedule, "out0", "i", (None, rows, 2)), "out0", "j", (None, columns, 8))
    order = {
        "i.0": "block.y",
        "j.0": "block.x",
        "i.1": "vthread",
        "j.1": "vthread",
        "i.2": "thread.y",
        "j.2": "thread.x",
    }
    schedule = reorder(schedule, "out0", list(order))
    for loop, axis in order.items():
        schedule = bind(schedule, "out0", loop, axis)
    return schedule


@pytest.mark.parametrize(("scope", "sizes"), [("shared", (8, 32)), ("local", (8, 25))])
def test_they_share_one_fetch_and_add_no_threads(scope, sizes):
    schedule = compute_at(cache_read(matmul(2, 4), "out0", "in1"), "in1_copy", "out0", "k.0", scope)
    schedule = postprocess(schedule, SM_90)
    assert schedule.nests["in1_copy"].sizes == sizes
    assert [loop.name for loop in schedule.nests["out0"].loops[-4:]] == ["k.0", "k.1", "i.1", "j.1"]
    assert backends.build(schedule, SM_90).launches[0].block == (8, 2, 1)
    check(schedule)


def test_their_product_is_limited():
    with pytest.raises(ScheduleError, match="9 virtual threads, over the target's limit of 8"):
        postprocess(matmul(3, 3), SM_90)


def test_where_they_are_refused():
    with pytest.raises(ScheduleError, match="only spatial loops"):
        bind(matmul(2, 2), "out0", "k.1", "vthread")
    with pytest.raises(ScheduleError, match="share one run"):
        compute_at(cache_read(matmul(2, 2), "out0", "in1"), "in1_copy", "out0", "j.1")
    with pytest.raises(ScheduleError, match="bind before compute_at"):
        bind(compute_at(cache_read(copy(4, 4), "out0", "in0"), "in0_copy", "out0", "j"), "out0", "i", "vthread")
    with pytest.raises(ScheduleError, match="GPU threads"):
        postprocess(matmul(2, 2), resolve("cpu"))
