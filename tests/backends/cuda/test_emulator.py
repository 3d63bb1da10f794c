"""The emulator must catch each kind of fault that it is trusted to catch."""

from dataclasses import replace

import pytest

from rlsched import backends
from tests.backends.cuda.emulator import SM_90, EmulationError, check_artifact
from tests.backends.cuda.schedules import guided, reversal, row_reduction


def run_edited(schedule, old, new, occurrence=0):
    artifact = backends.build(schedule, SM_90)
    parts = artifact.source.split(old)
    assert len(parts) > occurrence + 1
    source = old.join(parts[: occurrence + 1]) + new + old.join(parts[occurrence + 1 :])
    check_artifact(replace(artifact, source=source), schedule.workload)


@pytest.mark.parametrize(
    ("old", "new", "report"),
    [
        ("__syncthreads();", "", "wrong result"),
        ("__syncthreads();", "if (tx != 5) __syncthreads();", "divergent barrier"),
        ("__syncthreads();", "if (tx < 32) __syncthreads();\nelse __syncthreads();", "divergent barrier"),
        ("__syncthreads();", "__syncthreads(); out0[tx + 1] = 0;", "heap-buffer-overflow"),
        ("__syncthreads();", "__syncthreads(); in0_copy[tx + 9000] = 0;", "out of bounds"),
        ("__syncthreads();", "__syncthreads(); out0[0] = ((const float4*)&in0[1])->x;", "misaligned"),
        ("__syncthreads();", "__syncthreads(); ((float*)in0)[0] = 1;", "changed an input"),
        ("__syncthreads();", "__syncthreads(); if (tx == 63) return;", "wrong result.* is nan"),
        ("in0_copy[tx] =", "if (tx != 7) in0_copy[tx] =", "wrong result.* is nan"),
    ],
)
def test_catches(old, new, report):
    with pytest.raises(EmulationError, match=report):
        run_edited(reversal(64, 64), old, new)


def test_runs_the_unedited_kernel():
    run_edited(reversal(64, 64), "__syncthreads();", "__syncthreads();")


@pytest.mark.parametrize("pipeline", [0, 1])
@pytest.mark.parametrize("barrier", [0, 1])
def test_catches_each_barrier_removed_from_a_matmul(pipeline, barrier):
    schedule = guided("matmul:m=16,n=16,k=64", pipeline=pipeline)
    with pytest.raises(EmulationError, match="wrong result"):
        run_edited(schedule, "__syncthreads();", "", barrier)


@pytest.mark.parametrize(
    ("old", "new"), [("await_copies<1>();", "await_copies<2>();"), ("__syncthreads();", ""), ("commit_copies();", "")]
)
def test_catches_a_read_before_its_asynchronous_copy_is_awaited(old, new):
    schedule = guided("matmul:m=16,n=16,k=64", pipeline=3)
    with pytest.raises(EmulationError, match=r"wrong result|never awaited"):
        run_edited(schedule, old, new)


def test_catches_a_race_that_only_the_reverse_order_shows():
    read = "= in0_copy[-tx + 63];"
    with pytest.raises(EmulationError, match="reverse order"):
        run_edited(reversal(64, 64), read, f"{read} out0[0] = in0[tx];")  # Right only if thread 63 runs last.


def test_catches_a_shuffle_that_names_absent_lanes():
    with pytest.raises(EmulationError, match="divergent shuffle"):
        run_edited(row_reduction("sum", 3, 8, across=8, rows=3), "0xffffffu", "0xffffffffu")
