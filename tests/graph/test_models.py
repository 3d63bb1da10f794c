"""Small models of the usual kinds: eager's answer, and the kernels that they should be cut into."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rlsched
from rlsched.frontend.tape import Ref, Value
from rlsched.graph.arena import place
from rlsched.graph.layouts import reshaped
from tests.graph.common import check
from tests.graph.fuzz import check_program


def workloads():
    return sorted((row.workload.split()[0], row.calls) for row in rlsched.report().rows)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.Conv2d(8, 8, 1))
        self.layers[1].running_mean.normal_()
        self.layers[1].running_var.uniform_(0.5, 2)

    def forward(self, x):
        y = self.layers(x)
        y += x
        return y.relu_()


def convolutional():
    stem, head = [nn.Conv2d(3, 8, 3, 2), nn.MaxPool2d(2)], [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)]
    return nn.Sequential(*stem, Residual(), Residual(), *head).eval()


def test_a_convolutional_network_is_all_kernels_and_each_is_made_once():
    check(convolutional(), lambda: [torch.randn(2, 3, 22, 26)])
    assert {("conv2d+batch_norm+relu", 2), ("conv2d+add+relu", 2)} < set(workloads())
    assert len(workloads()) == 6 and not rlsched.report().left


def test_channels_stay_innermost_between_convolutions():
    found = rlsched.operators(convolutional(), [torch.randn(2, 3, 22, 26)])
    middle = next(workload for workload in found if "batch_norm" in workload.name)
    assert middle.inputs[0].shape == middle.outputs[0].shape == (2, 5, 6, 8)
    assert not any("sqrt" in str(workload) for workload in found)


class Encoder(nn.Module):
    def __init__(self, written_out):
        super().__init__()
        self.embed, self.qkv, self.out = nn.Embedding(20, 16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.norm, self.written_out = nn.LayerNorm(16), written_out

    def forward(self, tokens):
        x, mask = self.embed(tokens), (tokens > 3)[:, None, None]
        q, k, v = (part.unflatten(2, (2, 8)).transpose(1, 2) for part in self.qkv(x).chunk(3, 2))
        if self.written_out:
            y = (q @ k.transpose(2, 3) / 8**0.5).masked_fill(~mask, -1e9).softmax(-1) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, mask)
        return self.norm(x + F.gelu(self.out(y.transpose(1, 2).flatten(2))))


@pytest.mark.parametrize("written_out", [False, True])
def test_attention_is_one_kernel_with_its_mask(written_out):
    check(Encoder(written_out).eval(), lambda: [torch.randint(20, (2, 7))])
    attention = "matmul+div+masked_fill+softmax" if written_out else "scaled_dot_product_attention"
    assert {(attention, 1), ("linear+gelu+add", 1), ("layer_norm", 1)} < set(workloads())
    assert not rlsched.report().left


@pytest.mark.parametrize("seed", range(6))
def test_random_programs(seed):
    check_program(seed)


def test_a_view_is_reshaped_exactly_when_torch_can():
    base, draw = torch.arange(720.0).view(4, 6, 5, 6), torch.Generator().manual_seed(0)
    for _ in range(300):
        order, (start, step) = torch.randperm(4, generator=draw).tolist(), torch.randint(1, 3, (2,), generator=draw)
        view = base[:, :, :, start - 1 :: step].permute(order)
        ref = Ref(Value(base.dtype, base.device, 720), tuple(view.shape), view.stride(), view.storage_offset())
        for dim in range(3):
            flat = view.flatten(dim, dim + 1)
            found = reshaped(ref, flat.shape)
            assert torch.equal(found.of(base), flat) if found else flat._base is not base._base


def test_the_arena_reuses_only_what_is_dead():
    a, b, c, d = (Value(torch.float32, torch.device("cpu"), size) for size in (32, 16, 32, 48))
    offsets, size = place({a: (0, 1), b: (1, 3), c: (2, 2), d: (3, 4)}, 10, lambda value: value.nbytes)
    assert ([offsets[value] for value in (a, b, c, d)], size) == ([64, 192, 64, 256], 448)
