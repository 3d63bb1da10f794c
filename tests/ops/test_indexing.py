"""Indices from data, scans and resampling: kernels against PyTorch, on the CPU and in the CUDA emulator."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import rlsched
from rlsched.ir.expr import lookup
from rlsched.measure.comparison import mismatch
from rlsched.schedule import Schedule, cache_write, compute_at, inline
from rlsched.space import Space
from rlsched.workloads.tracing import trace
from tests.backends.cpu.harness import HOST, run
from tests.backends.cuda import emulator


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def below(limit, *shape, low=0):
    return torch.randint(low, limit, shape, generator=torch.Generator().manual_seed(limit))


def write_keys(cache, keys, at):
    cache.index_copy_(2, at, keys)
    return cache.sum(2)


def write_slices(cache, keys, at):
    cache[1, :, 3:5] = keys[0] * 2
    cache[0, :, at] = keys[1]
    return cache


TABLE, CUBE, IMAGE, BAGS = normal(11, 20), normal(5, 7, 9), normal(1, 3, 7, 10), torch.tensor([0, 4, 4, 9])
CASES = {
    "embedding": (lambda ids, table: F.embedding(ids, table).relu(), below(11, 3, 5), TABLE),
    "embedding into a product": (lambda ids, table: F.embedding(ids, table) @ table.T, below(11, 6), TABLE),
    "bags": (
        lambda ids, table, at: [F.embedding_bag(ids, table, at, mode=m, padding_idx=2) for m in ("sum", "mean", "max")],
        *(below(11, 13), TABLE, BAGS),
    ),
    "gather": (lambda x, at: (x.gather(2, at), x.gather(1, at % 7) + 1), CUBE, below(9, 4, 7, 6)),
    "advanced": (lambda x, a, b: (x[a, :, b], x[:, a, b], x[..., b]), CUBE, below(5, 3, 1, low=-5), below(9, 4).int()),
    "argmax as an index": (lambda x, table: table[x.argmax(1)], CUBE, TABLE),
    "scatter": (
        lambda x, at: [x.scatter_reduce(2, at, x * 2, how, include_self=how < "n") for how in ("amax", "mean", "sum")],
        *(CUBE, below(9, 5, 6, 9)),
    ),
    "the last write wins": (lambda x, at, y: x.index_put((at,), y), TABLE, below(3, 8), normal(8, 20)),
    "accumulate": (
        lambda x, a, b: x.index_put((a, b), x[0, :6], accumulate=True).exp(),
        TABLE,
        below(2, 6),
        below(3, 6),
    ),
    "index_add": (
        lambda x, at, y: torch.zeros_like(x).index_add_(0, at, y, alpha=2),
        TABLE,
        below(11, 30),
        normal(30, 20),
    ),
    "cache": (write_keys, normal(2, 3, 8, 12), normal(2, 3, 2, 12), torch.tensor([6, 1])),
    "slices of a cache": (write_slices, normal(2, 3, 8, 12), normal(2, 3, 2, 12), torch.tensor([6, 1])),
    "sums up to a diagonal, of a scatter": (
        lambda x, at, rows: (x.index_add(0, at, rows).cumsum(1), x.index_add(1, at, rows.T).tril().sum(1)),
        *(normal(9, 9), below(9, 3), normal(3, 9)),
    ),
    "scans": (lambda x, n: (x.cumsum(1), n.cumsum(0), (x[:, :40] / 9 + 1).cumprod(1)), normal(3, 70), below(9, 600)),
    "resizing": (
        lambda x: [
            F.interpolate(x, (9, 6), mode=m, antialias=m == "bicubic") for m in ("bilinear", "bicubic", "nearest")
        ],
        IMAGE,
    ),
    "sampling": (
        lambda x, at: F.grid_sample(x, at, padding_mode="reflection", align_corners=False),
        IMAGE,
        normal(1, 4, 9, 2),
    ),
}


def traced(name):
    fn, *inputs = CASES[name]
    found, expected = trace(fn, inputs), fn(*[x.clone() for x in inputs])
    return found, [x.numpy() for x in inputs], [expected] if isinstance(expected, torch.Tensor) else expected


def drawn(workload, target, count):
    space, pick = Space(workload, target), random.Random(0).choice
    return [own.schedule for own in (space.default, *(space.draw(pick) for _ in range(count))) if not own.reason]


@pytest.mark.parametrize("name", CASES)
def test_any_cpu_schedule_gives_pytorchs_result(name):
    found, inputs, expected = traced(name)
    for schedule in drawn(found.workload, HOST, 3):
        outputs = run(schedule, HOST, inputs, instrumented=True)
        found.pack(outputs)
        assert [mismatch(a, b.numpy()) for a, b in zip(outputs, expected, strict=False)] == [None] * len(expected)


@pytest.mark.parametrize("name", ["embedding into a product", "advanced", "index_add", "cache", "sampling"])
def test_an_emulated_gpu_gives_pytorchs_result(name):
    found, inputs, expected = traced(name)
    outputs = emulator.check(drawn(found.workload, emulator.SM_90, 1)[-1], inputs)
    assert [mismatch(a, b.numpy()) for a, b in zip(outputs, expected, strict=False)] == [None] * len(expected)


BAD = {
    "embedding": lambda x, at: F.embedding(at, x),
    "index": lambda x, at: x[:, at],
    "gather": lambda x, at: x.gather(0, at[:, None]),
    "index_add": lambda x, at: x.index_add(0, at, x[:3]),
    "one_hot": lambda x, at: F.one_hot(at, 11),
    "loss": lambda x, at: F.cross_entropy(x[:3], at),
}


@pytest.mark.parametrize("name", BAD)
def test_an_index_out_of_range_raises_where_pytorchs_does(name):
    fn, kernel = BAD[name], rlsched.tune(BAD[name], (TABLE, torch.tensor([0, 1, 2])), trials=0)
    for index in (10, 11, 19, 20, -1, -20, -21, 2**32 + 1, 2**63 - 1, -(2**63)):
        at = torch.tensor([3, index, 0])
        run(kernel.schedule, HOST, [TABLE.numpy(), at.numpy()], instrumented=True)
        try:
            expected = fn(TABLE, at)
        except (IndexError, RuntimeError) as error:
            with pytest.raises(type(error), match="out of range") as raised:
                kernel(TABLE, at)
            assert isinstance(raised.value, rlsched.Error)
        else:
            torch.testing.assert_close(kernel(TABLE, at), expected)


def test_a_cache_is_written_in_place_at_the_cost_of_the_slice(tmp_path):
    def write(cache, keys, at):
        cache[:, at] = keys

    cache, keys, at = normal(4, 500, 16), normal(4, 2, 16), torch.tensor([7, 499])
    before, kernel = cache.clone(), rlsched.tune(write, (cache, keys, at), trials=2)
    assert torch.equal(cache, before) and kernel.schedule.workload.points < 2 * keys.numel()
    kernel.save(tmp_path / "kernel.json")
    write(expected := before.clone(), keys, at)
    strided = before.transpose(0, 1).contiguous().transpose(0, 1)
    for call, given in [(kernel, before.clone()), (kernel, strided), (torch.compile(kernel, backend="eager"), cache)]:
        version = given._version
        assert call(given, keys, at) is None and torch.equal(given, expected) and given._version > version
    rlsched.load(tmp_path / "kernel.json")(array := before.numpy().copy(), keys.numpy(), at.numpy())
    np.testing.assert_array_equal(array, expected)

    with pytest.raises(IndexError):
        kernel(cache, keys, torch.tensor([7, 500]))
    assert torch.equal(cache, expected)
    with pytest.raises(rlsched.Error, match="overlaps input 1"):
        kernel(cache, cache[:, :2], at)
    with pytest.raises(rlsched.Error, match="changes example input 0 in place"):
        rlsched.tune(write, (cache, keys, at), constants=(0,))


def test_a_modules_buffer_is_a_cache_too():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("keys", torch.zeros(8, 32))

        def forward(self, x, at):
            self.keys.index_copy_(0, at, x)
            return x @ self.keys.T

    ours, theirs = Layer(), Layer()
    kernel = rlsched.tune(ours, (normal(1, 32), torch.tensor([0])), trials=0)
    assert not ours.keys.any()
    for step in range(4):
        inputs = normal(1, 32) + step, torch.tensor([step])
        torch.testing.assert_close(kernel(*inputs), theirs(*inputs))
    assert torch.equal(ours.keys, theirs.keys)


@pytest.mark.parametrize(
    "statement", ["old = x[0].clone(); x[0] = 1; y = old + 1", "y = x.sum(); x[0] = 1", "x[1:] = x[:-1].clone(); y = x"]
)
def test_an_input_whose_old_values_are_needed_is_not_overwritten(statement):
    def fn(x):
        exec(statement, names := {"x": x})
        return names["y"]

    with pytest.raises(rlsched.Error, match="changes example input 0 in place"):
        trace(fn, [TABLE])


def test_a_scatter_and_its_base_stay_where_they_are():
    workload = trace(lambda x, at: x.index_add(0, at, x[:3].exp()) + 1, (TABLE, below(11, 3))).workload
    scatter = next(stage for stage in workload.stages if stage.into)
    source, plain = scatter.loads[0].buffer.name, Schedule.of(workload)
    for step, *arguments in [
        (inline, scatter.into.base.name),
        (cache_write, scatter.name),
        (compute_at, source, scatter.name, "i"),
    ]:
        with pytest.raises(rlsched.ScheduleError):
            step(plain, *arguments)


def test_a_graph_can_look_up():
    g = rlsched.Graph()
    table, at = g.input((5,)), g.input((4,), "int32")
    kernel = rlsched.tune(g.workload(g.compute((4,), lambda i: table[lookup(at[i], 5)])), trials=0, target="cpu")
    assert kernel(np.arange(5, dtype=np.float32), np.array([3, -7, 9, 1], np.int32)).tolist() == [3, 0, 4, 1]


@pytest.mark.parametrize("seed", range(30))
def test_random_resizing_matches_pytorch(seed):
    rng = random.Random(seed)
    mode = rng.choice(["nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear", "area"])
    rank = {"linear": 1, "trilinear": 3}.get(mode, 2)
    x, options = normal(1, 2, *[rng.randint(2, 24) for _ in range(rank)]), {"mode": mode}
    if seed % 2:
        options["size"] = [rng.randint(1, 90 // rank) for _ in range(rank)]
    else:
        options["scale_factor"] = [rng.choice([0.6, 1.1, 1.7, 2, 7 / 3]) for _ in range(rank)]
    if "linear" in mode or "cubic" in mode:
        options |= {"align_corners": rng.random() < 0.5, "antialias": rank == 2 and rng.random() < 0.5}
    (ours,) = rlsched.ir.reference.evaluate(trace(lambda x: F.interpolate(x, **options), [x]).workload, [x.numpy()])
    assert not mismatch(ours, F.interpolate(x, **options).numpy())


def test_nearest_resizing_rounds_as_pytorch_does():
    """At these sizes, float32 puts some pixels just before a whole position."""
    for side, size in [(26, 22), (14, 46), (52, 44)]:
        x = torch.arange(float(side))[None, None]
        expected = F.interpolate(x, size)
        assert expected[0, 0].tolist() != [n * side // size for n in range(size)]
        assert torch.equal(rlsched.tune(lambda x, size=size: F.interpolate(x, size), (x,), trials=0)(x), expected)


def test_a_clone_of_a_cache_is_not_the_cache():
    def fn(cache, row):
        cache[1] = row
        return cache.clone(), cache

    cache = normal(3, 4)
    copy, same = rlsched.tune(fn, (cache, normal(4)), trials=0)(cache, torch.ones(4))
    assert same is cache and torch.equal(copy, cache) and copy.data_ptr() != cache.data_ptr()


def test_filling_a_tensor_by_rows_takes_one_pass_over_it():
    def fn(x):
        rows = x.new_zeros(30, 20)
        for n in range(30):
            rows[n] = x = x.sin()
        return rows

    kernel = rlsched.tune(fn, (TABLE[0],), trials=0)
    assert kernel.schedule.workload.points <= 4 * 30 * 20
    torch.testing.assert_close(kernel(TABLE[1]), fn(TABLE[1]))


def test_the_layers_of_one_cache_are_written_and_read_in_turn():
    def step(cache, x, at):
        for layer in cache:
            layer.index_copy_(0, at, x)
            x = (x @ layer.T).softmax(-1) @ layer
        return x

    inputs = normal(3, 9, 16), normal(1, 16), torch.tensor([4])
    found, expected = trace(step, inputs), step(cache := inputs[0].clone(), *inputs[1:])
    arrays = [x.numpy() for x in inputs]
    results = [run(own, HOST, arrays, instrumented=True) for own in drawn(found.workload, HOST, 3)]
    for outputs in [*results, emulator.check(drawn(found.workload, emulator.SM_90, 1)[-1], arrays)]:
        assert not mismatch(outputs[0], expected.numpy()) and not mismatch(outputs[-1], cache.numpy())


def test_a_kernel_that_checks_indices_stays_inside_a_compiled_graph():
    kernel = rlsched.tune(BAD["embedding"], (TABLE, at := torch.tensor([0, 1, 2])), trials=0)
    fast = torch.compile(lambda x, at: kernel(x, at) + 1, backend="aot_eager", fullgraph=True)
    assert torch.equal(fast(TABLE, at), TABLE[:3] + 1)
    with pytest.raises(IndexError):
        fast(TABLE, at + 9)
