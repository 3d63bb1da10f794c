"""Random schedules at awkward sizes, each compiled by NVRTC and run in the emulator.

    python -m tests.backends.cuda.fuzz --count N [--seed S] [--tensor-cores]

Case n of a run uses seed S + n, so `--count 1` with that seed repeats it.
"""

import argparse
import collections
import contextlib
import functools
import multiprocessing
import os
import random
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from rlsched.backends.cuda.nvrtc import compile_source
from rlsched.errors import Error, ScheduleError
from rlsched.ir.expr import call, cast, lookup, select
from rlsched.ir.workload import GeneratedGraph
from rlsched.schedule import replay
from rlsched.schedule.trace import PRIMITIVES, format_trace
from rlsched.space import Space, Topic
from rlsched.space.free import offers
from rlsched.space.postprocs import postprocess
from rlsched.targets import resolve
from rlsched.workloads.specs import parse_spec
from tests.backends.cpu.random_workloads import with_ranges
from tests.backends.cuda.compiled import ARCHS, compile_checked
from tests.backends.cuda.emulator import check_artifact, random_inputs, runtime

_FREE_SHARE = 0.3
# Free walks unroll without sense, and both compilers are slow over thousands of copies.
_FREE_UNROLLED = 256
_HANG_SECONDS = 120
_FORK = multiprocessing.get_context("fork")

# The sizes that each letter of a form stands for.
_SIZES = {
    "T": (1, 2, 3),
    "S": (1, 2, 3, 4, 5, 7, 8, 12),
    "H": (3, 4, 5, 7, 8, 9, 13),
    "M": (1, 2, 3, 5, 8, 12, 17, 31, 32, 33, 36, 64, 67, 100, 132),
    "K": (1, 2, 3, 4, 7, 16, 20, 33, 64, 70, 131, 260),
    "L": (1, 2, 3, 7, 26, 32, 33, 100, 128, 257, 1009, 1028, 4099, 8200),
    "B": (0, 1),
    "D": (1, 2),
    "Q": (4, 8),
    "G": (0, 16, 32),
    "W": (8, 16, 24, 40, 64, 67, 96, 128, 136, 200, 264),
    "C": (3, 8, 16, 24, 32, 40, 64, 72),
    "R": (16, 32, 48, 61, 64, 72, 128, 200, 256, 384),
    "F": ("bfloat16", "float16", "tfloat32"),
    "P": ("bfloat16", "float16"),
    "N": ("bfloat16", "float16", "tfloat32", "int8"),
    "A": ("none", "relu", "gelu", "silu", "sigmoid", "tanh"),
}
FORMS = {
    "matmul": "m=M,n=M,k=K",
    "batch_matmul": "b=T,m=M,n=M,k=K,transposed=B",
    "linear": "m=M,n=M,k=K,bias=B,activation=A",
    "linear_relu": "m=M,n=M,k=K",
    "quantized_linear": "m=M,n=M,k=64,bits=Q,group=G,dynamic=B,bias=B",
    "mlp": "m=M,n=M,k=K,activation=A",
    "gated": "m=M,n=K,activation=A",
    "transpose": "b=T,m=M,n=K",
    "column_sum": "m=L,n=M",
    "row_sum": "m=M,n=L",
    "softmax": "b=T,m=S,n=L",
    "layer_norm": "m=M,n=L,residual=B",
    "group_norm": "n=D,h=H,w=H,c=6,groups=T,activation=A",
    "norm": "m=M,n=L",
    "rms_norm": "m=S,n=L",
    "matrix_norms": "b=S,m=M,n=K",
    "attention": "b=T,seq=M,dim=S,causal=B",
    "head_scores": "b=T,seq=H,heads=T,dim=K",
    "conv1d": "n=T,w=M,ci=S,co=S,kernel=T,stride=T,padding=D,dilation=D,channels_last=B",
    "conv2d": "n=D,h=H,w=H,ci=S,co=S,kernel=T,stride=D,padding=B,bias=B,scale_shift=B,residual=B,activation=A,"
    "channels_last=B",
    "conv3d": "n=1,d=3,h=H,w=H,ci=4,co=6,kernel=T,padding=B,groups=D,channels_last=B",
    "depthwise_conv2d": "n=D,h=H,w=H,c=S,kernel=T,stride=D,padding=B,channels_last=B",
    "conv_transpose2d": "n=1,h=H,w=H,ci=S,co=S,kernel=T,stride=D,padding=B,channels_last=B",
    "capsule_conv2d": "n=1,h=3,w=H,ci=T,co=T,kernel=T,padding=B,capsule=D",
    "max_pool2d": "n=D,h=H,w=H,c=S,kernel=3,stride=T,padding=B",
    "avg_pool2d": "n=D,h=H,w=H,c=S,kernel=T,stride=T",
}
PRODUCT_FORMS = {
    "matmul": "m=W,n=W,k=R,dtype=N",
    "batch_matmul": "b=T,m=W,n=W,k=R,transposed=B,dtype=N",
    "linear": "m=M,n=W,k=R,bias=B,activation=A,dtype=F",
    "quantized_linear": "m=M,n=W,k=128,bits=Q,group=G,dynamic=B,bias=B,dtype=bfloat16",
    "attention": "b=T,seq=W,dim=C,causal=B,dtype=F",
    "attention of other keys": "b=T,seq=W,keys=W,dim=W,causal=B,dtype=P",
    "conv1d": "n=T,w=M,ci=C,co=C,kernel=T,stride=D,padding=D,dilation=D,channels_last=B,dtype=N",
    "conv2d": "n=T,h=H,w=H,ci=C,co=C,kernel=T,stride=D,padding=B,bias=B,residual=B,channels_last=B,dtype=F",
    "conv3d": "n=1,d=3,h=H,w=H,ci=32,co=16,kernel=T,padding=B,groups=D,channels_last=B,dtype=F",
    "conv_transpose2d": "n=1,h=H,w=H,ci=C,co=C,kernel=T,stride=D,padding=B,channels_last=B,dtype=F",
}


