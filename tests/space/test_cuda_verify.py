"""Each limit of the GPU verifier accepts a schedule at it, and rejects one just over."""

from dataclasses import replace

import pytest

from rlsched import backends
from rlsched.errors import ScheduleError
from rlsched.ir.expr import const
from rlsched.lower import For, map_statements
from rlsched.schedule import Schedule, annotate, bind, cache_read, compute_at, parallel, split, unroll, vectorize
from rlsched.space.postprocs.verify import verify_cuda
from rlsched.targets import resolve
from rlsched.workloads.specs import parse_spec
from tests.backends.cuda.emulator import SM_90
from tests.backends.cuda.schedules import copy, reversal


def bound(*axes):
    def make(*shape):
        schedule = copy(*shape)
        for loop, axis in zip("ij", axes, strict=False):
            schedule = bind(schedule, "out0", loop, axis)
        return schedule

    return make


def staged(n, scope="local"):
    return compute_at(cache_read(bound("block.x")(2, n), "out0", "in0"), "in0_copy", "out0", "i", scope)


def prefetched(n):
    schedule = compute_at(cache_read(copy(2, n), "out0", "in0"), "in0_copy", "out0", "i", "shared")
    return annotate(schedule, "out0", "i", "pipeline", 1)


def sized_by_a_pass(threads):
    def resize(loop):
        return (loop._replace(extent=const(threads)) if isinstance(loop, For) else loop,)

    return [(3, lambda program: program.mapped(lambda body: map_statements(body, resize)))]


@pytest.mark.parametrize(
    ("make", "limit", "reason"),
    [
        (bound("thread.x"), 1024, "threads in a block"),
        (bound("thread.y"), 1024, "threads in a block"),
        (lambda n: bound("thread.y", "thread.x")(n, 32), 32, "threads in a block"),
        (bound("thread.z"), 64, "along thread.z"),
        (bound("block.x"), 2**31 - 1, "along block.x"),
        (bound("block.y"), 65535, "along block.y"),
        (bound("block.z"), 65535, "along block.z"),
        (lambda n: staged(n, "shared"), (227 << 10) // 4, "shared memory"),
        (staged, (16 << 10) // 4, "local memory"),
        (prefetched, 255, "registers in each thread for double buffering"),
        (bound("vthread"), 8, "virtual threads"),
        (lambda n: vectorize(copy(n), "out0", "i"), 4, "bytes in a vector"),
        (lambda n: unroll(copy(n), "out0", "i"), 4096, "unrolled copies"),
    ],
)
def test_limit(make, limit, reason):
    schedule = make(limit)
    assert verify_cuda(schedule, SM_90) is schedule
    with pytest.raises(ScheduleError, match=reason):
        verify_cuda(make(limit + 1), SM_90)


def test_the_shared_limit_is_the_architectures():
    verify_cuda(staged(16384, "shared"), resolve("cuda:sm_75"))
    with pytest.raises(ScheduleError, match=r"65552 bytes of shared memory.*65536"):
        verify_cuda(staged(16385, "shared"), resolve("cuda:sm_75"))


def test_a_blocks_own_axis_limit():
    with pytest.raises(ScheduleError, match=r"along thread\.x"):
        verify_cuda(reversal(64, 64), replace(SM_90, max_block=(63, 1, 1)))


def test_a_large_batch_cannot_take_block_y():
    schedule = Schedule.of(parse_spec("batch_matmul:b=65536,m=2,n=2,k=2"))
    with pytest.raises(ScheduleError, match=r"65536 along block\.y"):
        verify_cuda(bind(schedule, "out0", "i", "block.y"), SM_90)


@pytest.mark.parametrize("threads", [16, 64])
def test_stages_of_a_kernel_must_have_the_same_threads(threads):
    schedule = bind(split(staged(64, "shared"), "out0", "j", (None, 32)), "out0", "j.1", "thread.x")
    schedule = bind(split(schedule, "in0_copy", "j", (None, threads)), "in0_copy", "j.1", "thread.x")
    with pytest.raises(ScheduleError, match="bind them alike"):
        verify_cuda(schedule, SM_90)


def test_a_launch_that_a_pass_has_changed_is_verified_again():
    schedule = bound("thread.x")(8)
    assert backends.build(schedule, SM_90, sized_by_a_pass(1024)).launches[0].block == (1024, 1, 1)
    with pytest.raises(ScheduleError, match="1025 threads in a block"):
        backends.build(schedule, SM_90, sized_by_a_pass(1025))


def test_cpu_threads_are_rejected():
    with pytest.raises(ScheduleError, match="CPU threads"):
        verify_cuda(parallel(copy(8), "out0", "i"), SM_90)
