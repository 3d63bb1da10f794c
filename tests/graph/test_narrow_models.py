"""Models in narrow floats, under autocast, and as torchao quantises them."""

import copy

import pytest
import torch
from torch import nn
from torchao import quantization as ao

import rlsched
from rlsched.frontend import aten
from tests.graph.common import compiled

CONFIGS = {
    "int8 weights": ao.Int8WeightOnlyConfig(),
    "int8": ao.Int8DynamicActivationInt8WeightConfig(),
    "int4 weights": ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(32)),
    "int8 by int4": ao.Int8DynamicActivationIntxWeightConfig(
        weight_dtype=torch.int4, weight_granularity=ao.PerGroup(32)
    ),
}


@pytest.fixture(autouse=True)
def _for_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def layers():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.LayerNorm(96), nn.Linear(96, 32)).eval()


def served(model, x):
    fast = compiled(model)
    fast(x)
    result, report = fast(x), rlsched.report(fast)
    assert report.served == 1 and not report.left and not report.outside
    return result


def assert_right(ours, theirs, exact):
    assert ours.dtype == theirs.dtype and (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_in_narrow_floats(dtype):
    convolution = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(2)]
    model, x = nn.Sequential(*convolution, layers()).eval().to(dtype), torch.randn(2, 3, 8, 8).to(dtype)
    assert_right(served(model, x), model(x), copy.deepcopy(model).double()(x.double()))


def test_a_model_under_autocast():
    model, x = layers(), torch.randn(5, 64)

    def function(x):
        return torch.einsum("ij,kj->ik", model(x), x[:, :32])

    with torch.autocast("cpu"):
        ours, theirs = served(function, x), function(x)
    assert_right(ours, theirs, function(x))
    torch.testing.assert_close(served(function, x), function(x))


@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=pytest.mark.slow), torch.bfloat16])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_quantised_model_keeps_its_weights_narrow(name, dtype):
    exact, x = layers().to(dtype), torch.randn(2, 5, 64).to(dtype)
    ao.quantize_(model := copy.deepcopy(exact), CONFIGS[name])
    ours, theirs = served(model, x), model(x)
    assert_right(ours, theirs, exact.double()(x.double()))
    assert (ours - theirs).norm() < (0.03 if dtype == torch.bfloat16 else 0.003) * theirs.norm()
    products = [own for own in rlsched.operators(model, [x]) if any(b.size == 64 * 96 for b in own.inputs)]
    assert [b.dtype for own in products for b in own.inputs if b.size == 64 * 96] == ["int8"]
    assert ("uint4" in str(products[0])) == ("int4" in name)


def test_a_weight_that_outgrows_four_bits_is_compiled_again():
    ao.quantize_(model := layers(), CONFIGS["int4 weights"])
    fast, x = compiled(model), torch.randn(3, 64)
    fast(x), fast(x)
    model[0].weight.qdata[5, 7] = 100
    for _ in range(2):
        torch.testing.assert_close(fast(x), model(x))
    assert rlsched.report(fast).served == 2


def test_a_graph_that_magnifies_its_roundings_is_kept_unless_it_is_wrong(monkeypatch):
    def served():
        torch.compiler.reset()
        fast = compiled(lambda x: ((x * 7.1).sin() * 7.1).sin().tanh())
        for _ in range(2):
            fast(torch.randn(64, 64).bfloat16())
        return rlsched.report(fast).served

    assert served() == 1
    with monkeypatch.context() as patch, pytest.warns(match="differed from PyTorch's"):
        patch.setattr("rlsched.graph.check._MOST_SPREAD", 0)
        assert served() == 0
    monkeypatch.setitem(aten._RULES, "tanh", aten._RULES["sigmoid"])
    with pytest.warns(match="differed from PyTorch's"):
        assert served() == 0
