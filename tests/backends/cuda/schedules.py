"""Small GPU schedules that several test files share."""

import itertools

from rlsched.ir.expr import const
from rlsched.ir.rewrite import substitute
from rlsched.ir.workload import Graph
from rlsched.lower import walk
from rlsched.schedule import Schedule, bind, cache_read, compute_at, reorder, split, tensorize, unroll, vectorize
from rlsched.space import Space
from rlsched.targets.tensor_cores import TENSOR_CORES
from rlsched.workloads.specs import parse_spec
from tests.backends.cuda.emulator import SM_90

LARGE_TILE = {"register_i": 8, "register_j": 8, "threads_i": 16, "threads_j": 16, "chunk_k": 32, "pipeline": 1}


def guided(spec, target=SM_90, **choices):
    """The rules' schedule, where `threads_i=8` stands for the decision `out0.threads.i`."""
    wanted = {f"out0.{'.'.join(key.rsplit('_', 1))}": value for key, value in choices.items()}
    candidate = Space(parse_spec(spec), target).complete(wanted)
    assert candidate.reason is None
    assert wanted.items() <= candidate.choices.items()
    return candidate.schedule


def tensor_core_cases(dtype, target):
    """Specs and choices: each instruction, with rows of 32 to 128 bytes along the depth or across it, and tails."""
    depth = TENSOR_CORES[next(name for name, own in TENSOR_CORES.items() if own.a == dtype)].depth
    tiles = {
        "mma": [(16, 16, 1, 0), (32, 48, 2, 1), (64, 64, 4, 1)],
        "wgmma": [(64, 16, 1, 0), (128, 96, 2, 1), (64, 128, 4, 2)],
    }
    for family in ["mma", "wgmma"][: 1 + (target.capability == 90)]:
        for (rows, columns, steps, overlap), transposed in itertools.product(tiles[family], ("", ",transposed=1")):
            choices = {"instruction": family, "warp_rows": rows, "warp_columns": columns, "chunk_k": steps * depth}
            choices |= {"pipeline": 3, "overlap": min(overlap, 1) if dtype == "tfloat32" else overlap}
            yield f"batch_matmul:b=1,m=72,n=136,k={12 * depth + 16}{transposed},dtype={dtype}", choices


def on_tensor_cores(schedule, stage, core, rows=16, columns=8, depth=16):
    """One warp for each tile, with operands straight from global memory."""
    for loop, size in (("i", rows), ("j", columns), ("k", depth)):
        schedule = split(schedule, stage, loop, (None, size))
    schedule = reorder(schedule, stage, ["i.0", "j.0", "k.0", "k.1", "i.1", "j.1"])
    schedule = vectorize(unroll(unroll(schedule, stage, "k.1"), stage, "i.1"), stage, "j.1")
    return tensorize(schedule, stage, core)


def assert_no_bank_conflict(program):
    """The eight rows of each ldmatrix must lie in distinct banks."""
    rows = [
        own.places[1] for body in program.kernels for own in walk(body) if getattr(own, "helper", "") == "load_matrices"
    ]
    assert rows
    for load in rows:
        row = dict(program.swizzled).get(load.buffer.name, 16)
        for first in range(0, 32, 8):
            values = [
                {var: const(first + n if var.name == "warp.lane" else var.hi) for var in load.vars} for n in range(8)
            ]
            places = [substitute(load.indices[0], own).lo * load.buffer.itemsize for own in values]
            assert len({(place ^ (place >> 3 & (row - 16))) // 16 % 8 for place in places}) == 8


def copy(*shape):
    g = Graph()
    return Schedule.of(g.workload(g.input(shape)))


def reversal(n, threads):
    """One block reverses n values through shared memory, so each thread reads what another wrote."""
    g = Graph()
    x = g.input((n,))
    schedule = Schedule.of(g.workload(g.compute((n,), lambda i: x[n - 1 - i])))
    schedule = split(split(schedule, "out0", "i", (1, None)), "out0", "i.1", (None, threads))
    schedule = bind(bind(schedule, "out0", "i.0", "block.x"), "out0", "i.1.1", "thread.x")
    schedule = compute_at(cache_read(schedule, "out0", "in0"), "in0_copy", "out0", "i.0", "shared")
    return bind(split(schedule, "in0_copy", "i", (None, threads)), "in0_copy", "i.1", "thread.x")


def row_reduction(reducer, m, n, across, rows=1, width=1):
    """Of each row of (m, n), with `across` threads along a row and `rows` rows in a block."""
    g = Graph()
    x = g.input((m, n))
    outputs = g.reduce_tuple(reducer, (m,), (n,), lambda i, k: [x[i, k], k] if reducer == "argmax" else [x[i, k]])
    schedule = split(Schedule.of(g.workload(*outputs)), "out0", "i", (None, rows))
    schedule = reorder(split(schedule, "out0", "k", (None, across, width)), "out0", ["k.1", "k.0"])
    for loop, axis in [("i.0", "block.x"), ("i.1", "thread.y"), ("k.1", "thread.x")]:
        schedule = bind(schedule, "out0", loop, axis)
    return vectorize(schedule, "out0", "k.2")
