"""Timing a CPU kernel with its constants in main memory."""

import dataclasses
import math
import time

import pytest
import torch

from rlsched import Error, Runner, backends
from rlsched.backends.cpu.eviction import can_evict
from rlsched.graph import compiling, kernels
from rlsched.measure.runner import RunService
from rlsched.measure.timers import ColdRun, CpuTimer
from rlsched.space import Space
from rlsched.targets import resolve
from rlsched.workloads.specs import parse_spec

CPU = resolve("cpu:threads=1")
needs_x86 = pytest.mark.skipif(not can_evict(CPU), reason="only x86 evicts")


def test_an_eviction_comes_before_each_part_and_is_not_timed(monkeypatch):
    events, timer = [], CpuTimer(CPU)
    seconds = {"evict": 1e-3, "small": 1e-5, "large": 2e-5}
    monkeypatch.setattr(time, "perf_counter", lambda: sum(map(seconds.get, events)))
    small, large, evict = (lambda name=name: events.append(name) for name in ("small", "large", "evict"))
    assert timer.warm(ColdRun([small, large], evict)) == pytest.approx(3e-5)
    assert events == ["evict", "small", "evict", "large"] * (len(events) // 4)


@needs_x86
def test_the_packed_copy_and_its_source_are_evicted():
    workload, evicted = parse_spec("linear:m=1..8,n=64,k=32"), set()
    service = RunService(CPU, True, None, None, None)
    evict = service.evictor
    service.evictor = lambda blocks: (evicted.update(own.nbytes for own in blocks), evict(blocks))
    service.prepare(workload)
    service.place()
    artifact = backends.build(Space(workload, CPU).default.schedule, CPU)
    assert service.measure(artifact, math.inf) > 0
    assert evicted == {*artifact.folded, service.bench.constants[0].nbytes} and len(evicted) == 2


def test_other_cpus_refuse():
    with pytest.raises(Error, match="flush_cache is for GPUs and x86"):
        Runner(flush_cache=True).validate_target(resolve("cpu:neon"))


@needs_x86
@pytest.mark.parametrize(("cache_bytes", "is_cold"), [(16 << 10, True), (1 << 20, False)])
def test_a_model_is_tuned_cold_if_its_weights_outgrow_the_cache(monkeypatch, cache_bytes, is_cold):
    flushes, search = [], kernels._search
    target = dataclasses.replace(CPU, caches=(*CPU.caches[:2], cache_bytes))
    monkeypatch.setattr(compiling, "target_for", lambda *_: target)
    monkeypatch.setattr(kernels, "_search", lambda *given: (flushes.append(given[2].flush_cache), search(*given)))
    torch.compiler.reset()
    model, x = torch.nn.Linear(64, 64), torch.randn(4, 64)
    fast = torch.compile(model, backend="rlsched", options={"trials": 2})
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(fast(x), model(x))
    assert flushes == [is_cold]
