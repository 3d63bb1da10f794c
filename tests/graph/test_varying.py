"""Graphs whose sizes torch.compile leaves open."""

import os
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rlsched
from rlsched.graph import backend, choosing
from rlsched.graph.backend import finish_compiling
from rlsched.graph.plan import Plan
from rlsched.measure.runner import Runner
from rlsched.runtime import forks
from tests.graph.common import assert_same, compiled
from tests.graph.fuzz import check_program


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "rlsched")
        yield


@pytest.fixture
def plans(monkeypatch):
    made, make = [], Plan.__init__
    monkeypatch.setattr(Plan, "__init__", lambda plan, *given: (made.append(plan), make(plan, *given))[1])
    return made


def kernels_win(kernels, *_):
    return dict.fromkeys(kernels, (2.0, 1.0))


def packed_blocks(plans):
    bindings = [binding for plan in plans for binding in plan._bindings.values()]
    return {at for binding in bindings for own in binding.executables.values() for at in own.folded[1]}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 32), nn.Parameter(torch.randn(96, 32))
        self.mix, self.out, self.norm = nn.Linear(32, 96), nn.Linear(32, 32), nn.LayerNorm(32)

    def forward(self, tokens, mask):
        x = self.words(tokens) + self.places[: tokens.shape[1]]
        q, k, v = (own.unflatten(-1, (4, 8)).transpose(1, 2) for own in self.mix(x).chunk(3, -1))
        heads = F.scaled_dot_product_attention(q, k, v, mask[:, None, None].bool())
        x = self.norm(x + self.out(heads.transpose(1, 2).flatten(2)))
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True), x[:, 0], x


def request(batch, length):
    return torch.randint(50, (batch, length)), (torch.arange(length) < torch.randint(length, (batch, 1)) + 1).long()


def test_a_service_runs_every_size_in_kernels_from_one_packed_copy(plans):
    fast = compiled(model := Encoder())
    for inputs in (request(3, 9), request(5, 12), request(1, 7)):
        assert_same(fast(*inputs), model(*inputs))
    report = rlsched.report(fast)
    missed = report.missed.total()
    for inputs in (request(*sizes) for sizes in [(2, 2), (16, 96), (1, 33), (7, 31), (3, 9), (1, 2)]):
        assert_same(fast(*inputs), model(*inputs))
    assert (report.served, report.missed.total(), report.left) == (6, missed, {})
    assert len(plans) == 3 and not plans[0]._bindings and all(len(plan._steps) == 1 for plan in plans)
    model.mix.weight.mul_(2)
    assert_same(fast(*inputs), model(*inputs))


def test_plans_that_pack_alike_share_their_copies(plans):
    layer, x = nn.Linear(64, 64), torch.randn(40, 64)
    for function in (lambda x: layer(x), lambda y: layer(y)):
        compiled(function)(x)
    assert len(plans) == 2 and packed_blocks(plans[:1]) == packed_blocks(plans[1:]) != set()


def test_memory_follows_the_sizes_that_arrive(plans):
    model = nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16))
    fast = torch.compile(model, backend="rlsched", dynamic=True, options={"trials": 0})
    used = [(fast(torch.randn(rows, 16)), len(plans[0]._arenas[0]) - plans[0]._scratch)[1] for rows in (3, 4, 100)]
    assert used[1] <= 4 * 256 * 4 + 64 < 100 * 256 * 4 <= used[2]


