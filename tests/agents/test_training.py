"""Training runs and their evaluation, on real timings."""

import contextlib
import dataclasses
import json
import os
import shutil
import signal
import sqlite3
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

import rlsched
from rlsched import backends, targets
from rlsched.agents.models.inference import Trained, read_weights
from rlsched.agents.training.runs import Run
from rlsched.agents.training.settings import Settings
from rlsched.cli import main
from rlsched.cost.analysis import Analysis
from rlsched.envs.state import State
from rlsched.evaluation import comparison, curves
from rlsched.measure.batches import Setup
from rlsched.measure.cores import Cores
from rlsched.measure.records import Record
from rlsched.measure.session import setting_of
from rlsched.schedule import replay
from rlsched.space import Topic
from rlsched.targets.threads import process_count
from rlsched.workloads.specs import parse_spec
from tests import ROOT
from tests.agents.imagined import drawn

SPECS = ["matmul:m=16,n=32,k=8", "row_sum:m=8,n=100"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "a"
    return rlsched.train(folder, SPECS, held_out=["row_sum:m=12,n=80"], target="cpu", minutes=0.05)


def test_training_logs_what_users_watch(run):
    events = EventAccumulator(str(run.folder)).Reload()
    assert set(events.Tags()["scalars"]) >= {
        *("measured/reward", "measured/per_second", "measured/share_of_moves_masked", "failures/wrong_result"),
        *("held_out/gflops_policy", "held_out/gflops_random", "cost_model/held_out_rank_correlation"),
        *("ppo/policy_loss", "ppo/entropy", "ppo/kl", "cost_model/loss"),
    }
    assert len(events.Scalars("held_out/greedy_share")) > 1
    assert events.Scalars("held_out/greedy_share")[0].wall_time < events.Scalars("ppo/kl")[0].wall_time
    assert b"in vector(" in events.Tensors("best_schedule/0/text_summary")[0].tensor_proto.string_val[0]


def test_every_setting_is_in_the_hparams_tab_and_in_the_manual(run):
    content = EventAccumulator(str(run.folder)).Reload().PluginTagToContent("hparams")["_hparams_/session_start_info"]
    shown = HParamsPluginData.FromString(content).session_start_info.hparams
    manual = (ROOT / "docs/training.md").read_text()
    for name, value in dataclasses.asdict(Settings()).items():
        used = 128 if name == "cost_model_width" else value  # that of the package's weights
        assert shown[name].number_value == used and f"| `{name}` | {value:g} |" in manual


@pytest.mark.slow
def test_a_runs_dataset_has_its_timings(run):
    rows = list(rlsched.dataset(run.folder))
    assert len(rows) == run.figures["records"] and {row.workload.name for row in rows} == set(SPECS)
    assert all(row.schedule.workload == row.workload and row.target == run.targets[0] for row in rows)
    assert all(0 < row.seconds < 1 for row in rows)
    assert next(rlsched.dataset()).seconds > 0


@pytest.mark.slow
def test_the_same_records_seed_and_updates_give_the_same_weights(run, tmp_path):
    def learned(name, seed, rounds=1):
        folder = shutil.copytree(run.folder, tmp_path / name)
        dataclasses.replace(Run.open(folder), rounds=rounds).save()  # A slower machine takes more rounds.
        return read_weights(rlsched.train(folder, learning=1, settings={"updates": 2}, seed=seed).weights)

    first, same, other = learned("a", 3), learned("b", 3, 5), learned("c", 4)
    assert all(np.array_equal(first[name], same[name]) for name in first)
    assert not all(np.array_equal(first[name], other[name]) for name in first)


@pytest.mark.slow
def test_training_takes_the_extensions_of_tune_and_outlives_kernels_that_fail(tmp_path):
    def rule(schedule, stage, choose):
        choose(Topic.OTHER, stage, "mine", ("a", "b"), "a")
        return schedule

    def no_threads(schedule, target):
        if "parallel(" in str(schedule):
            raise rlsched.ScheduleError("no threads")
        return schedule

    def build(schedule, target, constants):
        assert "prefetch" not in str(schedule) and "unrolled(2)" not in str(schedule)
        return backends.build(schedule, target)

    extensions = {"rules": [rule], "postprocessors": [no_threads]}
    options = {"target": "cpu", "start_from": "random", "builder": rlsched.Builder(build=build)}
    options["settings"] = {"max_timings": 24, "updates": 2}
    run = rlsched.train(tmp_path / "a", ["matmul:m=32,n=64,k=32"], **extensions, **options)
    (records,) = run.data(run.records()).values()
    assert {record.choices["out0.mine"] for record in records} == {"a", "b"}
    assert not any(
        "parallel(" in (text := str(row.schedule)) or "prefetch" in text for row in rlsched.dataset(run.folder)
    )
    assert EventAccumulator(str(run.folder)).Reload().Scalars("failures/build_error")[0].value > 0


@pytest.mark.slow
def test_a_workload_is_learned_though_its_plainest_kernel_hangs_which_is_tried_once(tmp_path):
    workload, tries = parse_spec(SPECS[0]), tmp_path / "tries"
    plainest = State.start(workload, targets.resolve("cpu"), plain=True).candidate.schedule.trace

    def build(schedule, target, constants):
        if schedule.workload.name == SPECS[0] and schedule.trace == plainest:
            with tries.open("a") as file:
                file.write(".")
            time.sleep(60)
        return backends.build(schedule, target)

    options = {"held_out": SPECS[1:], "builder": rlsched.Builder(build=build, timeout=2, workers=1)}
    settings = {"max_timings": 50, "visit_kernels": 4, "updates": 4}
    run = rlsched.train(tmp_path / "a", [workload], target="cpu", settings=settings, **options)
    assert run.figures["records"] > 4
    assert tries.read_text() == ".."  # in a batch, and then alone


@pytest.mark.slow
def test_a_held_out_workload_does_without_random_kernels_that_fail_and_is_named_if_all_do(tmp_path, capsys):
    fragile, broken = "matmul:m=24,n=40,k=16", "row_sum:m=12,n=80"
    (drawn_first,) = drawn(fragile, 1, targets.resolve("cpu"))[1]
    trace = drawn_first.schedule.trace

    def build(schedule, target, constants):
        assert schedule.workload.name != broken and schedule.trace != trace, "refused"
        return backends.build(schedule, target)

    options = {"held_out": [fragile, broken], "builder": rlsched.Builder(build=build), "minutes": 0.02}
    figures = rlsched.train(tmp_path / "a", SPECS[:1], target="cpu", **options).figures
    assert figures["failures/held_out"] == 1 and figures["held_out/greedy_share"] > 0
    assert "held_out/gflops_random" not in figures
    assert f"lacks {broken}" in capsys.readouterr().err


@pytest.mark.slow
def test_budgets_keep_pace_and_hold_for_one_command(tmp_path):
    budgets = ["--set", "max_timings=12", "--set", "updates=3", "--set", "visit_kernels=4"]
    with pytest.raises(SystemExit) as stopped:
        main(["train", SPECS[0], "--target", "cpu", "--mode", "free", "--out", str(tmp_path / "a"), *budgets])
    run = Run.open(tmp_path / "a")
    assert not stopped.value.code and (run.mode, run.spent) == ("free", 3)
    assert 12 <= run.figures["records"] < 12 + 4 * process_count()
    again = rlsched.train(run.folder, minutes=0.02)
    assert (again.budget, again.settings.visit_kernels) == (1.2, 4) and "measured/per_second" in again.figures


@pytest.mark.slow
def test_a_job_is_tried_again_if_its_worker_is_killed(tmp_path):
    def job(_, path):
        if not path.exists():
            path.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return path.name

    with contextlib.closing(Cores(Setup())) as cores:
        assert cores.run_all(job, [tmp_path / name for name in "abc"]) == [*"abc"]


def test_training_refuses_the_workers_that_tune_refuses(tmp_path):
    options = {"builder": rlsched.Builder(build=print), "passes": [(1, lambda program: program)]}
    with pytest.raises(rlsched.Error, match="its own lowering"):
        rlsched.train(tmp_path / "a", SPECS[:1], target="cpu", **options)


@pytest.mark.slow
def test_an_interrupted_command_does_not_put_untrained_weights_in_place_of_missing_ones(run, tmp_path):
    def stop(run, activity, done):
        if activity != "saving":
            raise KeyboardInterrupt

    trained, opened = (Run.open(shutil.copytree(run.folder, tmp_path / name)) for name in "ab")
    trained.weights.unlink()
    opened.weights.unlink()
    with pytest.raises(KeyboardInterrupt):
        rlsched.train(trained.folder, progress=stop)
    torch.testing.assert_close(trained.stored_agent().networks.state_dict(), opened.agent().networks.state_dict())


@pytest.mark.slow
def test_training_lowers_with_a_users_passes(tmp_path):
    def refuse(program):
        raise ValueError("the pass ran")

    with pytest.raises(rlsched.Error, match="the pass ran"):
        rlsched.train(tmp_path / "a", SPECS[:1], target="cpu", passes=[(1, refuse)], minutes=0.02)


@pytest.mark.slow
def test_free_mode_trains_on_bare_primitives_and_its_policy_tunes(tmp_path):
    run = rlsched.train(tmp_path / "a", SPECS[:1], target="cpu", mode="free", minutes=0.05)
    (records,) = run.data(run.records()).values()
    assert run.from_random and any("(" in record.choices.get("1", "") for record in records)
    kernel = rlsched.tune(SPECS[0], target="cpu", trials=3, policy=run.folder)
    a, b = np.ones((16, 8), np.float32), np.ones((8, 32), np.float32)
    assert (kernel(a, b) == 8).all()


def test_held_out_workloads_never_reach_the_records(run):
    assert {workload.name for workload, _ in run.records().contents()} <= set(SPECS)


@pytest.mark.slow
def test_missing_weights_are_learned_again_from_the_records(run, tmp_path):
    """The stored times are replaced by a rule that the analytic model does not know, so only learning can fit them."""
    folder = shutil.copytree(run.folder, tmp_path / "copy")
    (copy := Run.open(folder)).weights.unlink()
    cases = []
    with contextlib.closing(copy.records()) as records:
        for (workload, target), own in copy.data(records).items():
            analyses = [Analysis(replay(workload, record.trace), target) for record in own]
            truth = np.array([a.log_seconds + 4 * a.counts[a.heaviest].tile.copies / 16 for a in analyses])
            timed = [record._replace(latency=float(np.exp(t))) for record, t in zip(own, truth, strict=True)]
            records.revise(workload, setting_of(target), timed)
            cases.append((analyses, truth))
    kernel = rlsched.tune(SPECS[0], target="cpu", trials=0, policy=folder)
    assert str(folder) in kernel.report["guide"]
    before, after = (
        np.mean([np.std(guide.predict(analyses)[0] - truth) for analyses, truth in cases])
        for guide in (copy.first_agent(), Trained("learned", read_weights(copy.weights)))
    )
    assert after < 0.85 * before


def test_records_from_another_machine_are_learned_from_and_kept_apart(run, tmp_path):
    folder = shutil.copytree(run.folder, tmp_path / "moved")
    data, here = json.loads((folder / "run.json").read_text()), run.targets[0]
    (folder / "run.json").write_text(json.dumps({**data, "targets": [{**data["targets"][0], "model": "another"}]}))
    with contextlib.closing(sqlite3.connect(folder / "records.sqlite", isolation_level=None)) as db:
        db.execute("UPDATE records SET setting = replace(setting, ?, '|another|')", (f"|{here.model}|",))
    with pytest.raises(rlsched.Error, match="timings do not mix"):
        rlsched.train(folder, minutes=0.01)
    again = rlsched.train(folder, minutes=0.01, learning=1)
    assert (again.rounds, again.figures["records"]) == (run.rounds + 1, run.figures["records"])
    assert "measured/reward" in run.figures and "measured/reward" not in again.figures
    theirs = again.data(again.records())
    rlsched.train(folder, minutes=0.01, target="cpu")
    both = (added := Run.open(folder)).data(added.records())
    assert {task.target.model for task in both} == {"another", here.model}
    assert {task: both[task] for task in theirs} == theirs


@pytest.mark.parametrize(("workloads", "threads"), [(1, [1, 2]), (5, [1, 2, 1, 2, 1])])
def test_workloads_are_dealt_among_targets(workloads, threads):
    devices = [dataclasses.replace(targets.resolve("cpu"), threads=n) for n in (1, 2)]
    tasks = Run(None, devices, [], list(range(workloads)), []).tasks()
    assert [task.target.threads for task in tasks] == threads
    assert {task.workload for task in tasks} == set(range(workloads))


def test_a_search_begins_with_the_fastest_kernel_that_its_run_timed(run, tmp_path):
    copy, workload = Run.open(shutil.copytree(run.folder, tmp_path / "copy")), parse_spec(SPECS[0])
    target, usual = copy.targets[0], rlsched.tune(workload, target="cpu", trials=0, policy=run.folder)
    plainest = State.start(workload, target, plain=True).candidate
    assert usual.report["moves"] != plainest.choices
    record = Record("made up", list(plainest.schedule.trace), plainest.choices, 1e-12)

    def moves(trials):
        return rlsched.tune(workload, target="cpu", trials=trials, policy=copy.folder).report["moves"]

    with contextlib.closing(copy.records()) as records:
        records.add(workload, setting_of(dataclasses.replace(target, threads=target.threads + 1)), record)
        assert moves(0) == usual.report["moves"]
        records.add(workload, setting_of(target), record)
    assert moves(0) == plainest.choices
    copy.records_path.rename(moved := tmp_path / "moved")
    assert moves(0) != plainest.choices and not copy.records_path.exists()
    moved.rename(copy.records_path)
    assert moves(1) == plainest.choices


def test_fine_tuning_starts_from_the_given_weights_and_reports_against_them(run, tmp_path):
    def stop(*_):
        raise KeyboardInterrupt

    options = {"held_out": ["row_sum:m=9,n=70"], "target": "cpu", "start_from": run.folder, "minutes": 0.02}
    with pytest.raises(KeyboardInterrupt):
        rlsched.train(tmp_path / "b", SPECS[1:], progress=stop, **options)
    torch.testing.assert_close(
        Run.open(tmp_path / "b").agent().networks.state_dict(), run.agent().networks.state_dict()
    )
    figures = rlsched.train(tmp_path / "b", SPECS[1:], **options).figures
    ratio = figures["held_out/gflops_policy"] / figures["held_out/gflops_start"]
    assert figures["held_out/policy_over_start"] == pytest.approx(ratio)
    with pytest.raises(rlsched.Error, match="weights of its own"):
        rlsched.train(run.folder, start_from=tmp_path / "b")


@pytest.mark.slow
def test_every_method_is_evaluated_and_a_rerun_only_reports(run, tmp_path, capsys):
    def evaluate(*more):
        sizes = ["--trials", "2", "--seeds", "1", "--long-trials", "4", "--target", "cpu", "--out", str(tmp_path / "e")]
        with pytest.raises(SystemExit) as stopped:
            main(["evaluate", "row_sum:m=10,n=90", "--policy", str(run.folder), *sizes, *more])
        return stopped.value.code, *capsys.readouterr()

    code, report, progress = evaluate()
    assert (code, progress) == (0, "1 of 1: row_sum:m=10,n=90\n")
    for name in ("random", "evolution", "prior", "guided-evolution", "nearest", "imitation", "policy", "learned"):
        assert f"\n| {name} | " in report
    assert "The long evolution's own winner reaches" in report
    assert "imitation" in (tmp_path / "e" / "curves.svg").read_text()
    assert evaluate() == (0, report, "")
    (tmp_path / "report.md").write_text("mine")
    for more, remedy in [
        (["--out", str(tmp_path)], "report.md: it exists and is not an rlsched evaluation's report"),
        (["--seeds", "2"], "was made with seeds 1, not 2"),
        ([SPECS[1]], "evaluate it on other workloads"),
        (["--method", "polcy"], "did you mean 'policy'"),
        (["--method", "absent:Agent"], "No module named 'absent'"),
        (["--method", "builtins:dict"], "no method `propose`"),
        (
            ["--method", "rlsched.agents.search.strategies:RandomSearch"],
            "not ['rlsched.agents.search.strategies:RandomSearch']",
        ),
    ]:
        code, _, error = evaluate(*more)
        assert code == 1 and remedy in error


def test_curves_take_geometric_means_over_seeds_and_workloads():
    rows = [{"share": {"a": [[0.25, 1], [1, 1]]}}, {"share": {"a": [[0.125, 1], [0.125, 1]]}}]
    np.testing.assert_allclose(curves.summary(rows, "share", "a"), [[0.25, 1], [0.125, 1], [0.5, 1]])
    assert [comparison.budgets_up_to(n) for n in (1, 4, 20, 32)] == [
        [0, 1],
        [0, 4],
        [0, 4, 8, 16, 20],
        [0, 4, 8, 16, 32],
    ]


def test_methods_are_compared_workload_by_workload():
    def row(share):
        shares = {"other": [[share / 2], [share / 2]], "policy": [[share * 0.8], [share / 0.8]]}
        return {"share": shares, "seconds": {name: [[1]] for name in shares}, "long_share": 1, "regret": {}}

    lines = curves.tables([row(0.2), row(0.8)], [0]).splitlines()
    assert "| policy | 40% (20% to 80%), 1.0 s | 20% |" in lines
    assert "| other | 2.00 (2.00 to 2.00) |" in lines


@pytest.mark.slow
def test_shares_are_of_the_fastest_kernel_in_the_same_timing():
    anchor, *kernels = [SimpleNamespace(digest=str(n), seconds=3.0 if n == 0 else 1.0 + n) for n in range(60)]
    timings = []

    def compare(group, *_):
        timings.append(group)  # Each timing finds the machine slower.
        return [own.seconds * len(timings) for own in group]

    session = SimpleNamespace(runner=SimpleNamespace(compare=compare), workload=None, target=None)
    assert comparison._shares(session, anchor, kernels) == pytest.approx({k.digest: 2 / k.seconds for k in kernels})


def test_an_interrupted_run_keeps_its_records_and_resumes(tmp_path):
    def interrupt(run, activity, done):
        if activity == "learning":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rlsched.train(tmp_path / "a", SPECS[1:], target="cpu", minutes=0.06, progress=interrupt)
    stopped = Run.open(tmp_path / "a")
    (kept,) = stopped.data(stopped.records()).values()
    assert kept and stopped.rounds == 0 and stopped.spent > 0
    resumed = rlsched.train(tmp_path / "a", minutes=0.06)
    (now,) = resumed.data(resumed.records()).values()
    # The fastest are timed again beside each batch, so only their times may have changed.
    assert resumed.rounds >= 1 and [record[:3] for record in now[: len(kept)]] == [record[:3] for record in kept]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minutes": 0}, "positive"),
        ({"learning": 2}, "from 0 to 1"),
        ({"learning": 1}, "no records"),
        ({"suite": "matmull"}, "did you mean 'matmul'"),
        ({"workloads": SPECS, "held_out": SPECS}, "every workload is held out"),
        ({"target": ["cpu", "cuda:sm_90"]}, "both a CPU and a GPU"),
        ({"start_from": "absent"}, "no training run in absent"),
        ({"mode": "fre"}, "did you mean 'free'"),
        ({"mode": "free", "start_from": "shipped"}, "give --start-from random"),
        ({"seed": -1}, "0 or more"),
        ({"settings": {"learning_rat": 1}}, "did you mean 'learning_rate'"),
        ({"settings": {"episodes": 2.5}}, "a whole number from 1 to"),
        ({"settings": {"explore": "lots"}}, "a number from 0 to 1"),
        ({"settings": {"clip": float("nan")}}, "a number of 0 or more"),
        ({"settings": {"policy_width": 8}}, "give --start-from random"),
        ({"settings": ["clip=1"]}, "not a dict"),
        ({"rules": print}, "not a list of functions"),
        ({"target": "cpu:neon"}, "not a device of this machine"),
    ],
)
def test_bad_training_arguments_leave_nothing_behind(tmp_path, options, message):
    with pytest.raises(rlsched.Error, match=message):
        rlsched.train(tmp_path / "a", **{"target": "cpu", **options})
    assert not (tmp_path / "a").exists()


