"""A seeded slice of `make conformance`, against what the manual says of each operator."""

import random
import re

import pytest

from tests import ROOT
from tests.frontend.conformance import REFUSED, RIGHT, WRONG, by_kernel, by_reference, operators, verdict


def listed():
    _, right, refused = re.split("## .*", (ROOT / "docs" / "operators.md").read_text())
    return {RIGHT: re.findall("`(.+?)`", right), REFUSED: re.findall("`(.+?)`", refused.split("\n\n")[-1])}


@pytest.mark.parametrize(
    ("kind", "count", "run"),
    [(RIGHT, 16, by_kernel), pytest.param(RIGHT, 120, by_reference, marks=pytest.mark.slow), (REFUSED, 40, by_kernel)],
)
def test_operators_are_as_the_manual_lists_them(kind, count, run):
    ops = operators()
    names = random.Random(count).sample([name for name in listed()[kind] if name in ops], count)
    found = {name: verdict(ops[name], 4, run) for name in names}
    assert {name: own for name, own in found.items() if own[0] != kind} == {}


def test_a_wrong_result_is_seen():
    assert verdict(operators()["sin"], 1, lambda function, tensors: function(*tensors) + 0.01)[0] == WRONG
