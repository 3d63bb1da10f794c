"""One kernel for a range of sizes, from `tune` to C."""

import copy
import dataclasses
import pickle
import shutil
import subprocess

import gymnasium
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import rlsched
from rlsched.ir.expr import Symbol, const
from rlsched.ir.reference import evaluate
from rlsched.lower import If, Store, lower, map_statements
from rlsched.schedule import Schedule, replay, split_range
from rlsched.workloads.specs import parse_spec
from rlsched.workloads.suites import suite
from rlsched.workloads.tracing import trace
from tests.backends.cpu.harness import HOST, run

ROWS, KEYS = Dim("rows", min=1, max=70), Dim("keys", min=2, max=40)
WEIGHT, TAPS = torch.randn(24, 16), torch.randn(4, 3, 3, 3)
SIZES = [(1, 2), (2, 40), (7, 13), (33, 3), (70, 40)]
# A function, and its inputs' shapes. "r" and "k" stand for the two Dims.
FUNCTIONS = {
    "heads": (lambda x: x.view(x.shape[0], -1, 4, 4).transpose(1, 2).softmax(2).flatten(1), [("r", "k", 16)]),
    "rows merged": (lambda x, p: F.linear((x + p).view(-1, 16), WEIGHT).relu(), [("r", "k", 16), ("k", 16)]),
    "statistics": (lambda x: (x.mean(1), x.var(1), x.argmax(1), F.layer_norm(x, x.shape[-1:])), [("r", "k")]),
    "attention": (lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True), [(2, "r", 8), (2, "k", 8)]),
    "joined": (lambda a, b: torch.cat([a, b]).flip(0)[1:] * a.shape[0], [("r", 5), ("k", 5)]),
    "positions": (lambda x: x + torch.arange(x.shape[1]) + WEIGHT.flatten()[: x.shape[1]], [("r", "k")]),
    "ends": (lambda x: x[:, -1] - x[:, 0] + x[:, 1:].sum(1) + x[:, ::2].amax(1), [("r", "k")]),
    "image": (lambda x: F.max_pool2d(F.conv2d(x, TAPS, stride=2, padding=1), 3, 2, 1), [(2, 3, "r", "k")]),
    "pooled": (lambda x: F.adaptive_avg_pool2d(x, (2, 3)), [(2, "r", "k")]),
    "running": (lambda x: x.cumsum(0).tril(), [("r", "k")]),
    "looked up": (lambda x, y: x[:, y.argmax(1)], [(3, "k"), ("r", "k")]),
}


def inputs_of(shapes, r, k):
    return [torch.randn([{"r": r, "k": k}.get(size, size) for size in shape]) for shape in shapes]


def dims_of(shapes):
    return [{n: {"r": ROWS, "k": KEYS}[size] for n, size in enumerate(own) if isinstance(size, str)} for own in shapes]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_kernel_matches_pytorch_across_its_range(name):
    torch.manual_seed(0)
    function, shapes = FUNCTIONS[name]
    kernel = rlsched.tune(function, inputs_of(shapes, 5, 6), dynamic_shapes=dims_of(shapes), trials=0)
    for sizes in SIZES * 2:
        inputs = inputs_of(shapes, *sizes)
        torch.testing.assert_close(kernel(*inputs), function(*inputs), rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RLSCHED_HOME", str(tmp_path_factory.mktemp("home")))
        examples = (torch.randn(1, 16), WEIGHT)
        return rlsched.tune(F.linear, examples, constants=(1,), dynamic_shapes=({0: ROWS}, None), trials=3)


def test_weights_are_packed_once_and_copies_keep_the_range(layer, tmp_path):
    layer(torch.randn(3, 16), WEIGHT)
    packed = layer._executable.folded
    layer.save(tmp_path / "layer.json")
    for kernel in (
        layer,
        rlsched.load(tmp_path / "layer.json"),
        pickle.loads(pickle.dumps(layer)),
        copy.deepcopy(layer),
    ):
        for x in (torch.randn(rows, 16) for rows in (1, 70, 13, 13)):
            torch.testing.assert_close(kernel(x, WEIGHT), x @ WEIGHT.T)
    assert layer._executable.folded is packed and layer.latency > 0
    np.testing.assert_allclose(layer(x.numpy(), WEIGHT.numpy().copy()), x @ WEIGHT.T, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((71, 16), "from 1 to 70"), ((0, 16), "from 1 to 70"), ((16,), "rank 2"), ((5, 15), r"for \(5, 16\)")],
)
def test_a_size_outside_the_range_is_refused(layer, shape, message):
    layer(torch.randn(5, 16), WEIGHT)
    with pytest.raises(rlsched.Error, match=message):
        layer(torch.randn(shape), WEIGHT)


def test_it_is_one_operator_in_a_graph_of_dynamic_shapes(layer):
    torch.compiler.reset()
    fast = torch.compile(lambda x: layer(x, WEIGHT) + 1, backend="eager", dynamic=True, fullgraph=True)
    for x in (torch.randn(rows, 16) for rows in (5, 9, 70)):
        torch.testing.assert_close(fast(x), x @ WEIGHT.T + 1)


