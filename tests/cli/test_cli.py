"""The command line, in processes of its own."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from rlsched import targets
from rlsched.measure.records import Records, home
from rlsched.workloads.operators import OPERATORS

SPEC = "matmul:m=24,n=40,k=16"
QUICK = ("--target", "cpu", "--strategy", "random")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(*arguments):
    # A shell ignores SIGINT in a background job, and so would its descendants.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        command = [sys.executable, "-m", "rlsched", *arguments]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    finally:
        signal.signal(signal.SIGINT, previous)


def finish(process, status):
    try:
        out, err = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == status, err
    assert "Traceback" not in err
    return out, err


def run(*arguments):
    return finish(start(*arguments), 0)[0]


def trials_in(path):
    if not os.path.exists(path):
        return 0
    with contextlib.closing(Records(path)) as records:
        return sum(len(records.find(*pair)) for pair in records.contents())


def interrupt(process, store):
    """Once it has measured something."""
    deadline = time.monotonic() + 100
    while trials_in(store) < 3 and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    return finish(process, 130)


def test_tune_prints_one_json_object_and_show_explains_the_winner():
    out, err = finish(start("tune", SPEC, *QUICK, "--trials", "4", "--json", "--save", "k.json"), 0)
    report = json.loads(out)
    assert err == ""
    assert (report["workload"], report["trials"], report["failed"]) == (SPEC, 4, 0)
    assert report["target"] == str(targets.resolve("cpu"))
    assert 0 < report["latency"] < report["tune_seconds"]
    from_records, from_file = run("show", SPEC, "--target", "cpu"), run("show", "k.json", "--phases", "--no-source")
    for text in (from_records, from_file):
        assert "== loop nest ==" in text
        assert all(f"\n{key} = {value} " in text for key, value in report["moves"].items())
    assert "define void @rlsched_run" in from_records
    assert re.search(r"\d% of the (FMA|memory) roofline", from_records) and "roofline" not in from_file
    shares = re.search(r"\nout0.vector_axis = \w+ +\((.*)\)", from_records)[1]
    assert sum(map(int, re.findall(r"(\d+)%", shares))) == pytest.approx(100, abs=2)
    assert "== after <vectorize> ==" in from_file
    assert "== source ==" not in from_file


@pytest.mark.slow
def test_ctrl_c_in_tune_reports_the_best_and_the_next_run_resumes():
    store = home() / "records.sqlite"
    out, err = interrupt(start("tune", SPEC, *QUICK, "--trials", "10000", "--json"), store)
    kept = trials_in(store)
    assert out == ""
    assert err.startswith(f"interrupted: {kept} trials are stored, the best at ")
    assert f"{kept + 1} trials (1 new)" in run("tune", SPEC, *QUICK, "--trials", str(kept + 1))


@pytest.mark.slow
def test_training_survives_ctrl_c_resumes_and_guides_a_tune(tmp_path):
    command, store = ("train", SPEC, "--target", "cpu", "--out", "run"), tmp_path / "run" / "records.sqlite"
    assert "the same command resumes it" in interrupt(start(*command, "--minutes", "5"), store)[0]
    kept = trials_in(store)
    assert "--policy run" in run(*command, "--minutes", "0.02")
    assert trials_in(store) > kept >= 3
    assert list((tmp_path / "run").glob("events.out.tfevents.*"))
    report = json.loads(run("tune", "matmul:m=17,n=33,k=9", "--target=cpu", "--policy=run", "--trials=2", "--json"))
    assert (report["guide"], report["trials"], report["failed"]) == ("policy from run", 2, 0)


def test_ops_lists_every_operator_with_an_example():
    assert run("ops").splitlines()[1::2] == [f"    {operator.example}" for operator in OPERATORS.values()]


def test_doctor_checks_each_kind_of_device():
    lines = dict(line.split(": ", 1) for line in run("doctor").splitlines())
    assert lines["records"] == str(home())
    assert lines["cpu"].endswith("gives the right result")
    assert ("no CUDA device" in lines["cuda"]) == (targets.device_count() == 0)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("tune matmull:m=8,n=8,k=8", "did you mean 'matmul'"),
        ("tune matmul:m=8,n", "matmul:m="),
        ("tune matmul:m=0,n=8,k=8", "1 or more|positive"),
        ("tune matmul:m=-4,n=8,k=8", "1 or more|positive"),
        (f"tune {SPEC} --trials -1", "0 or more"),
        (f"tune {SPEC} --policy absent", "rlsched train --out absent"),
        (f"tune {SPEC} --target cuda:99", "CUDA device"),
        (f"tune {SPEC} --save absent/k.json", "no folder absent"),
        (f"show {SPEC} --target cpu", f"run `rlsched tune {SPEC} --target cpu` first"),
        ("show absent.json", "give the path of an rlsched kernel"),
        ("train --file absent.txt", "absent.txt"),
        ("train --suite matmull", "did you mean 'matmul'"),
    ],
)
def test_bad_input_gives_one_line_with_the_remedy(arguments, remedy):
    out, err = finish(start(*arguments.split()), 1)
    (line,) = err.splitlines()
    assert out == ""
    assert line.startswith("error: ")
    assert any(option in line for option in remedy.split("|"))


@pytest.mark.parametrize("command", [(), ("tune",), ("train",)])
def test_help_imports_nothing_heavy(command, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    out, err = finish(start(*command, "--help"), 0)
    imported = {line.rpartition("|")[2].strip() for line in err.splitlines()}
    assert out.startswith("Usage: rlsched")
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "llvmlite", "gymnasium"}
