"""A training run's folder: second commands, other people's files, damage, and resuming with other arguments."""

import shutil

import pytest
import safetensors.torch
import torch

import rlsched
from rlsched import Error
from rlsched.agents.models.inference import shipped_weights
from rlsched.agents.training.runs import Run
from rlsched.agents.training.settings import Settings
from rlsched.cost.analysis import FEATURES_VERSION

A, B, C, D = (f"row_sum:m={m},n=16" for m in (2, 3, 4, 5))
NINE = [f"row_sum:m=2,n={n}" for n in range(2, 11)]


def begin(folder, workloads=(), meanwhile=lambda: None, **options):
    """Train up to the first report of progress."""

    def stop(run, activity, done):
        if activity == "starting":
            meanwhile()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rlsched.train(folder, workloads, **{"target": "cpu", "progress": stop, **options})
    return Run.open(folder)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_second_training_is_refused_while_the_first_runs(tmp_path):
    def second():
        with pytest.raises(Error, match="another command is writing"):
            rlsched.train(tmp_path / "run", [B], target="cpu")

    assert [workload.name for workload in begin(tmp_path / "run", [A], second).train] == [A]
    assert len(begin(tmp_path / "run", [B]).train) == 2


@pytest.mark.parametrize("name", ["weights.safetensors", "start.safetensors", "records.sqlite", "run.json"])
@pytest.mark.parametrize("start_from", [None, "shipped"])
def test_someone_elses_file_is_left_alone(tmp_path, name, start_from):
    safetensors.torch.save_file({"mine": torch.ones(200)}, tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(Error, match=name):
        rlsched.train(tmp_path, [A], target="cpu", start_from=start_from)
    assert {name: data for name, data in contents(tmp_path).items() if name != ".lock"} == before


def test_someone_elses_weights_in_a_run_are_neither_used_nor_overwritten(tmp_path):
    run = begin(tmp_path / "run", [A])
    safetensors.torch.save_file({"mine": torch.ones(2)}, run.weights)
    for use in (run.agent, lambda: rlsched.train(run.folder)):
        with pytest.raises(Error, match="does not hold weights of rlsched's"):
            use()
    assert list(safetensors.torch.load_file(run.weights)) == ["mine"]


@pytest.mark.parametrize(("has_checksum", "byte"), [(True, b"\0"), (True, b"\xff"), (False, b"\xff")])
def test_damaged_weights_are_refused(tmp_path, has_checksum, byte):
    run = begin(tmp_path / "run", [A])
    if not has_checksum:
        safetensors.torch.save_file(
            safetensors.torch.load_file(run.weights), run.weights, {"features": str(FEATURES_VERSION)}
        )
    data = run.weights.read_bytes()
    run.weights.write_bytes(data[: len(data) // 2].ljust(len(data), byte))
    with pytest.raises(Error, match=r"weights.safetensors: the file is damaged"):
        rlsched.tune(A, target="cpu", trials=0, policy=run.folder)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"workloads": [A], "held_out": [B]}, ""),
        ({}, ""),
        ({"workloads": [C]}, "trains on 2 (1 new) and holds out 1 (0 new)"),
        ({"workloads": [A, B]}, "trains on 1 (0 new) and holds out 1 (0 new)"),
        ({"held_out": [D]}, "trains on 1 (0 new) and holds out 2 (1 new)"),
        ({"start_from": "shipped"}, ""),
        ({"start_from": "absent"}, "--start-from is ignored: there is no training run in absent"),
    ],
)
def test_resuming_with_other_arguments_is_said(tmp_path, capsys, options, said):
    begin(tmp_path / "run", [A], held_out=[B], start_from="shipped")
    begin(tmp_path / "run", **options)
    printed = capsys.readouterr().err
    assert said in printed and bool(printed) == bool(said)


def test_the_same_command_resumes_in_silence_and_another_start_does_not(tmp_path, capsys):
    source = begin(tmp_path / "source", [A], start_from="random")
    for _ in range(2):
        assert len(begin(tmp_path / "run", NINE, start_from=source.folder).held_out) == 2
    assert capsys.readouterr().err == ""
    shutil.copy(shipped_weights("cpu"), source.weights)
    begin(tmp_path / "run", start_from=source.folder)
    assert "did not begin with the present weights" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{"workloads": NINE}, {"suite": "matmul"}])
def test_nothing_is_held_out_on_request(tmp_path, options):
    assert not begin(tmp_path / "run", held_out=(), **options).held_out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"held_out": [A]}, "cannot hold it out"),
        ({"target": "cuda:sm_90", "learning": 1}, "leave out --target"),
        ({"mode": "free"}, "is a run in guided mode"),
        ({"settings": {"policy_width": 8}}, "have policy_width="),
    ],
)
def test_what_a_run_cannot_take_is_refused(tmp_path, options, message):
    before = contents(begin(tmp_path / "run", [A]).folder)
    with pytest.raises(Error, match=message):
        rlsched.train(tmp_path / "run", **options)
    assert contents(tmp_path / "run") == before


def test_settings_and_seed_are_saved_and_a_later_command_keeps_those_that_it_leaves_out(tmp_path):
    begin(tmp_path / "run", [A], settings={"clip": "0.1", "episodes": 3}, seed=7)
    run = begin(tmp_path / "run", settings={"episodes": 5})
    assert (run.settings, run.seed) == (Settings(clip=0.1, episodes=5, cost_model_width=128), 7)