def test_a_branch_on_one_size_of_1_is_refused():
    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k, is_causal=bool(q.shape[1] > 1))

    dims = {1: ROWS}, {1: Dim("other", min=1, max=64)}
    with pytest.raises(rlsched.Error, match="a size of 1"):
        rlsched.tune(attend, (torch.randn(2, 5, 8), torch.randn(2, 6, 8)), dynamic_shapes=dims, trials=0)


def test_derived_sizes_must_agree_and_a_module_is_followed():
    kernel = rlsched.tune(
        lambda a, b: a[1::2] + b, (torch.randn(7), torch.randn(3)), dynamic_shapes=({0: 2 * ROWS + 1}, [ROWS]), trials=0
    )
    a, b = torch.randn(41), torch.randn(20)
    torch.testing.assert_close(kernel(a, b), a[1::2] + b)
    for wrong, message in (((a, b[1:]), r"for \(20,\)"), ((a[1:], b), "in steps of 2")):
        with pytest.raises(rlsched.Error, match=message):
            kernel(*wrong)
    module, x = torch.nn.Linear(4, 6).requires_grad_(False), torch.randn(9, 4)
    kernel = rlsched.tune(module, (x[:2],), dynamic_shapes=({0: ROWS},), trials=0)
    module.weight = torch.nn.Parameter(torch.randn(6, 4), False)
    torch.testing.assert_close(kernel(x), module(x))


def test_a_write_in_place_and_a_bad_index_follow_the_size():
    def write(cache, places, new):
        return cache.index_copy_(0, places, new).sum(0)

    examples = torch.zeros(6, 4), torch.tensor([0, 1]), torch.ones(2, 4)
    kernel = rlsched.tune(write, examples, dynamic_shapes=({0: KEYS}, {0: ROWS}, {0: ROWS}), trials=0)
    cache, places, new = torch.randn(9, 4), torch.tensor([8, 2, 5]), torch.randn(3, 4)
    torch.testing.assert_close(kernel(cache, places, new), write(twin := cache.clone(), places, new))
    torch.testing.assert_close(cache, twin)
    with pytest.raises(rlsched.Error, match="out of range"):
        kernel(cache, places + 1, new)


@pytest.mark.parametrize(
    ("function", "dynamic_shapes", "message"),
    [
        (lambda x: x * 2 if len(x) > 9 else x, ({0: ROWS},), "works only where"),
        (lambda x: x * 2 if x.shape[0] == 37 else x + 1, ({0: ROWS},), "works only where"),
        (lambda x: x + WEIGHT[:5], ({0: ROWS},), "do not broadcast"),
        (lambda x: x * 2 if x.shape[0] == 1 else x + 1, ({0: ROWS},), "a size of 1"),
        (lambda x: x.squeeze() + 1, ({0: ROWS},), "a size of 1"),
        (lambda x: x[1:] + 1, ({0: ROWS},), "narrow its range"),
        (torch.relu, ({0: Dim("open")},), "with a max"),
        (torch.relu, ({0: Dim.AUTO},), "with a max"),
        (torch.relu, ({0: Dim("few", max=4)},), "does not fit its Dim"),
        (torch.relu, ({0: ROWS, 1: ROWS},), "does not fit its Dim"),
        (torch.relu, ({2: ROWS},), "rank 2"),
        (torch.relu, {"x": {0: ROWS}}, "one entry for each"),
    ],
)
def test_what_does_not_hold_for_the_whole_range_is_refused(function, dynamic_shapes, message):
    with pytest.raises(rlsched.Error, match=message):
        rlsched.tune(function, (torch.randn(5, 16),), dynamic_shapes=dynamic_shapes, trials=0)


@pytest.mark.parametrize("trials", [0, 2])
@pytest.mark.parametrize("size", [1, 70])
def test_a_kernel_that_is_wrong_at_one_end_only_is_never_returned(size, trials):
    def skip(program):
        is_other = (Symbol(0, 1, 70) < size) | (Symbol(0, 1, 70) > size)
        return program.mapped(lambda body: (If(is_other, map_statements(body, lambda own: (own,))),))

    with pytest.raises(rlsched.Error, match=f"at size0={size},"):
        rlsched.tune("gated:m=1..70,n=8", trials=trials, passes=[(3, skip)])


