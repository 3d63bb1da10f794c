"""The benchmark of growth, which uses the environment's internals and so can go stale."""

import importlib

from tests import ROOT


def test_it_times_every_step(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    times = importlib.import_module("scaling").seconds("products", 2, 16)
    assert len(times) == 6 and min(times.values()) > 0
