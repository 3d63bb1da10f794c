"""Nothing falls back to PyTorch in silence."""

import copy
import json
import warnings

import pytest
import torch
from torch import nn

import rlsched
from rlsched.cli import main
from tests.graph.common import compiled


def said(function, *calls):
    """rlsched's warnings over these calls."""
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        for x in calls:
            function(x)
    return [str(warning.message) for warning in caught if "rlsched" in str(warning.message)]


def test_each_model_counts_its_own_calls_although_they_share_a_graph():
    first, second, x = compiled(model := nn.Linear(8, 32)), compiled(nn.Linear(8, 32)), torch.randn(6, 8)
    assert "model.forward = torch.compile" in str(rlsched.report(first))
    assert not said(first, x, x, x) + said(second, x)
    twin = copy.deepcopy(first)
    assert not said(twin, x, x)
    reports = list(map(rlsched.report, (first, second, twin)))
    assert [(own.served, own.missed.total(), len(own.rows)) for own in reports] == [(2, 1, 1), (1, 0, 1), (2, 0, 1)]
    assert "2 of 3 calls of graphs ran in kernels\nmissed: 1 x it was the first call" in str(rlsched.report(model))
    for other in (nn.Linear(1, 1), torch.compile(model, backend="eager").forward, 3):
        with pytest.raises(rlsched.Error, match="has not been compiled with rlsched"):
            rlsched.report(other)


def test_shapes_that_keep_changing_are_counted_and_said_once():
    layer = nn.Linear(8, 32)
    fast = compiled(lambda x: layer(x) / x.shape[0] ** 0.5)
    (message,) = said(fast, *(torch.randn(rows, 8) for rows in range(6, 46)))
    assert "most of this model" in message and "pad the inputs" in message
    report = rlsched.report(fast)
    assert (report.served, report.missed["its shape had not come often enough to be compiled"]) == (0, 38)


def test_an_earlier_warning_does_not_hide_that_most_calls_are_missed():
    layer = nn.Linear(8, 32)
    first, second = said(
        compiled(lambda x: layer(x).double().exp() / x.shape[0] ** 0.5), *(torch.randn(n, 8) for n in range(6, 46))
    )
    assert "float64" in first and "pad the inputs" in second


def test_the_report_is_found_through_decorators():
    class Decorated(nn.Linear):
        forward = torch.no_grad()(compiled(lambda self, x: x @ self.weight.T))

    assert not said(model := Decorated(8, 32), *torch.randn(3, 6, 8))
    assert [rlsched.report(own).served for own in (model, model.forward)] == [2, 2]


def test_a_model_of_which_torch_makes_no_graph():
    (message,) = said(fast := compiled(nn.LSTM(8, 8)), *torch.randn(3, 5, 8))
    assert "recurrent layers" in message
    assert rlsched.report() is rlsched.report(fast)
    assert rlsched.report(fast).missed == {"torch.compile made no graph of it": 3}


def test_weights_that_go_to_an_operator_without_a_kernel():
    layer = nn.Linear(32, 32, bias=False)
    (message,) = said(compiled(lambda x: torch.linalg.solve(layer.weight, x).relu()), *torch.randn(2, 32, 4))
    assert "linalg_solve has no kernel" in message


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 8)), nn.Linear(8, 32)

    def forward(self, encoded):
        return self.decoder(encoded)

    def generate(self, x):
        return self(self.encoder(x))


def test_a_part_that_the_compiled_forward_never_calls_is_named():
    model, x = Translator(), torch.randn(6, 8)
    model.forward = compiled(model.forward)
    (message,) = said(model.generate, x, x)
    assert "Translator.encoder" in message and rlsched.report(model).outside == ["Translator.encoder"]
    model = Translator()
    for part in (model, model.encoder):
        part.forward = compiled(part.forward)
    assert not said(model.generate, x, x)
    report = rlsched.report(model)
    assert (report.served, len(report.rows), report.outside) == (3, 3, [])


def test_the_model_command(tmp_path, monkeypatch, capfd):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        return stop.value.code, *capfd.readouterr()

    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_models.py").write_text(
        "import os, torch\n"
        "once = lambda: (lambda x, left=[1]: x * left.pop(), torch.randn(6, 8))\n"
        "make = lambda: print(os.system('echo loading')) or (torch.nn.Linear(8, 32), {'input': torch.randn(6, 8)})\n"
        "misfit = lambda: (torch.nn.Linear(8, 32), torch.randn(6, 9))\n"
        "alone = lambda: torch.nn.Linear(8, 32)\n"
    )
    found = json.loads(run("model", "my_models:make", "--trials", "0", "--json")[1])
    assert found["served"] >= 5 and [row["workload"] for row in found["rows"]] == ["linear 6x8 32x8"]
    assert found["speedup"] == found["eager_seconds"] / found["compiled_seconds"]
    assert "calls of graphs ran in kernels" in run("model", "my_models:make", "--trials", "0")[1]
    for arguments, message in [
        (["my_models:misfit"], "fails on its inputs"),
        (["my_models:once"], "fails on its inputs"),
        (["my_models:alone"], "must return (model, inputs)"),
        (["my_models:torch"], "give a function of no arguments"),
        (["my_models:make", "--trials", "-1"], "give a whole number"),
        (["my_models:make", "--target", "tpu"], "tpu"),
    ]:
        code, _, error = run("model", *arguments)
        assert code == 1 and message in error
    assert run("--version")[:2] == (0, f"rlsched {rlsched.__version__}\n")
