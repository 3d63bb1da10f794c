"""Answers recorded from TVM, in data/known_answers.json. Each case is one test."""

import itertools
import json
import math
import sys
import warnings
from dataclasses import replace

import numpy as np
import pytest

from rlsched import backends
from rlsched.errors import Error, ScheduleError
from rlsched.ir.dtypes import DTYPE_BYTES
from rlsched.ir.expr import ZERO, Var, all_of, call, cast, const, select
from rlsched.ir.rewrite import substitute
from rlsched.ir.workload import Graph
from rlsched.lower import For, Kind, map_statements, steps
from rlsched.lower.frame import Frame
from rlsched.schedule import Schedule, annotate, bind, compute_at, fuse, parallel, split, vectorize
from rlsched.schedule.state import SERIAL, THREADS
from rlsched.space import Chooser, Topic
from rlsched.space.postprocs import postprocess
from rlsched.space.rules import CrossThreadReduction
from rlsched.space.rules.cuda_tiling import tile_for_cuda
from rlsched.targets import resolve
from tests import ROOT

FAMILIES = json.loads((ROOT / "tests/data/known_answers.json").read_text())["families"]
TARGET, GPU = resolve("cpu"), resolve("cuda:sm_90")


def cases(family):
    return pytest.mark.parametrize("case", FAMILIES[family]["cases"], ids=lambda case: case["id"])


def sum_of_copies(shape):
    """t0, t1 and so on, one for each loop of out0, which reads them all."""
    graph = Graph()
    source = graph.input(shape)
    copies = [graph.compute(shape, lambda *index: source[index]) for _ in shape]
    return Schedule.of(graph.workload(graph.compute(shape, lambda *index: sum(copy[index] for copy in copies))))


REFUSALS = {
    "product_too_small": "product is too small",
    "several_inferred_factors": "several factors are None",
    "non_positive_factor": "not a positive whole number",
    "marked_loop": "annotated or bound",
    "empty_list": "list is empty",
    "not_adjacent": "not adjacent",
    "not_only_child": "computed between them",
}
MARKS = {
    "annotation": lambda schedule, loop: annotate(schedule, "out0", loop, "note", 1),
    "thread": lambda schedule, loop: bind(schedule, "out0", loop, "thread.x"),
    "parallel": lambda schedule, loop: parallel(schedule, "out0", loop),
}


def loop_names(schedule):
    return [loop.name for loop in schedule.nest("out0").loops]


def apply_step(schedule, step):
    names = loop_names(schedule)
    if "split" in step:
        return split(schedule, "out0", names[step["split"]], step["factors"])
    return fuse(schedule, "out0", [names[position] for position in step["fuse"]])


@cases("split_fuse")
def test_split_fuse(case):
    schedule = sum_of_copies([loop["extent"] for loop in case["loops"]])
    names = loop_names(schedule)
    for position, loop in enumerate(case["loops"]):
        if "mark" in loop:
            schedule = MARKS[loop["mark"]](schedule, names[position])
        if loop.get("has_sibling") and position:  # The outermost loop has its siblings already, at the root.
            schedule = compute_at(schedule, f"t{position}", "out0", names[position - 1])
    for step in case["steps"][:-1]:
        schedule = apply_step(schedule, step)
    if "error" in case:
        with pytest.raises(ScheduleError, match=REFUSALS[case["error"]]):
            apply_step(schedule, case["steps"][-1])
        return

    nest = apply_step(schedule, case["steps"][-1]).nest("out0")
    frame = Frame(nest, [ZERO] * len(names), TARGET.lanes)
    assert [loop.extent for loop in nest.loops] == case["extents"]
    assert bool(frame.spatial_guards) == case["predicate"]
    if case.get("all_serial"):
        assert all(loop.kind is SERIAL for loop in nest.loops)
    if probe := case.get("probe"):
        at = {var: const(n) for (var, _), n in zip(frame.outer + frame.tile, probe["new_indices"], strict=True)}
        assert [substitute(index, at).lo for index in frame.axes.values()] == probe["old_indices"]


@cases("pass_phases")
def test_pass_phases(case):
    order = []

    def recorder(name):
        def run(program):
            order.append(name)
            return program

        return run

    passes = [(entry["phase"], recorder(entry["name"])) for entry in case["passes"]]
    lowering = steps(sum_of_copies([4]), TARGET, passes)
    if "error" in case:
        with pytest.raises(Error, match="is not a phase"):
            list(lowering)
        return
    for name, _ in lowering:
        if name.startswith("<"):
            order.append(name)
    assert order == case["order"]