def test_a_policy_for_another_kind_of_device_is_refused(run):
    with pytest.raises(rlsched.Error, match="--target cuda"):
        rlsched.tune(SPECS[0], target="cuda:sm_90", trials=0, policy=run.folder)
    assert targets.resolve("cpu").key == run.targets[0].key


def test_a_run_for_an_absent_gpu_learns_the_formula_says_so_and_stores_no_time(tmp_path):
    spec, folder = "row_sum:m=4096,n=1024", tmp_path / "run"
    settings = {"updates": 12, "episodes": 2, "first_fit_steps": 100}
    run = rlsched.train(
        folder, [spec], target="cuda:sm_90", start_from="random", minutes=0.1, learning=0.9, settings=settings
    )
    assert run.figures["estimates"] > 10 and run.figures["records"] == 0 and not list(rlsched.dataset(folder))
    assert not [tag for tag in run.figures if tag.startswith(("measured/", "held_out/"))]
    kernel = rlsched.tune(spec, target="cuda:sm_90", trials=0, policy=folder, strategy="greedy")
    assert "trained on modelled times" in kernel.report["guide"] and kernel.latency is None
    prior = rlsched.tune(spec, target="cuda:sm_90", trials=0, policy="analytic")
    learned, best = (sum(Analysis(own.schedule, own.target).seconds) for own in (kernel, prior))
    assert learned < 1.5 * best