def test_a_quantised_layer_keeps_its_integer_product():
    workload = rlsched.workloads.specs.parse_spec("quantized_linear:m=1..40,n=32,k=64,bits=4,group=32,dynamic=1")
    assert any(stage.group and stage.term.dtype == "int32" for stage in workload.stages)
    traced = trace(lambda x: x.to(torch.bfloat16) * 2, (torch.randn(3, 4),), dynamic_shapes=({0: ROWS},)).workload
    assert evaluate(traced.at({traced.symbols[0]: 2}), [np.ones((2, 4), np.float32)])[0].tolist() == [[2] * 4] * 2


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_the_environment_takes_ranges(target):
    specs, random = suite("ranges").train[:8], np.random.default_rng(0)
    env = gymnasium.make("rlsched.envs:rlsched/Schedule-v0", workloads=specs, target=target, reward="model")
    for seed in range(8):
        _, is_done = env.reset(seed=seed), False
        while not is_done:
            _, reward, *ends, _ = env.step(random.choice(np.flatnonzero(env.unwrapped.action_masks())))
            is_done = any(ends)
            assert np.isfinite(reward)
        assert env.unwrapped.candidate.schedule.workload.symbols


PROGRAM = """
#include "layer.h"
int main(int count, char **arguments) {
    static float x[71 * 16], w[24 * 16], y[71 * 24];
    int rows = atoi(arguments[count - 1]);
    void *packed = aligned_alloc(64, LAYER_PACKED_BYTES), *scratch = aligned_alloc(64, LAYER_SCRATCH_BYTES);
    if (!fread(w, sizeof w, 1, stdin) || !fread(x, rows * 16 * 4, 1, stdin)) return 1;
    layer_pack(w, packed, scratch);
    layer_run(x, w, y, rows, packed, scratch);
    return !fwrite(y, rows * 24 * 4, 1, stdout);
}
"""


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_a_c_program_gives_the_size_at_each_call(layer, tmp_path):
    layer.export(tmp_path, "layer")
    (tmp_path / "main.c").write_text(PROGRAM)
    subprocess.run(
        ["gcc", "-std=c11", "-Wall", "-Werror", "main.c", "layer.o", "-fopenmp", "-lm"], cwd=tmp_path, check=True
    )

    def run(x):
        given = WEIGHT.numpy().tobytes() + x.numpy().tobytes()
        return subprocess.run([tmp_path / "a.out", str(len(x))], input=given, capture_output=True, check=False)

    for x in (torch.randn(rows, 16) for rows in (1, 23, 70)):
        np.testing.assert_allclose(np.frombuffer(run(x).stdout, np.float32), (x @ WEIGHT.T).flatten(), atol=1e-4)
    assert (beyond := run(torch.randn(71, 16))).returncode and b"from 1 to 70" in beyond.stderr


def test_a_range_of_sums_is_tuned_in_pieces_and_picks_among_them_at_run_time(tmp_path):
    spec = "attention:b=2,seq=1,dim=8,keys=1..300"
    kernel = rlsched.tune(spec, trials=4)
    assert kernel.report["trials"] == 4 and kernel.latency
    assert {key.partition(":")[0] for key in kernel.report["moves"]} == {"1..8", "9..32", "33..128", "129..300"}
    assert rlsched.tune(spec, trials=4).report["measured"] == 0
    kernel.save(tmp_path / "kernel.json")
    loaded, q = rlsched.load(tmp_path / "kernel.json"), torch.randn(2, 1, 8)
    for keys in (1, 8, 9, 32, 33, 128, 129, 300):
        k, v = torch.randn(2, 2, keys, 8)
        torch.testing.assert_close(loaded(q, k, v), F.scaled_dot_product_attention(q, k, v))


def test_each_call_runs_the_piece_that_its_size_is_in():
    def marking(program):
        mark = const(program.symbols[0].hi, "float32")
        return program.mapped(
            lambda body: map_statements(body, lambda s: (s._replace(value=mark) if isinstance(s, Store) else s,))
        )

    plain = Schedule.of(parse_spec("gated:m=1..50,n=1,activation=none"))
    schedule = split_range(plain, "size0", 20, [("split_range", "size0", 5, [])])
    for rows, piece in ((1, 5), (5, 5), (6, 20), (20, 20), (21, 50), (50, 50)):
        (result,) = run(schedule, HOST, [np.ones((rows, 1), np.float32)] * 2, passes=[(0, marking)])
        assert (result == piece).all()
    for size, most in (("size1", 5), ("size0", 50), ("size0", 1), ("size0", 2.5)):
        with pytest.raises(rlsched.Error, match="size"):
            split_range(plain, size, most, [])


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_threads_share_the_jobs_of_a_cut_tile_and_leave_none_out(threads):
    trace = [("split", "out0", "i", (None, 8)), ("split", "out0", "j", (None, 4))]
    trace += [("reorder", "out0", ("i.0", "j.0", "i.1", "j.1")), ("fuse", "out0", ("i.0", "j.0"))]
    schedule = replay(parse_spec("matmul:m=1..27,n=20,k=4000"), [*trace, ("parallel", "out0", "i.0_j.0")])
    target, b = dataclasses.replace(HOST, threads=threads), np.ones((4000, 20), "float32")
    assert "light_jobs=5" in str(lower(schedule, target))
    for rows in (1, 8, 9, 17, 27):
        a = np.arange(rows, dtype="float32")[:, None].repeat(4000, 1)
        np.testing.assert_array_equal(run(schedule, target, [a, b])[0], a @ b)