def test_a_size_past_the_range_is_right_at_once_and_is_compiled_aside(monkeypatch):
    model, may_go_on, choose, trials = nn.Linear(8, 8), threading.Event(), choosing.choose, []

    def held(*given):
        trials.append(given[2].trials)
        assert threading.current_thread().name != backend.COMPILER_THREAD or may_go_on.wait(60)
        return choose(*given)

    monkeypatch.setattr(choosing, "choose", held)
    fast = torch.compile(model, backend="rlsched", dynamic=True, options={"trials": 0, "later_trials": 1})
    with torch.autocast("cpu"):
        for x in (torch.randn(rows, 8) for rows in (3, 3000, 3000, 5)):
            torch.testing.assert_close(fast(x), model(x), atol=0.02, rtol=0.02)
        report = rlsched.report(fast)
        assert (report.served, report.missed["its sizes were being compiled in the background"]) == (1, 2)
        monkeypatch.setattr("rlsched.graph.kernels.time_beside_pytorch", kernels_win)
        may_go_on.set()
        finish_compiling()
        for x in (torch.randn(rows, 8) for rows in (3000, 5000, 2)):
            torch.testing.assert_close(fast(x), model(x), atol=0.02, rtol=0.02)
    assert report.served == 3 and trials == [0, 1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: (x * n + torch.arange(n, n + x.shape[1]), x.shape[0] + n),
        lambda x, n: x.sort(1).values.relu().view(-1)[1:] + 1,
        lambda x, n: F.interpolate(x[None], scale_factor=2.0, mode="linear") + 1,
        lambda x, n: x / x.shape[1] ** 0.5,
        lambda x, n: x * min(2, x.shape[0] - 1),
        lambda x, n: (x[:, 2:].clone() + 1, (x[:, 1:] * 2)[1] + 1, x.exp().to(torch.uint8) > n + 2),
        lambda x, n: F.linear(x.unsqueeze(2).expand(-1, -1, 64)[:, 1:].sin().view(-1, 64), torch.ones(64, 64)) / 64,
        lambda x, n: x[:, :5].exp() if x.shape[1] % 2 else x.t().contiguous(),
        lambda x, n: (x[:, 1].copy_(x[:, 0] * 2), x.roll(1, 1).mean()),
    ],
)
def test_integers_other_operators_and_branches_stay_right(function):
    fast = torch.compile(function, backend="rlsched", dynamic=True, options={"trials": 0})
    for rows, columns, n in [(3, 7, 4), (4, 9, 6), (2, 3, 1), (6, 8, 0), (3, 7, 4), (5, 11, -2), (5, 11, 9)]:
        x = torch.randn(rows, columns)
        ours, theirs = fast(twin := x.clone(), n), function(x, n)
        torch.testing.assert_close((ours, twin), (theirs, x))
    finish_compiling()
    assert rlsched.report(fast).served


def test_a_wider_plan_that_fails_leaves_the_first_in_use(monkeypatch):
    model = nn.Linear(8, 8)
    fast = torch.compile(model, backend="rlsched", dynamic=True, options={"trials": 0})
    fast(torch.randn(3, 8))
    monkeypatch.setattr(choosing.Choosing, "_entries_of", lambda *_: [])
    for x in (torch.randn(rows, 8) for rows in (3000, 3000, 3000, 5)):
        assert_same(fast(x), model(x))
        finish_compiling()
    assert rlsched.report(fast).served == 1


class Decoder(nn.Module):
    """One layer with grouped heads, and a cache that grows."""

    def __init__(self):
        super().__init__()
        self.words, self.mix, self.head = nn.Embedding(50, 48), nn.Linear(48, 80), nn.Linear(48, 50)

    def forward(self, tokens, keys, values):
        q, k, v = self.mix(self.words(tokens)).unflatten(-1, (10, 8)).transpose(1, 2).split([6, 2, 2], 1)
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        k, v = (own[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for own in (keys, values))
        return self.head(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)), keys, values


def test_a_decoding_step_is_one_native_call_that_copies_no_grouped_heads(plans):
    fast, cache = compiled(model := Decoder()), torch.randn(2, 3, 2, 4, 8).unbind()
    cache = [own.clone() for own in cache]
    for tokens in torch.randint(50, (12, 3, 1)).unbind():
        assert_same(ours := fast(tokens.clone(), *cache), model(tokens, *cache))
        cache = ours[1:]
    assert rlsched.report(fast).served == 10
    ((groups, *_),) = plans[-1]._steps
    assert not any(ref.shape[1:3] == (2, 3) for group in groups for ref in group.outputs)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