def _argmax(g, m, n):
    x = g.input((m, n))
    return g.workload(*g.reduce_tuple("argmax", (m,), (n,), lambda i, k: [call("floor", x[i, k] * 2), k]))


def _column_max(g, m, n):
    x = g.input((n, m))
    return g.workload(g.reduce("max", (m,), (n,), lambda i, k: x[k, i] - 9))


def _scalar(g, m, n):
    x = g.input((m, n))
    least = g.reduce("min", (), (m, n), lambda k, r: x[k, r] + 9)
    return g.workload(least, g.compute((), lambda: least[()] * 2), g.compute((m, n), lambda i, j: x[i, j] / least[()]))


def _folded(g, m, n):
    x, w = g.input((m, n)), g.input((5, n))
    total = g.reduce("sum", (5,), (n,), lambda i, k: call("abs", w[i, k]))
    scaled = g.compute((5, n), lambda i, j: w[i, j] / total[i])
    return g.workload(g.reduce("sum", (m, 5), (n,), lambda i, j, k: x[i, k] * scaled[j, k]), constants=[1])


def _shuffled(g, m, n):
    m, n = max(m, 3), max(n, 2)  # Any smaller, and a shifted index would always be outside.
    x = g.input((m, n))
    return g.workload(
        g.compute((m, n), lambda i, j: select(j < i, x[m - 1 - i, (j - 5) % n], -x[(i - 2) // 3, j + 1] - (j - 7) // 4))
    )


def _broadcast(g, m, n):
    x, row, column = g.input((m, n)), g.input((n,)), g.input((m,))
    y = g.compute((m, n), lambda i, j: call("tanh", x[i, j] * row[j]) + column[i])
    return g.workload(y, g.compute((n, m), lambda j, i: y[i, j] * 2), g.compute((m, n), lambda i, j: x[i, j] > row[j]))


def _variance(g, m, n):
    x = g.input((m, n))
    total = g.reduce("sum", (m,), (n,), lambda i, k: x[i, k])
    spread = g.reduce("sum", (m,), (n,), lambda i, k: (x[i, k] - total[i] / n) * (x[i, k] - total[i] / n))
    return g.workload(spread, g.reduce("sum", (m,), (n,), lambda i, k: cast(x[i, k] > 0, "int64")))


def _place(element, size):
    """An index from a float of order one, by way of a remainder. It is sometimes below zero, and is then held at it."""
    return lookup(call("fmod", cast(element * 1024.0, "int64") + 1500, size), size)


def _gathered(g, m, n):
    x, rows, columns, w = g.input((m, n)), g.input((7,)), g.input((n,)), g.input((3, n))
    picked = g.compute((7, n), lambda i, j: x[_place(rows[i], m), j] + x[0, _place(columns[j], n)])
    return g.workload(g.reduce("sum", (7, 3), (n,), lambda i, j, k: picked[i, k] * w[j, k]))


def _scattered(g, m, n):
    x, cache, rows, new = g.input((m, n)), g.input((m, n)), g.input((9,)), g.input((9, n))
    written = g.scatter(cache, "set", (n,), (9,), lambda j, k: [new[k, j], rows[k] < 1, _place(rows[k], m), j])
    base = g.compute((m, n), lambda i, j: x[i, j] + written[i, j])
    summed = g.scatter(base, "add", (m,), (9,), lambda i, k: [rows[k], True, i, _place(new[k, i % n], n)])
    return g.workload(written, g.compute((m, n), lambda i, j: summed[i, j] * 2))


_MAKERS = (_argmax, _column_max, _scalar, _folded, _shuffled, _broadcast, _variance, _gathered, _scattered)
GRAPHS = {make.__name__[1:]: make for make in _MAKERS}
FAMILIES = (*FORMS, *GRAPHS)


def _gathered_rows(g, m, n):
    table, rows, w = g.input((9, n), "bfloat16"), g.input((m,)), g.input((n, 24), "bfloat16")
    return g.workload(g.reduce("sum", (m, 24), (n,), lambda i, j, k: table[_place(rows[i], 9), k] * w[k, j]))


def _mixed_signs(g, m, n):
    x, w = g.input((m, n), "uint8"), g.input((40, n), "int8")
    return g.workload(g.reduce("sum", (m, 40), (n,), lambda i, j, k: x[i, k] * w[j, k]))


PRODUCT_GRAPHS = {"gathered_rows": _gathered_rows, "mixed_signs": _mixed_signs}
# These are scheduled with tensor cores wherever the rule offers them.
PRODUCTS = tuple(f"narrow {name}" for name in (*PRODUCT_FORMS, *PRODUCT_GRAPHS))


def parsed_or_redrawn(spec, family, draw):
    try:
        return spec, parse_spec(spec)
    except Error as error:
        if "larger than the padded input" not in str(error):
            raise
        return random_workload(family, draw)


def random_workload(family, draw):
    """A description, and the workload."""
    if (name := family.removeprefix("narrow ")) in PRODUCT_GRAPHS:
        m, n = draw.choice(_SIZES["W"]), draw.choice(_SIZES["R"])
        return f"{family} {m}x{n}", PRODUCT_GRAPHS[name](GeneratedGraph(), m, n)
    if family in PRODUCTS:
        spec = (
            name.split()[0]
            + ":"
            + "".join(str(draw.choice(_SIZES.get(letter, letter))) for letter in PRODUCT_FORMS[name])
        )
        spec = with_ranges(spec, draw) if draw.random() < 0.3 else spec
        return parsed_or_redrawn(spec, family, draw)
    if family in GRAPHS:
        m, n = draw.choice(_SIZES["M"]), draw.choice(_SIZES["L"])
        return f"{family} {m}x{n}", GRAPHS[family](GeneratedGraph(), m, n)
    spec = family + ":" + "".join(str(draw.choice(_SIZES.get(letter, letter))) for letter in FORMS[family])
    spec += draw.choice([""] * 5 + [",dtype=bfloat16", ",dtype=float16", ",dtype=int8" * ("matmul" in family)])
    spec = with_ranges(spec, draw) if draw.random() < 0.35 else spec
    return parsed_or_redrawn(spec, family, draw)


def random_candidate(space, draw, keeps_tensor_cores=False):
    """Decisions in order, then mutations. Every option on the way is tried, as the environment's mask does."""
    candidate, position, boldness = space.default, 0, draw.choice((0.3, 1, 1))
    while position < len(candidate.decisions):
        _, topic, _, options, _ = candidate.decisions[position]
        is_forced = keeps_tensor_cores and topic is Topic.INSTRUCTION
        if keeps_tensor_cores and topic is Topic.REWRITE and draw.random() < 0.7:
            options = options[-1:]
        varied = [space.vary(candidate, position, value, False) for value in options[is_forced:]]
        if is_forced or draw.random() < boldness:
            candidate = draw.choice([other for other in varied if not other.reason])
        position += 1
    for _ in range(draw.randrange(4)):
        changes = [own[1:] for own in space.mutations(candidate) if not (keeps_tensor_cores and own[2] == "none")]
        varied = [space.vary(candidate, position, value, True) for position, value in changes]
        candidate = draw.choice([candidate] + [other for other in varied if not other.reason])
    return candidate


def free_schedule(guided, target, draw):
    """A part of a guided schedule's trace, perhaps none, and then any primitives that the verifier accepts."""
    target, trace = replace(target, max_unrolled=_FREE_UNROLLED), guided.trace
    for length in range(draw.choice((0, draw.randint(0, len(trace)), len(trace))), -1, -1):
        with contextlib.suppress(ScheduleError):
            finished = postprocess(schedule := replay(guided.workload, trace[:length]), target)
            break
    for _ in range(draw.randint(4, 40)):
        by_primitive = collections.defaultdict(list)
        for offer in offers(schedule, target):
            by_primitive[offer.step[0]].append(offer.step)
        names = [*by_primitive, *(name for name in ("bind", "bind", "compute_at", "split") if name in by_primitive)]
        name, *arguments = draw.choice(by_primitive[draw.choice(names)])
        with contextlib.suppress(ScheduleError):
            changed = PRIMITIVES[name](schedule, *arguments)
            finished, schedule = postprocess(changed, target), changed
    return finished


def run_case(seed, families=FAMILIES):
    """Families take turns, and so do architectures."""
    draw, (turn, family) = random.Random(seed), divmod(seed, len(families))
    description, workload = random_workload(families[family], draw)
    archs = ("sm_80", "sm_90", "sm_90") if (is_product := families[family] in PRODUCTS) else ARCHS
    target = resolve(f"cuda:{archs[(turn + family) % len(archs)]}")
    try:
        candidate = random_candidate(Space(workload, target), draw, is_product)
        is_free = draw.random() < _FREE_SHARE
        schedule = free_schedule(candidate.unfinished, target, draw) if is_free else candidate.schedule
        description += f"\n{format_trace(schedule)}" if is_free else f" {candidate.choices}"
        check_artifact(compile_checked(schedule, target, exact=False).artifact, workload, random_inputs(workload, seed))
    except Exception as error:
        error.add_note(f"seed {seed}, {target}: {description}")
        raise


def failure_of(seed, families):
    """Each case has a process of its own, so that a compiler's crash or hang is a failure with a seed."""

    def attempt():
        signal.alarm(_HANG_SECONDS)
        run_case(seed, families)

    (child := _FORK.Process(target=attempt)).start()  # It prints its own traceback.
    child.join()
    if child.exitcode:
        return f"seed {seed} failed" + (f": {signal.strsignal(-child.exitcode)}" if child.exitcode < 0 else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--families", nargs="+", choices=FAMILIES + PRODUCTS, default=FAMILIES, metavar="NAME")
    parser.add_argument("--tensor-cores", dest="families", action="store_const", const=PRODUCTS)
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    seeds, failed, began = range(options.seed, options.seed + options.count), 0, time.monotonic()
    # Both are made ready once, for every process.
    runtime()
    compile_source("__global__ void nothing() {}", ARCHS[0])
    with ProcessPoolExecutor(options.workers, _FORK) as pool:
        for failure in filter(None, pool.map(functools.partial(failure_of, families=options.families), seeds)):
            failed += 1
            print(failure, flush=True)
    print(f"{options.count - failed} of {options.count} compiled and were right, in {time.monotonic() - began:.0f} s")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
