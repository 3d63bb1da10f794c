"""The CPU's decisions: which there are, and that every combination of their options is valid."""

import dataclasses
import random

import pytest
import torch

from rlsched import backends
from rlsched.cost.analysis import Analysis
from rlsched.schedule import Schedule
from rlsched.space import Space
from rlsched.space.rules.cpu_marking import job_counts
from rlsched.targets import resolve
from rlsched.workloads.specs import parse_spec
from rlsched.workloads.suites import suite, unseen
from rlsched.workloads.tracing import trace
from tests.backends.cpu.harness import HOST, check

TARGET = dataclasses.replace(resolve("cpu:avx2"), threads=4)
CONVOLUTION = "conv2d:n=1,h=28,w=28,ci=32,co=64,kernel=3,padding=1"


def space_of(spec, target=TARGET):
    return Space(parse_spec(spec), target)


@pytest.mark.parametrize(("isa", "threads"), [("avx2", 4), ("avx512", 1), ("neon", 64)])
def test_the_verifier_accepts_whatever_is_chosen(isa, threads):
    """The mask relies on this, and completes no option."""
    draws, picks = random.Random(isa), [lambda options: options[0], lambda options: options[-1]]
    for spec in [*draws.sample(suite("all").train, 30), *draws.sample(suite("gpu").train, 10), *unseen()[:12]]:
        space = space_of(spec, dataclasses.replace(resolve(f"cpu:{isa}"), threads=threads))
        assert space.rejects_nothing
        for pick in [*picks, *[draws.choice] * 4]:
            candidate = space.draw(pick)
            for _, position, value in draws.sample(found := space.mutations(candidate), min(2, len(found))):
                assert space.vary(candidate, position, value, True).reason is None, (spec, candidate.choices)
            assert candidate.reason is None, (spec, candidate.choices)


@pytest.mark.parametrize(
    ("spec", "detail"),
    [
        ("softmax:m=512,n=512", "inline"),
        ("linear_relu:m=64,n=256,k=256", "epilogue"),
        (CONVOLUTION, "innermost"),
        ("matmul:m=1024,n=1024,k=256", "outermost"),
        ("matmul:m=256,n=256,k=256", "vector_axis"),
        ("softmax:m=512,n=512", "parallel"),
        ("softmax:m=512,n=512", "unroll"),
        ("matmul:m=256,n=256,k=256", "prefetch"),
    ],
)
def test_each_option_of_a_decision_is_a_mutation_away_and_gives_another_schedule(spec, detail):
    parent = (space := space_of(spec)).default
    at = next(n for n, decision in enumerate(parent.decisions) if decision.key.endswith(f".{detail}"))
    values = [value for _, position, value in space.mutations(parent) if position == at]
    assert {*values, parent.decisions[at].value} == set(parent.decisions[at].options)
    assert (
        len({parent.schedule, *(space.vary(parent, at, value, True).schedule for value in values)}) == len(values) + 1
    )


@pytest.mark.parametrize(("cap", "counts"), [(1, [1]), (4, [1, 4]), (5, [1, 4, 5]), (64, [1, 4, 32])])
def test_jobs_come_from_the_leading_spatial_loops_up_to_a_cap(cap, counts):
    schedule = Schedule.of(parse_spec("matmul:m=4,n=8,k=512"))
    assert job_counts(schedule, schedule.nest("out0"), cap) == counts


def test_a_prefetch_reaches_the_generated_code():
    space = space_of("matmul:m=256,n=256,k=256")
    without, near = (backends.build(space.complete({"out0.prefetch": n}).schedule, TARGET).source for n in (0, 4))
    assert near.count("call void @llvm.prefetch") > without.count("call void @llvm.prefetch")


@pytest.mark.parametrize("filters", [17, 40, 96])
def test_a_grouped_filter_is_packed_so_that_its_lanes_are_adjacent(filters):
    x, w = torch.randn(1, 15, 9), torch.randn(3 * filters, 5, 2)
    workload = trace(lambda x, w: torch.conv1d(x, w, groups=3), (x, w), constants=(1,)).workload
    space, work = Space(workload, HOST), next(stage for stage in workload.stages if stage.reducer)
    choices = {f"{work.name}.vector_axis": work.axes[2].name, f"{work.name}.vector_width": 2 * HOST.lanes}
    schedule = space.complete(choices).schedule
    (counts,) = (own for own in Analysis(schedule, HOST).counts if own.nest.stage.reducer)
    assert schedule.folded() and counts.tile.vector == work.axes[2].name and not counts.tile.strided
    check(schedule, instrumented=True)