def limited(limits):
    def most(key):
        return limits.get(key, sys.maxsize)

    return replace(
        GPU,
        max_threads=most("threads_per_block"),
        max_block=tuple(most(f"thread_{axis}") for axis in "xyz"),
        max_shared_bytes=most("shared_bytes"),
        max_local_bytes=most("local_bytes"),
        max_virtual_threads=most("vthreads"),
        max_vector_bytes=most("vector_bytes"),
        max_kernels=most("kernels"),
        max_unrolled=sys.maxsize,
    )


def dtype_for(name):
    """The verifier sees only sizes, so one of the same size stands in for a dtype that the IR lacks."""
    size = 2 if name == "bfloat16" else np.dtype(name).itemsize
    return name if name in DTYPE_BYTES else {1: "bool", 2: "float16", 4: "int32", 8: "int64"}[size]


def buffers_of(kernel):
    """Each as its scope, its description, and its threads. Every stage after the first fills a shared buffer."""
    first, *later = kernel["stages"]
    shared = list(kernel["shared"])
    while len(shared) < len(later):  # It takes 16 bytes of the first buffer, if that can spare them.
        if shared and (rest := shared[0]["elements"] - 16 // DTYPE_BYTES[dtype_for(shared[0]["dtype"])]) > 0:
            shared[0] = {**shared[0], "elements": rest}
        shared.append({"elements": 4, "dtype": "float32"})
    staged = [("shared", buffer, threads) for buffer, threads in itertools.zip_longest(shared, later, fillvalue=first)]
    return staged + [("local", buffer, None) for buffer in kernel["local"]]


def vector_of(kernel):
    return kernel.get("vector") or {"lanes": 1, "dtype": "float32", "stride": 1}


def write_kernel(graph, kernel):
    """A vector copy that depends on both ends of each buffer, so that each is needed whole."""
    vector, ends = vector_of(kernel), []
    for _, buffer, _ in buffers_of(kernel):
        source = graph.input((buffer["elements"],), dtype_for(buffer["dtype"]))
        held = graph.compute(source.shape, source.__getitem__)
        ends += [cast(held[0], "bool"), cast(held[buffer["elements"] - 1], "bool")]
    length, stride, dtype = max(2, vector["lanes"]), vector["stride"], dtype_for(vector["dtype"])
    source, result = graph.input((length * stride,), dtype), dtype_for(vector.get("cast_to", dtype))
    return graph.compute((length,), lambda i: select(all_of(ends), cast(source[i * stride], result), const(0, result)))


def bind_threads(schedule, stage, loop, extents):
    """Deal a loop out as (rest, z, y, x). A dynamic extent starts as a warp; see `with_dynamic_threads`."""
    x, y, z = (32 if extent == "dynamic" else extent for extent in [*extents, 1, 1][:3])
    schedule = split(schedule, stage, loop, (None, z, y, x))
    for part, axis in enumerate("zyx", 1):
        schedule = bind(schedule, stage, f"{loop}.{part}", f"thread.{axis}")
    return schedule


def schedule_kernel(schedule, stage, kernel):
    factors = (kernel["blocks"], kernel["vthreads"], None, vector_of(kernel)["lanes"])
    schedule = bind_threads(split(schedule, stage, "i", factors), stage, "i.2", kernel["stages"][0])
    schedule = vectorize(bind(bind(schedule, stage, "i.0", "block.x"), stage, "i.1", "vthread"), stage, "i.3")
    for key, bound in zip(("min_threads", "max_threads"), kernel.get("thread_range", ()), strict=False):
        schedule = annotate(schedule, stage, "i.0", key, bound)
    attached = [name for name, readers in schedule.flow.consumers.items() if stage in [r.name for r in readers]]
    for child, (scope, _, threads) in zip(attached, buffers_of(kernel), strict=True):
        schedule = compute_at(schedule, child, stage, "i.0" if threads else "i.2.3", scope)
        schedule = bind_threads(schedule, child, "i", threads) if threads else schedule
    return schedule


def with_dynamic_threads(program):
    """A schedule's extents are all constant, so only a lowering pass can make one vary."""

    def vary(loop):
        return (loop._replace(extent=Var("size", 32)) if isinstance(loop, For) and loop.kind in THREADS else loop,)

    return program.mapped(lambda body: map_statements(body, vary))


@cases("verify_gpu")
def test_verify_gpu(case):
    graph, target, kernels = Graph(), limited(case["limits"]), case["kernels"]
    schedule = Schedule.of(graph.workload(*[write_kernel(graph, kernel) for kernel in kernels]))
    for number, kernel in enumerate(kernels):
        schedule = schedule_kernel(schedule, f"out{number}", kernel)
    assert len(schedule.roots()) == len(kernels)
    try:
        finished, reason = postprocess(schedule, target), None
        if any("dynamic" in stage for kernel in kernels for stage in kernel["stages"]):
            backends.build(finished, target, [(3, with_dynamic_threads)])
    except ScheduleError as error:
        reason = str(error)
    assert (reason is None) == case["accept"], reason


def reductions_of(graph, name, shape):
    """The outputs, and the names of the reductions in program order."""
    if name.startswith("matmul"):
        n, m, k = (shape[size] for size in "nmk")
        a, b = graph.input((n, k)), graph.input((k, m))
        c = graph.reduce("sum", (n, m), (k,), lambda i, j, r: a[i, r] * b[r, j])
        return [c if name == "matmul" else graph.compute((n, m), lambda i, j: call("max", c[i, j], 0.0))], ["matmul"]
    if name == "norm":
        x = graph.input([shape[size] for size in "bmn"])
        total = graph.reduce("sum", x.shape[:1], x.shape[1:], lambda *index: x[index] * x[index])
        return [graph.compute(total.shape, lambda i: call("sqrt", total[i]))], ["sum"]
    spatial, over = (
        ([shape["rows"]], [shape["cols"]]) if "rows" in shape else (shape["spatial"], shape.get("reduce", []))
    )
    x, rank = graph.input([*spatial, *over]), len(spatial)
    if name == "add_one":
        return [graph.compute(x.shape, lambda *index: x[index] + 1)], []
    if name == "argmax":
        return graph.reduce_tuple("argmax", spatial, over, lambda *index: [x[index], index[-1]]), ["argmax"]
    if name in ("sum", "subtract_row_sum"):
        total = graph.reduce("sum", spatial, over, lambda *index: x[index])
        return [total if name == "sum" else graph.compute(x.shape, lambda *at: x[at] - total[at[:rank]])], ["sum"]
    peak = graph.reduce("max", spatial, over, lambda *index: x[index])

    def weight(*index):
        return call("exp", x[index] - peak[index[:rank]])

    stored = graph.compute(x.shape, weight)
    read = {"softmax": lambda *index: stored[index], "softmax_inlined": weight}[name]
    total = graph.reduce("sum", spatial, over, read)
    return [graph.compute(x.shape, lambda *index: read(*index) / total[index[:rank]])], ["max", "sum"]


def variants_of(rule, schedule, target, stages):
    """Every way through the rule's choices of strategy, for each stage from the last."""
    if not stages:
        return [schedule]
    rule(schedule, stages[-1], asked := Chooser(target, {}))
    forks = [[(made.key, value) for value in made.options] for made in asked.made if made.topic is Topic.STRATEGY]
    results = [rule(schedule, stages[-1], Chooser(target, dict(wanted))) for wanted in itertools.product(*forks)]
    return [variant for result in results for variant in variants_of(rule, result, target, stages[:-1])]


@cases("cross_thread_reduction")
def test_cross_thread_reduction(case):
    if "error" in case:
        with pytest.raises(Error, match="positive whole numbers"):
            CrossThreadReduction(case["thread_extents"])
        return
    graph, has_limits = Graph(), bool(case["max_threads_per_block"] and case["warp_size"])
    outputs, names = reductions_of(graph, case["workload"], case["shape"])
    schedule = Schedule.of(graph.workload(*outputs))
    stages = dict(zip(names, [stage.name for stage in schedule.flow.stages if stage.reducer], strict=True))
    target = replace(GPU, max_threads=case["max_threads_per_block"]) if has_limits else TARGET
    for stage in stages.values() if case.get("tiled_first") else ():
        schedule = tile_for_cuda(schedule, stage, Chooser(target, {}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        variants = variants_of(CrossThreadReduction(case["thread_extents"]), schedule, target, list(schedule.nests))
    assert bool(caught) != has_limits

    def transformed(variant):
        for name, stage in stages.items():
            nest = variant.nests[stage]
            if across := [loop.extent for loop in nest.loops if loop.reduces and loop.kind is Kind.THREAD_X]:
                assert math.prod(across) in case["thread_extents"]
                yield name, {"shared": "fused", "global": "alone"}[nest.scope]

    assert (len(variants), len(variants) > 1) == (case["variant_count"], case["applies"])
    assert schedule in variants
    assert sorted(sorted(transformed(v)) for v in variants) == sorted(sorted(v.items()) for v in case["variants"])
    for variant in variants if has_limits and min(case["thread_extents"]) <= target.max_threads else ():
        postprocess(variant, target)
