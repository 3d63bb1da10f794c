import importlib.util
import os

import pytest

import rlsched
from tests import ROOT
from tests.measure.cluster.nodes import can_isolate, run_isolated


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
@pytest.mark.slow
def test_two_nodes_of_which_one_is_killed():
    if not can_isolate() or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores, unshare and ip")
    done = run_isolated("tests.measure.cluster.scenario", cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert not done.returncode, done.stderr[-4000:]


@pytest.mark.parametrize("address", ["", 6379])
def test_a_bad_address_is_explained(address):
    with pytest.raises(rlsched.Error, match="is not an address"):
        rlsched.tune("row_sum:m=4,n=4", ray=address)
