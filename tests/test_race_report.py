"""The race's table, which the README's headline comes from."""

import importlib

import pytest

from tests import ROOT


@pytest.fixture
def cells(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    table = importlib.import_module("race_report").table
    return lambda rows: [line[2:-2].split(" | ") for line in table(rows).splitlines()[2:]]


def row(**seconds):
    tuning = {"rlsched": 4, "rlsched 0": 1, "tvm": 100, "trained-tvm": 200}
    seconds = {name.replace("_tvm", "-tvm").replace("_0", " 0"): times for name, times in seconds.items()}
    return {"seconds": seconds, "tuning": tuning, "limit": 0.5, "bound": "FMA"}


def test_each_summary_takes_the_tvm_that_is_better_by_its_own_measure(cells):
    raced = row(rlsched=[1, 1, 1], rlsched_0=[2.5, 2.5, 2.5], tvm=[2, 8, 8], trained_tvm=[3, 3, 3])
    _, medians, fastest = cells({"a": raced})
    assert medians == ["geometric mean", "", "50%", "**3.00**", "4", "200", "1.00 (**1/200**)"]
    assert fastest == ["by fastest rounds", "", "", "2.00", "4", "100", "4.00 (1/25)"]


def test_the_mean_time_to_pass_tvm_says_when_it_leaves_workloads_out(cells):
    won, lost, means, _ = cells({"a": row(rlsched=[1, 1], tvm=[4, 4]), "b": row(rlsched=[4, 4], tvm=[1, 1])})
    assert (won[-1], lost[-1], means[3], means[-1]) == ("4.00 (1/25)", "never", "**1.00**", "4.00 (**1/25**), on 1")
    assert cells({"b": row(rlsched=[4, 4], tvm=[1, 1])})[1][-1] == "never"
