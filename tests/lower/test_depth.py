"""Long chains of stages either build or are refused; none overflows Python's stack."""

import gc
import random

import pytest

from rlsched.errors import ScheduleError
from rlsched.ir.expr import call
from rlsched.ir.workload import Graph
from rlsched.lower import lower
from rlsched.schedule import Schedule, compute_at, inline, placement, reverse_inline
from rlsched.space import Space
from rlsched.space.rules import rewriting
from rlsched.workloads.specs import parse_spec
from tests.backends.cpu.harness import HOST, check


def chain(length, operations=1):
    """A reduction, then elementwise stages."""
    graph = Graph()
    x = graph.input((3, 2))
    last = graph.reduce("sum", (3,), (2,), lambda i, k: x[i, k])

    def step(i):
        value = last[i]
        for n in range(operations):
            value = call("max", value, x[i, n % 2])
        return value

    for _ in range(length):
        last = graph.compute((3,), step)
    return Schedule.of(graph.workload(last))


@pytest.mark.parametrize(
    ("operations", "deepen", "reason"),
    [
        (20, lambda s, n: inline(s, f"t{n}"), "operations deep"),
        (20, lambda s, n: reverse_inline(s, f"t{n}", f"t{n - 1}"), "operations deep"),
        (1, lambda s, n: compute_at(s, f"t{40 - n}", f"t{41 - n}" if n > 1 else "out0", "i"), "32 loops"),
    ],
    ids=["inline", "reverse_inline", "compute_at"],
)
def test_the_deepest_legal_schedule_builds(operations, deepen, reason):
    schedule = chain(40 if operations == 1 else 12, operations)
    with pytest.raises(ScheduleError, match=reason):
        for number in range(1, 40):
            schedule = deepen(schedule, number)
    check(schedule)


def test_hundreds_of_stages_attached_at_one_loop():
    schedule = chain(520)
    for number in reversed(range(8, 520)):
        schedule = compute_at(schedule, f"t{number}", "out0", "i")
    check(schedule)
    with pytest.raises(ScheduleError, match="more than 512 stages"):
        compute_at(schedule, "t7", "out0", "i")


def test_the_collector_does_not_run_again_and_again_while_many_stages_are_lowered():
    schedule, generations = chain(300, 8), []

    def watch(phase, info):
        generations.append(info["generation"])

    gc.callbacks.append(watch)
    try:
        lower(schedule, HOST)
    finally:
        gc.callbacks.remove(watch)
    assert len(generations) <= 4 and gc.isenabled()


def test_the_rules_offer_no_place_that_nests_too_deep(monkeypatch):
    """A product is placed at the limit, and its packed input would be further in."""
    monkeypatch.setattr(placement, "MAX_LOOPS_AROUND", 2)
    monkeypatch.setattr(rewriting, "_BLOCKS", ())
    space, pick = Space(parse_spec("attention:b=2,seq=256,dim=128"), HOST), random.Random(0).choice
    drawn = [space.draw(pick) for _ in range(300)]
    assert not any(candidate.reason for candidate in drawn)
    nests = [(own.schedule, nest) for own in drawn for nest in own.schedule.nests.values() if nest.host]
    assert any(schedule.nests[nest.host].host for schedule, nest in nests)
