"""What published models do besides their layers, with nothing left to PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import return_and_correct_aliasing

import rlsched
from rlsched.graph import kernels
from tests.graph.common import assert_same, check, compiled


def check_all_kernels(model, make):
    report = rlsched.report(check(model, make))
    assert not report.left and report.served == 2 and not any(row.reason for row in report.rows)
    return report


def test_embeddings_masks_and_positions():
    words, places = nn.Embedding(30, 16), nn.Embedding(9, 16)

    def function(ids):
        mask, _ = ids != 0, torch.rand([])  # Some models draw a number for dropping layers, and ignore it.
        x = words(ids) + places(mask.long().cumsum(1) * mask)
        seen = mask[:, None] & (torch.arange(8)[:, None] >= torch.arange(8))
        return F.scaled_dot_product_attention(x, x, x, seen)[torch.arange(2), mask.sum(1) - 1]

    check_all_kernels(function, lambda: [torch.randint(1, 30, (2, 8)) * (torch.arange(8) < 6)])
    with torch.no_grad(), pytest.raises(IndexError, match="out of range"):
        compiled(function)(torch.full((2, 8), 30))
    assert rlsched.report().served == 0 and rlsched.report().missed.total() == 0


@pytest.mark.filterwarnings("ignore:rlsched leaves")
def test_a_kernel_that_looks_up_is_compared_with_pytorch(monkeypatch):
    times, compare = {}, kernels.time_beside_pytorch
    monkeypatch.setattr(kernels, "time_beside_pytorch", lambda *given: times.update(compare(*given)) or times)
    with torch.no_grad():
        compiled(nn.EmbeddingBag(50, 16), trials=1)(torch.randint(50, (12,)), torch.tensor([0, 5, 7]))
    assert any(group.flags for group in times)


def test_a_bad_index_raises_from_a_kernel():
    fast = check(table := nn.Embedding(5, 8), lambda: [torch.randint(5, (3,))])
    with torch.no_grad():
        with pytest.raises(IndexError) as raised:
            fast(torch.tensor([1, 5, 2]))
        assert isinstance(raised.value, rlsched.Error)
        assert_same(fast(ids := torch.tensor([4, 0, 0])), table(ids))


@pytest.mark.parametrize("is_norm_first", [False, True])
def test_pytorchs_fused_transformer_layers(is_norm_first):
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, norm_first=is_norm_first).eval()
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    mask = padding if is_norm_first else None
    check_all_kernels(lambda x: encoder(x, src_key_padding_mask=mask), lambda: [torch.randn(2, 5, 16)])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_that_would_drop_its_padding_gives_the_same_tokens():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])

    def function(x, padding):
        return encoder(x, src_key_padding_mask=padding)

    with torch.no_grad():
        fast, kernel = compiled(function), rlsched.tune(function, (x, padding), trials=0)
        for own in (fast, fast, kernel):
            assert_same(own(x, padding)[~padding], function(x, padding)[~padding])
    assert rlsched.report(fast).served == 1 and not rlsched.report(fast).left


def test_pytorchs_fused_attention():
    attention = nn.MultiheadAttention(16, 2, batch_first=True).eval()
    check_all_kernels(
        lambda x: attention(x, x, x, attn_mask=torch.ones(5, 5).triu(1) > 0), lambda: [torch.randn(2, 5, 16)]
    )


def test_batch_norm_of_a_permuted_tensor_has_eagers_strides():
    norm = nn.BatchNorm1d(4).eval()
    check_all_kernels(lambda x: norm(x.permute(2, 1, 0)), lambda: [torch.randn(5, 4, 3)])


def test_resizing_between_convolutions():
    down, up = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(11, 4, 3, padding=1)

    def function(x):
        y = F.interpolate(down(x).relu(), scale_factor=2, mode="bilinear", align_corners=True)
        return F.pixel_shuffle(up(torch.cat([x, y], 1)), 2)

    check_all_kernels(function, lambda: [torch.randn(1, 3, 8, 10)])


def test_a_cache_is_written_in_place_at_the_cost_of_the_slice():
    def step(cache, x, at):
        cache[0].index_copy_(1, at, x.sin())
        cache[1, :, 5:7] = x
        return cache[:, :, :8].sum(2), cache

    def make():
        return [torch.randn(2, 3, 400, 16), torch.randn(3, 2, 16), torch.randperm(8)[:2]]

    check_all_kernels(step, make)
    assert max(own.points for own in rlsched.operators(step, make())) <= 2 * 3 * 8 * 16
    with torch.no_grad():
        fast, (cache, *rest) = compiled(step), make()
        for _ in range(2):
            version = cache._version
            assert fast(cache, *rest)[1].data_ptr() == cache.data_ptr() and cache._version > version


class Scaled(torch.Tensor):
    """Whole numbers and a scale, as a quantised weight has."""

    def __new__(cls, numbers, scale):
        return torch.Tensor._make_wrapper_subclass(cls, numbers.shape, numbers.stride(), dtype=scale.dtype)

    def __init__(self, numbers, scale):
        self.numbers, self.scale = numbers, scale

    def __tensor_flatten__(self):
        return ["numbers", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Scaled(**parts)

    def __repr__(self):
        return "Scaled"

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func in (torch.ops.aten.detach.default, torch.ops.aten.t.default):
            return return_and_correct_aliasing(func, args, {}, Scaled(func(args[0].numbers), args[0].scale))
        return func(*[x.numbers * x.scale if isinstance(x, Scaled) else x for x in args], **kwargs or {})


def test_a_tensor_subclass_is_unwrapped():
    layer = nn.Linear(8, 16)
    layer.weight = nn.Parameter(Scaled(torch.randint(-9, 9, (16, 8)), torch.tensor(0.25)), requires_grad=False)
    check_all_kernels(layer, lambda: [torch.randn(4, 8)])
    with torch.no_grad():
        fast, x = compiled(layer), torch.randn(4, 8)
        kernel = rlsched.tune(layer, (x,), trials=0)
        for _ in range(3):
            layer.weight.scale.mul_(2)
            assert_same([fast(x), kernel(x)], [layer(x)] * 2)


def fill_by_rows(x, at):
    rows = torch.zeros(2, 40, 16)
    for n in range(5):
        rows[n % 2, n] = x = (x + rows[0, n - 1]).tanh()
    rows[1, 8:12:2] += x
    rows[1].index_add_(0, at, x.expand(3, 16))
    return rows


def test_an_intermediate_is_filled_in_place():
    def make():
        return [torch.randn(16), torch.randint(40, (3,))]

    check_all_kernels(fill_by_rows, make)
    assert sum(own.points > 100 for own in rlsched.operators(fill_by_rows, make())) == 1


def test_an_intermediate_whose_old_values_are_needed_is_copied():
    def function(x):
        y = x.exp()
        old = y.clone()
        z = torch.select_scatter(y, x[0], 0, 3)
        y[1] = y[2]
        return z, y, old

    check_all_kernels(function, lambda: [torch.randn(20, 4)])