@pytest.mark.parametrize("counts", [(1, 2), (2, 1)])
def test_a_home_serves_another_thread_count_without_measuring(counts, monkeypatch, tmp_path):
    monkeypatch.setattr("rlsched.graph.kernels.time_beside_pytorch", kernels_win)
    model, reports = nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128)), []
    for threads, rows in zip(counts, (30, 9), strict=True):
        torch.compiler.reset()
        options = {"trials": 2, "target": f"cpu:threads={threads}"}
        fast = torch.compile(model, backend="rlsched", dynamic=True, options=options)
        for x in (torch.randn(rows, 64), torch.randn(100, 64)):
            assert_same(fast(x), model(x))
        reports.append((rlsched.report(fast), {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.json")}))
        monkeypatch.setattr(Runner, "run", None)
    (first, before), (second, after) = reports
    assert first.measured and (second.measured, second.served) == (0, 1) and before == after


def test_a_forked_worker_uses_its_parents_packed_weights(plans):
    model = nn.Linear(64, 64)
    fast = torch.compile(model, backend="rlsched", dynamic=True, options={"trials": 0})
    for _ in range(2):
        fast(torch.randn(9, 64))
    before = packed_blocks(plans)
    if not (child := os.fork()):
        forks.follow_torch()
        is_right = torch.allclose(fast(x := torch.randn(77, 64)), model(x), atol=1e-4)
        os._exit(0 if is_right and packed_blocks(plans) == before != set() and rlsched.report(fast).served == 2 else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("groups", [1, 3])
def test_a_static_cache_is_read_only_as_far_as_its_mask_shows(groups):
    def step(q, new, keys, values, position):
        cached = (own.index_copy_(2, position, new) for own in (keys, values))
        k, v = (own[:, :, None].expand(-1, -1, groups, -1, -1).flatten(1, 2) for own in cached)
        return F.scaled_dot_product_attention(q, k, v, (torch.arange(40) <= position)[None, None, None])

    fast, caches = compiled(step), [torch.randn(1, 2, 40, 8) for _ in range(2)]
    for position in (5, 0, 1, 17, 39):
        q, new, place = torch.randn(1, 2 * groups, 1, 8), torch.randn(1, 2, 1, 8), torch.tensor([position])
        ours = [own.clone() for own in caches]
        for own in ours if position != 5 else ():
            own[:, :, position + 2 :] = torch.nan
        assert_same(fast(q, new, *ours, place), step(q, new, *caches, place))
    assert rlsched.report(fast).served == 4


def test_windows_without_padding_run_in_kernels_at_any_length():
    model = nn.Sequential(nn.Conv1d(1, 4, 10, 5), nn.GELU(), nn.Conv1d(4, 4, 3, 2)).eval()
    fast = compiled(model, True)
    for length in (300, 301, 77, 1000):
        assert_same(fast(x := torch.randn(1, 1, length)), model(x))
    assert rlsched.report(fast).served == 3 and not rlsched.report(fast).left


def test_a_layer_of_a_fixed_size_after_a_stride_runs_in_kernels_at_each_length_that_fits():
    model = nn.Sequential(nn.Conv1d(2, 4, 4, 4), nn.LayerNorm(5), nn.Linear(5, 3)).eval()
    fast = compiled(model, True)
    for length in (21, 20, 23, 22):
        assert_same(fast(x := torch.randn(1, 2, length)), model(x))
    assert rlsched.report(fast).served == 3 and not rlsched.report(fast).left


@pytest.mark.parametrize("seed", [*range(4), 74, 272])
def test_random_programs_at_several_sizes(seed):
    with torch.enable_grad():
        check_program(seed, varies=True)


def test_attentions_on_parts_of_one_cache_and_a_mask_that_is_written():
    def step(q, keys, position, mask, tail):
        keys.index_copy_(2, position, q)
        short = F.scaled_dot_product_attention(q, keys[:, :, :32], keys[:, :, :32], mask[..., :32])
        before = F.scaled_dot_product_attention(q, keys, keys, mask)
        tail.fill_(True)
        return short, before, F.scaled_dot_product_attention(q, keys, keys, mask)

    fast, q, keys = compiled(step), torch.randn(1, 2, 1, 8), torch.randn(1, 2, 64, 8)
    for count in (64, 5):
        masks = [(torch.arange(64) < count).view(1, 1, 1, 64).clone() for _ in range(2)]
        ours, theirs = (
            run(q, keys, torch.tensor([3]), own, own[..., 20:]) for run, own in zip((fast, step), masks, strict=True)
        )
        assert_same(ours, theirs)
    assert rlsched.report(fast).served == 1


def test_a_counter_from_zero_and_a_spent_budget_get_a_range():
    fast, x = compiled(lambda x, position: (x + position).relu(), seconds=60), torch.randn(9)
    for position in range(8):
        assert_same(fast(x, position), (x + position).relu())
        finish_compiling()
        rlsched.report(fast).seconds = 61
    assert rlsched.report(fast).served == 4
