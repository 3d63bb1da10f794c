"""Files of each version of each stored format. Every later release must open them, so they are never made again."""

import contextlib
import lzma
import shutil
from pathlib import Path

import numpy as np
import pytest

import rlsched
from rlsched.agents.models.inference import read_weights, shipped_weights
from rlsched.agents.training.runs import Run
from rlsched.graph import cache
from rlsched.measure.pool import Failure
from rlsched.measure.records import Records
from rlsched.schedule import replay
from rlsched.space import Space
from rlsched.workloads.specs import parse_spec

FORMATS = Path(__file__).parent / "data" / "formats"


def test_a_saved_kernel_of_version_1():
    """It is `lambda x: (relu(x @ w), x.sum(1))`, with `w` captured."""
    kernel = rlsched.load(FORMATS / "kernel-1.json")
    x, w = np.arange(15, dtype=np.float32).reshape(3, 5) - 7, np.arange(40).reshape(5, 8) % 7 - 3
    product, sums = kernel(x)
    np.testing.assert_array_equal(product, np.maximum(x @ w, 0))
    assert sums.tolist() == [-25, 0, 25]


def test_records_of_version_1(tmp_path):
    workload = parse_spec("matmul:m=8,n=8,k=8")
    with contextlib.closing(Records(shutil.copy(FORMATS / "records-1.sqlite", tmp_path))) as records:
        ((stored, setting),) = records.contents()
        timed, failed = records.find(workload, setting)
    assert stored == workload
    assert (timed.latency, timed.retimed, timed.failure, timed.choices) == (2e-6, 3e-6, None, {"unroll": 0})
    assert (failed.latency, failed.failure) == (None, Failure("run timeout", "it did not finish in time"))
    assert "for j.1 in vector(4)" in str(replay(workload, timed.trace))


def test_a_training_run_of_version_1(tmp_path):
    """Without its weights, which are learned again from the records."""
    run = Run.open(shutil.copytree(FORMATS / "run-1", tmp_path / "run"))
    ((task, records),) = run.data(run.records()).items()
    assert task.workload == parse_spec("matmul:m=16,n=24,k=8") and str(task.target) == "cpu:avx2,threads=1"
    assert len(records) == 16 and run.rounds == 1 and Space(task.workload, task.target).rejects_nothing
    assert rlsched.tune("matmul:m=8,n=8,k=8", target="cpu", trials=0, policy=run.folder).report["guide"].endswith("run")
    assert run.weights.exists()


def test_weights_of_features_2_are_kept_and_their_run_is_learned_again(tmp_path):
    """Their values are a pattern, so that the file is small."""
    run, old = Run.open(shutil.copytree(FORMATS / "run-1", tmp_path / "run")), FORMATS / "weights-2.safetensors.xz"
    run.weights.write_bytes(lzma.decompress(old.read_bytes()))
    assert rlsched.tune("matmul:m=8,n=8,k=8", target="cpu", trials=0, policy=run.folder).report["guide"].endswith("run")
    assert run.old_weights.read_bytes() == lzma.decompress(old.read_bytes())
    assert read_weights(run.weights).keys() == read_weights(shipped_weights("cpu")).keys()
    assert rlsched.train(run.folder, learning=1, settings={"updates": 1}).rounds == 2
    assert run.old_weights.read_bytes() == lzma.decompress(old.read_bytes())


def test_a_verdict_of_version_1():
    comparison = cache.read(FORMATS / "verdict-1.json")
    assert comparison.covers(16, 60) and not comparison.covers(17, None) and "measured faster" in comparison.reason
    assert "for j.1 in vector(4)" in str(replay(parse_spec("matmul:m=8,n=8,k=8"), comparison.trace))


def test_a_saved_kernel_of_version_2():
    """It is `lambda cache, row, at: cache.index_add_(0, at, row).sum(1)`."""
    kernel, cache, row = (
        rlsched.load(FORMATS / "kernel-2.json"),
        np.ones((3, 4), np.float32),
        np.ones((1, 4), np.float32),
    )
    assert kernel(cache, row, np.array([1])).tolist() == [4, 8, 4] and cache[:, 0].tolist() == [1, 2, 1]
    with pytest.raises(IndexError):
        kernel(cache, row, np.array([3]))


def test_a_training_run_of_version_2(tmp_path):
    """Without its weights, as for version 1."""
    run = Run.open(shutil.copytree(FORMATS / "run-2", tmp_path / "run"))
    ((task, records),) = run.data(run.records()).items()
    assert task.workload == parse_spec("matmul:m=16,n=24,k=8") and len(records) >= 8
    assert (run.from_random, run.seed, run.settings.learning_rate) == (True, 3, 0.002)
    assert rlsched.tune("matmul:m=8,n=8,k=8", target="cpu", trials=0, policy=run.folder).report["guide"].endswith("run")
