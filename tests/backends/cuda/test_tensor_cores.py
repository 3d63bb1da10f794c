"""Tensor cores without a device: in the emulator, by NVRTC's log, and against layouts transcribed by others."""

import dataclasses
import functools

import numpy as np
import pytest
from tensor_layouts import atoms_nv

from rlsched import backends
from rlsched.errors import ScheduleError
from rlsched.ir.expr import const
from rlsched.ir.rewrite import loads, substitute
from rlsched.lower import Store, lower, steps, walk
from rlsched.schedule import (
    Schedule,
    annotate,
    bind,
    reorder,
    reverse_inline,
    swizzle,
)
from rlsched.space import Space
from rlsched.space.postprocs import postprocess
from rlsched.targets import resolve
from rlsched.workloads.specs import parse_spec
from rlsched.workloads.suites import RACE
from tests.backends.cuda.compiled import compile_checked, needs_nvrtc
from tests.backends.cuda.emulator import SM_90, EmulationError, check, check_artifact, emulate
from tests.backends.cuda.fuzz import PRODUCTS, run_case
from tests.backends.cuda.schedules import assert_no_bank_conflict, guided, on_tensor_cores, tensor_core_cases

SM_80 = resolve("cuda:sm_80")
NARROW = "matmul:m=128,n=128,k=128,dtype=bfloat16"
INTEGERS = NARROW.replace("bfloat16", "int8")
OVERLAPPED = {"instruction": "wgmma", "warp_rows": 64, "warp_columns": 32, "chunk_k": 32, "pipeline": 3, "overlap": 2}


def by_hand(spec, core, rows=16, columns=8, depth=16):
    schedule = Schedule.of(parse_spec(spec))
    schedule = reverse_inline(schedule, "out0", "t0") if "t0" in schedule.nests else schedule
    return on_tensor_cores(schedule, "out0", core, rows, columns, depth)


@pytest.mark.parametrize("dtype", ["bfloat16", "tfloat32", "int8"])
def test_every_way_of_feeding_them_is_exact_on_small_integers(dtype):
    random = np.random.default_rng(0)
    for spec, choices in list(tensor_core_cases(dtype, SM_90))[:: 1 if dtype == "bfloat16" else 5]:
        schedule = guided(spec, **choices)
        a, b = (random.integers(-1, 2, buffer.shape) for buffer in schedule.workload.inputs)
        for (result,) in emulate(backends.build(schedule, SM_90), schedule.workload, [a, b]):
            assert np.array_equal(result, a @ (b.mT if "transposed" in spec else b)), (spec, choices)


@needs_nvrtc
@pytest.mark.parametrize("seed", range(len(PRODUCTS)))
def test_fuzzed(seed):
    run_case(seed, PRODUCTS)


