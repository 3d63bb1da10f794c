"""A model's layouts and fusions are choices."""

import pytest
import torch
from torch import nn

import rlsched
from rlsched.graph import choosing
from rlsched.graph.choosing import Choosing
from tests.graph.common import check

BLOCKED, MERGED = {"images of 9 by 9": "channels in blocks"}, {"layers from 24 to 24 and 8 and 8": "merged"}


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.point = nn.Conv2d(3, 128, 3), nn.Conv2d(128, 128, 1)
        self.depthwise, self.last = nn.Conv2d(128, 128, 3, padding=1, groups=128), nn.Conv2d(128, 5, 3)

    def forward(self, x):
        x = self.first(x).relu()
        return self.last(self.depthwise(self.point(x)) + x)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(24, 24), nn.Linear(24, 8), nn.Linear(24, 8)

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 8)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return nn.functional.scaled_dot_product_attention(q, k.tanh(), v, enable_gqa=True)


def images():
    return (torch.randn(2, 3, 11, 11),)


def tokens():
    return (torch.randn(2, 7, 24),)


def store(monkeypatch, taken):
    monkeypatch.setattr(choosing.cache, "read_cut", lambda *_: taken)


@pytest.mark.parametrize(
    ("model", "make", "taken", "workload"),
    [
        (Residual, images, BLOCKED, "in blocks"),
        (Residual, images, {"images of 9 by 9": "PyTorch's order"}, "conv2d 2x128x9x9 128x128x1x1"),
        (Heads, tokens, MERGED, "linear 14x24 40x24"),
    ],
)
def test_each_choice_gives_the_same_results_and_sees_new_weights(monkeypatch, model, make, taken, workload):
    store(monkeypatch, taken)
    report = rlsched.report(fast := check(module := model().eval(), make))
    assert report.choices == [f"{key}: {option}" for key, option in taken.items()] and not report.left
    assert any(workload in row.workload for row in report.rows), report
    with torch.no_grad():
        for weight in module.parameters():
            weight.mul_(-1.5)
        torch.testing.assert_close(fast(*(inputs := make())), module(*inputs), rtol=1e-3, atol=1e-3)


def test_blocks_are_dropped_if_pytorch_would_have_to_read_them(monkeypatch):
    store(monkeypatch, BLOCKED)
    choose = choosing.choose

    def losing_one(*arguments):
        entries = choose(*arguments)
        entries[-1].comparison.problem = "it failed" * ("in blocks" in entries[-1].workload.name)
        return entries

    monkeypatch.setattr(choosing, "choose", losing_one)
    assert rlsched.report(check(Residual().eval(), images)).choices == []


@pytest.mark.parametrize(("gain", "is_faster"), [(0.2, True), (0.2, False), (-0.2, True)])
def test_a_choice_is_taken_if_predicted_and_measured_faster_and_is_then_stored(monkeypatch, gain, is_faster):
    timed = []

    def time_kernels(kernels, *_):
        timed.append(len(kernels))
        return {g: 100.0 if not is_faster and g.ops[0].name == "cat" else 1.0 for g in kernels}

    monkeypatch.setattr(Choosing, "_gain", lambda *_: gain)
    monkeypatch.setattr(choosing, "time_kernels", time_kernels)
    monkeypatch.setattr(choosing.cache, "_CLEAR_WIN", 1e9)
    model = Heads().eval()
    first = rlsched.report(check(model, tokens, 2, trials=1))
    assert len(first.choices) == (gain > 0 and is_faster) and len(timed) == (gain > 0)
    torch.compiler.reset()
    second = rlsched.report(check(model, tokens, 2, trials=1))
    assert (second.choices, second.measured, len(timed)) == (first.choices, 0, gain > 0)
