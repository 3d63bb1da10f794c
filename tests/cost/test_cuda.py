"""The analytic prior: what it sees, and that its first choice is a kernel that one would write by hand."""

import math
import re

import numpy as np
import pytest

import rlsched
from rlsched.cost.analysis import Analysis
from rlsched.cost.counts.cuda import occupancy
from rlsched.schedule import bind
from rlsched.space.postprocs import postprocess
from tests.backends.cuda.compiled import compile_checked, needs_nvrtc
from tests.backends.cuda.emulator import SM_90
from tests.backends.cuda.schedules import LARGE_TILE, copy, guided


def first_choice(spec):
    artifact, kernels, _ = compile_checked(rlsched.tune(spec, target="cuda:sm_90", trials=0).schedule, SM_90)
    assert [kernel.stack_bytes for kernel in kernels] == [0] * len(kernels)
    assert math.prod(artifact.launches[0].grid) >= SM_90.multiprocessors
    assert not re.search(r"[^&]\bin0\[", artifact.source), "the large input is read one value at a time"
    return artifact


@needs_nvrtc
def test_a_large_matmul_has_register_tiles_fed_from_shared_memory():
    source = first_choice("matmul:m=4096,n=4096,k=4096").source
    assert int(re.search(r"float out0_acc\[(\d+)\]", source)[1]) >= 64
    assert all(text in source for text in ("copy_async<16>(in1_copy + ", "in0_copy[", "float4*)&out0["))


@needs_nvrtc
@pytest.mark.parametrize("spec", ["softmax:m=8192,n=1024", "layer_norm:m=8192,n=768"])
def test_a_row_operator_is_one_launch_with_shuffles(spec):
    artifact = first_choice(spec)
    assert len(artifact.launches) == 1
    assert all(text in artifact.source for text in ("__shfl_xor_sync", "float4*)&in0[", "float4*)&out0["))


@needs_nvrtc
def test_a_full_reduction_is_split_across_blocks():
    artifact = first_choice("norm:m=4096,n=4096")
    assert [math.prod(launch.grid) > 1 for launch in artifact.launches] == [True, False]


def test_occupancy_follows_shared_memory_and_registers():
    def of(**changes):
        schedule = guided("matmul:m=4096,n=4096,k=4096", **{**LARGE_TILE, **changes})
        return occupancy(schedule, *schedule.roots(), SM_90)

    small, large, deep = of(register_i=2, register_j=2, chunk_k=8), of(), of(chunk_k=64)
    assert small.registers < large.registers
    assert small.shared_bytes < large.shared_bytes < deep.shared_bytes
    assert small.resident > large.resident > deep.resident == 1
    assert large.queue == math.ceil(32 * 32 / SM_90.multiprocessors)


def test_strided_threads_look_different_and_slower():
    def of(blocks, threads):
        schedule = bind(bind(copy(1024, 1024), "out0", blocks, "block.x"), "out0", threads, "thread.x")
        return Analysis(postprocess(schedule, SM_90), SM_90)

    coalesced, strided = of("i", "j"), of("j", "i")
    assert coalesced.log_seconds < strided.log_seconds
    # Neighbouring threads use the whole of each 32-byte sector, and strided ones an eighth.
    assert ((np.array(coalesced.features) == 1) & (np.array(strided.features) == 1 / 8)).any()
