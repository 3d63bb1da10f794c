"""Blocked attention on tensor cores, in the emulator and by NVRTC's log."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rlsched import backends
from rlsched.errors import ScheduleError
from rlsched.ir.expr import select
from rlsched.ir.workload import Graph
from rlsched.lower import For, lower, walk
from rlsched.schedule import Schedule, compute_at, replay, split, tensorize
from rlsched.space import Space
from rlsched.space.postprocs import postprocess
from rlsched.targets import resolve
from rlsched.workloads.specs import parse_spec
from rlsched.workloads.tracing import trace
from tests.backends.cuda.compiled import compile_checked, needs_nvrtc
from tests.backends.cuda.emulator import SM_90, check, random_inputs
from tests.backends.cuda.schedules import assert_no_bank_conflict, on_tensor_cores

SM_80 = resolve("cuda:sm_80")


def blocked(workload, target=SM_90, **choices):
    """A choice such as `warps_rows=2` holds for both passes."""
    space = Space(workload, target)
    wanted = {
        own.key: choices.get(own.key.partition(".")[2].replace(".", "_"), own.value) for own in space.default.decisions
    }
    candidate = space.complete(wanted)
    assert not candidate.reason and sum(bool(nest.tensor_core) for nest in candidate.schedule.nests.values()) == 3
    return candidate.schedule


@pytest.mark.parametrize(
    ("options", "choices"),
    [
        ("b=2,seq=70,dim=40,dtype=bfloat16", {"warps_rows": 2, "chunk_keys": 32, "pipeline": 3}),
        ("b=1,seq=150,dim=16,causal=1,dtype=float16", {"warps_rows": 2, "warp_rows": 32, "chunk_keys": 32}),
        ("b=1,seq=9,keys=130,dim=136,dtype=bfloat16", {"pipeline": 0}),
        ("b=1..2,seq=1..100,dim=32,causal=1,dtype=bfloat16", {"warps_rows": 4, "chunk_keys": 32}),
    ],
)
def test_it_is_two_launches_and_agrees_with_the_whole(options, choices):
    schedule = blocked(workload := parse_spec(f"attention:{options}"), **choices)
    assert len(schedule.roots()) == 2 and replay(workload, schedule.trace) == schedule
    check(schedule)


def test_grouped_heads_of_one_tensor_with_a_mask_that_hides_a_whole_row():
    def attend(x, mask):
        q, k, v = x.transpose(1, 2).split([4, 2, 2], 1)
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2).contiguous()

    x, mask = torch.randn(1, 40, 8, 16).bfloat16(), torch.rand(40, 40) > 0.5
    mask[3] = False
    workload = trace(attend, (x, mask)).workload
    (result,) = check(blocked(workload, chunk_keys=32), [x.float().numpy(), mask.numpy()])
    assert not result[0, 3].any() and result[0, 4].any()


def test_operands_that_other_stages_compute():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q.bfloat16(), F.rms_norm(k, (16,)), v.tanh(), is_causal=True).relu()

    q = torch.randn(2, 20, 16)
    check(blocked(trace(attend, (q, q.bfloat16(), q.bfloat16() + 1)).workload))


def test_huge_logits_stay_finite_and_a_nan_stays_in_its_row():
    q, k, v = random_inputs(workload := parse_spec("attention:b=1,seq=40,dim=16,dtype=bfloat16"))
    q[0, 5] *= 1000
    q[0, 7, 0], q[0, 9, 0] = math.nan, math.inf
    (result,) = check(blocked(workload), [q, k, v])
    assert np.flatnonzero(np.isnan(result[0].astype(float)).any(1)).tolist() == [7, 9]


def test_its_memory_grows_with_the_length_and_causal_loops_stop_at_the_diagonal():
    def built(causal):
        schedule = Space(parse_spec(f"attention:b=8,seq=8192,dim=64,causal={causal},dtype=bfloat16"), SM_80).default
        loops = [own for body in lower(schedule.schedule, SM_80).kernels for own in walk(body) if isinstance(own, For)]
        return backends.build(schedule.schedule, SM_80), [own.extent for own in loops if own.var.name == "k.0"]

    (artifact, whole), (_, causal) = built(0), built(1)
    assert sum(artifact.scratch) == 2 * 4 * 8 * 8192
    assert len(whole) == len(causal) == 2 and all(own.vars for own in causal) and not any(own.vars for own in whole)


@needs_nvrtc
@pytest.mark.parametrize("target", [SM_80, SM_90], ids=str)
def test_the_default_neither_spills_nor_shares_banks(target):
    schedule = blocked(parse_spec("attention:b=32,seq=2048,dim=128,causal=1,dtype=bfloat16"), target)
    compiled = compile_checked(schedule, target)
    assert "cp.async" in compiled.artifact.source and not any(kernel.stack_bytes for kernel in compiled.kernels)
    assert_no_bank_conflict(lower(schedule, target))


@pytest.mark.parametrize(
    ("options", "arch"),
    [("seq=64", "sm_90"), ("seq=64,dtype=float16", "sm_75"), ("seq=1,keys=64,dtype=float16", "sm_90")],
)
def test_it_is_not_offered_without_tensor_cores_to_fill(options, arch):
    space = Space(parse_spec(f"attention:b=2,dim=32,{options}"), resolve(f"cuda:{arch}"))
    assert not [key for key in space.default.choices if key.endswith("two_passes")]


def test_a_triangular_sum_and_a_tile_in_one_threads_memory_are_refused():
    g = Graph()
    a, b = g.input((32, 32), "float16"), g.input((32, 32), "float16")
    triangle = g.reduce("sum", (32, 32), (32,), lambda i, j, k: select(k <= i, a[i, k] * b[k, j], 0.0))
    with pytest.raises(ScheduleError, match="stops at a diagonal"):
        postprocess(on_tensor_cores(Schedule.of(g.workload(triangle)), "out0", "mma.f16"), SM_90)
    schedule = split(Schedule.of(parse_spec("matmul:m=32,n=32,k=32,dtype=float16")), "out0", "i", (None, 16))
    with pytest.raises(ScheduleError, match='the scope "shared"'):
        tensorize(compute_at(schedule, "t0", "out0", "i.0"), "t0", "mma.f16")