@pytest.mark.parametrize(
    ("dtype", "core", "atom"),
    [
        ("bfloat16", "mma.bf16", atoms_nv.SM80_16x8x16_F32BF16BF16F32_TN),
        ("float16", "mma.f16", atoms_nv.SM80_16x8x16_F32F16F16F32_TN),
        ("tfloat32", "mma.tf32", atoms_nv.SM80_16x8x8_F32TF32TF32F32_TN),
        ("int8", "mma.s8", atoms_nv.SM80_16x8x32_S32S8S8S32_TN),
    ],
)
def test_each_thread_holds_the_elements_that_cutes_layouts_give_it(dtype, core, atom):
    depth = atom.shape_mnk[2]
    schedule = postprocess(by_hand(f"matmul:m=16,n=8,k={depth},dtype={dtype}", core, depth=depth), SM_90)
    (_, program), *_ = steps(schedule, SM_90)
    stores = [own for own in walk(program.kernels[0]) if isinstance(own, Store)]

    def at(load, **values):
        given = {var: const(values.get(var.name.split(".")[-1], 0)) for var in load.vars}
        return tuple(substitute(index, given).lo for index in load.indices)

    a, b = (loads([own.value]) for own in stores if own.place.buffer.name in ("out0.a", "out0.b"))
    for lane in range(32):
        for value in range(4 * len(a)):
            row, k = at(a[value % len(a)], lane=lane, w=value // len(a))
            assert row + 16 * k == atom.a_layout(lane, value)
        for value in range(2 * len(b)):
            k, column = at(b[value % len(b)], lane=lane, w=value // len(b))
            assert column + 8 * k == atom.b_layout(lane, value)
        for value in range(4):
            row, column = at(stores[-1].place, lane=lane, h=value // 2, e=value % 2)
            assert row + 16 * column == atom.c_layout(lane, value)


def test_ragged_operands_straight_from_global_memory_and_infinities_stay_in_their_rows():
    schedule = postprocess(by_hand("matmul:m=19,n=13,k=21,dtype=float16", "mma.f16"), SM_90)
    a, b = np.ones((19, 21)), np.ones((21, 13))
    a[3, 0], b[0, 12] = np.inf, np.inf
    for own in (schedule, guided("matmul:m=19,n=13,k=21,dtype=float16", instruction="wgmma")):
        (result,) = check(own, [a, b])
        assert np.isinf(result).sum() == 13 + 19 - 1 and (result[np.isfinite(result)] == 21).all()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("await_products<1>();", ""),
        ("await_products<0>();", ""),
        ("begin_products();", ""),
        ("await_copies<0>();", "await_copies<1>();"),
        ("index ^ (index >> 3 & mask)", "index"),
    ],
)
def test_the_emulator_catches_a_missing_wait_fence_or_swizzle(old, new):
    schedule = guided("matmul:m=128,n=32,k=192,dtype=bfloat16", warps_rows=2, **OVERLAPPED)
    artifact = backends.build(schedule, SM_90)
    assert old in artifact.source
    with pytest.raises(EmulationError):
        check_artifact(dataclasses.replace(artifact, source=artifact.source.replace(old, new)), schedule.workload)


@pytest.mark.parametrize(
    ("change", "target", "reason"),
    [
        (lambda: by_hand("matmul:m=32,n=32,k=32", "mma.bf16"), SM_90, "do not fit bfloat16"),
        (lambda: by_hand(NARROW, "mma.bf16", rows=8), SM_90, "multiple of 16"),
        (lambda: by_hand(NARROW, "mma.bf16", depth=8), SM_90, "must have 16 steps"),
        (lambda: bind(by_hand(NARROW, "mma.bf16"), "out0", "i.0", "thread.x"), SM_90, "thread.x is for"),
        (
            lambda: reorder(by_hand(INTEGERS, "mma.s8", depth=32), "out0", ["k.0", "j.0"]),
            SM_90,
            "just outside the tile",
        ),
        (lambda: annotate(by_hand(NARROW, "mma.bf16"), "out0", "j.1", "write_width", 4), SM_90, "write_width"),
        (lambda: by_hand(NARROW, "mma.bf16"), resolve("cuda:sm_75"), "lacks"),
        (lambda: by_hand(NARROW, "mma.bf16"), resolve("cpu"), "lacks"),
        (lambda: by_hand(NARROW, "mma.bf16", 128, 128), SM_90, "registers in each thread"),
        (lambda: by_hand(NARROW, "wgmma.bf16", 64), SM_90, "swizzled stage"),
        (lambda: guided(NARROW, **OVERLAPPED), SM_80, "lacks"),
        (lambda: annotate(guided(NARROW, **OVERLAPPED), "out0", "k.0", "pipeline", 2), SM_90, "3 or more"),
        (lambda: swizzle(by_hand(NARROW, "mma.bf16"), "out0"), SM_90, "in shared memory"),
    ],
)
def test_what_they_cannot_do_is_refused_with_the_reason(change, target, reason):
    with pytest.raises(ScheduleError, match=reason):
        postprocess(change(), target)


@functools.cache
def first_choice(name, arch):
    return Space(parse_spec(f"{RACE[name]},dtype=bfloat16"), resolve(f"cuda:{arch}")).default.schedule


RACED = [name for name in RACE if name not in ("decode", "depthwise", "softmax", "layer_norm", "norm")]


@needs_nvrtc
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", RACED)
def test_the_rules_defaults_use_them_and_neither_spill_nor_serialise(name, arch):
    compiled = compile_checked(first_choice(name, arch), resolve(f"cuda:{arch}"), exact=False)
    assert "mma" in compiled.artifact.source and "Performance Loss" not in compiled.log
    assert not any(kernel.stack_bytes for kernel in compiled.kernels)


@pytest.mark.parametrize("name", ["matmul_large", "linear_gelu", "scores", "conv_relu", "conv_residual"])
def test_the_eight_rows_of_each_ldmatrix_lie_in_distinct_banks(name):
    assert_no_bank_conflict(lower(first_choice(name, "sm_80"), SM_80))


@pytest.mark.parametrize("group", [32, 64])
def test_int8_activations_by_int4_weights_use_the_integer_instruction(group):
    spec = f"quantized_linear:m=24,n=40,k=128,bits=4,group={group},dynamic=1,dtype=bfloat16"
    schedule = Space(parse_spec(spec), SM_80).default.schedule
    assert [nest.tensor_core.depth for nest in schedule.nests.values() if nest.tensor_core] == [32]
    check(schedule, target=SM_80)


def test_col2im_feeds_them_no_zeros():
    spec = "conv_transpose2d:n=1,h=5,w=6,ci=32,co=16,kernel=3,stride=2,padding=1,output_padding=1,dtype=float16"
    schedule = Space(parse_spec(spec), SM_80).default.schedule
    assert [nest.stage.points for nest in schedule.nests.values() if nest.tensor_core] == [5 * 6 * 32 * 16 * 9]
    check(schedule, target=SM_80)
