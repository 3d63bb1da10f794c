"""Stored trials may help a search, and never leave it worse off than an empty store would."""

import contextlib
import functools
import shutil
import sqlite3

import gymnasium
import pytest

import rlsched
from rlsched import Builder, Error, Runner, backends
from rlsched.cli import main
from rlsched.lower import For, Kind, map_statements
from rlsched.measure.records import home
from rlsched.schedule import split

SPEC, TARGET = "matmul:m=48,n=64,k=32", "cpu:threads=1"


class Clock(Runner):
    """A kernel's time follows from its code, and from `factor` when it was first timed."""

    def __init__(self):
        super().__init__()
        self.times, self.timed, self.factor = {}, [], 1

    def warm_up(self, *_):
        pass

    prepare = check = warm_up

    def run(self, artifact, *_):
        self.timed.append(artifact.digest)
        return self.times.setdefault(artifact.digest, self.factor * (1 + int(artifact.digest[:2], 16) / 1000))

    def compare(self, artifacts, *_):
        return [self.times[artifact.digest] for artifact in artifacts]


class Picks:
    """Takes the option at one place of each decision, and then that schedule's neighbours."""

    def __init__(self, place=0):
        self.place = place

    def propose(self, start, session, count, random):
        first = start.space.draw(lambda options: options[self.place])
        near = (start.space.vary(first, at, value, True) for _, at, value in start.space.mutations(first))
        return [c for c in (first, *near) if not c.reason and not session.known(c.schedule)][:count]


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def tune(clock):
    def tune(spec=SPEC, factor=1, **options):
        clock.timed, clock.factor = [], factor
        return rlsched.tune(spec, **{"target": TARGET, "trials": 4, "runner": clock, **options})

    return tune


def forget_the_finders():
    with contextlib.closing(sqlite3.connect(home() / "records.sqlite", isolation_level=None)) as db:
        db.execute("DROP TABLE finders")


def episodes(clock, count, **options):
    env = gymnasium.make("rlsched.envs:rlsched/Schedule-v0", workloads=SPEC, target=TARGET, runner=clock, **options)
    for action in range(1, count + 1):
        env.reset()
        env.step(action)
        env.step(0)


POOR = {
    "a strategy": lambda tune, clock: tune(strategy=Picks(), factor=9),
    "an older release": lambda tune, clock: (tune(strategy=Picks(), factor=9), forget_the_finders()),
    "a similar workload": lambda tune, clock: tune("matmul:m=48,n=64,k=64", strategy=Picks(), factor=9),
    "free episodes": lambda tune, clock: (setattr(clock, "factor", 9), episodes(clock, 5, mode="free", max_changes=1)),
}


@pytest.mark.parametrize("poor", POOR)
def test_poor_stored_trials_change_nothing(tune, clock, poor):
    untimed, alone, timed = tune(trials=0), tune(), [*clock.timed]
    shutil.rmtree(home())
    POOR[poor](tune, clock)
    assert tune(trials=0).source == untimed.source
    kernel = tune()
    assert (kernel.source, clock.timed) == (alone.source, timed)
    assert (kernel.report["measured"], kernel.report["guide"]) == (4, "the package's policy")
    assert tune().report["measured"] == 0


def test_another_finders_faster_kernel_wins_under_that_finders_name(tune):
    good = tune(strategy=Picks(), factor=0.1)
    for kernel in (tune(), tune(trials=0)):
        assert kernel.source == good.source
        assert (kernel.report["guide"], kernel.report["strategy"]) == ("Picks", "the package's policy")


def test_a_long_search_by_another_strategy_serves_zero_trials(tune, clock):
    tune(trials=1)
    clock.times.clear()
    winner = tune(strategy="evolutionary", trials=6, factor=0.1)
    forget_the_finders()
    assert (kernel := tune(trials=0)).source == winner.source and kernel.report["guide"] == "an earlier search"


def test_a_strategy_is_known_by_its_state_and_its_mutators(tune):
    def nothing(schedule, decisions, target):
        return ()

    options = [{"strategy": Picks(0)}, {"strategy": Picks(-1)}, {"strategy": Picks(0)}, {}, {"mutators": [nothing]}]
    assert [tune(trials=1, **own).report["measured"] for own in options] == [1, 1, 0, 1, 1]


def test_trials_that_name_no_finder_are_resumed_by_the_search_that_made_them(tune):
    tune(trials=6)
    forget_the_finders()
    reports = [tune(trials=trials).report for trials in (6, 8, 8)]
    assert [(report["trials"], report["measured"]) for report in reports] == [(6, 0), (8, 2), (8, 0)]


def test_export_and_merge_keep_the_finders(tune, tmp_path):
    tune(strategy=Picks(), factor=0.1)
    with pytest.raises(SystemExit):
        main(["records", "export", str(tmp_path / "copy.sqlite")])
    shutil.rmtree(home())
    with pytest.raises(SystemExit):
        main(["records", "merge", str(tmp_path / "copy.sqlite")])
    assert tune().report["guide"] == "Picks"


def test_an_environments_rule_keeps_its_trials_apart(tune, clock):
    def halves(schedule, stage, choose):
        return split(schedule, stage, "i", (2, None))

    clock.factor = 0.1
    episodes(clock, 1, rules=[halves])
    assert clock.times and tune(trials=1).latency >= 1
    assert ("split", "out0", "i", (2, None)) in tune(trials=0, rules=[halves]).schedule.trace


def test_a_saved_kernel_needs_its_passes_and_hooks_again(tmp_path):
    def unvectorize(program):
        def change(s):
            return (s._replace(kind=Kind.SERIAL) if isinstance(s, For) and s.kind is Kind.VECTOR else s,)

        return program.mapped(lambda body: map_statements(body, change))

    def lower(schedule, target, constants):
        return backends.build(schedule, target, passes[:1])

    passes, path = [(1, unvectorize), (2, functools.partial(lambda program, by: program, by=1))], tmp_path / "k.json"
    tuned = rlsched.tune("row_sum:m=4,n=64", target=TARGET, trials=0, passes=passes)
    for kernel in (tuned, rlsched.build(tuned.schedule, target=TARGET, passes=passes)):
        kernel.save(path)
        rlsched.load(path, passes=passes).save(path)
        assert rlsched.load(path, passes=passes).source == kernel.source
        with pytest.raises(Error, match=r"passes unvectorize \(phase 1\), <lambda> \(phase 2\);"):
            rlsched.load(path)
        with pytest.raises(Error, match=r"passes <lambda> \(phase 2\);"):
            rlsched.load(path, passes=passes[:1])
    with contextlib.closing(Builder(build=lower)) as builder:
        rlsched.tune("row_sum:m=4,n=64", target=TARGET, trials=0, builder=builder).save(path)
        assert rlsched.load(path, builder=builder).source == tuned.source
    with pytest.raises(Error, match=r"lower \(build hook\); give rlsched.load a builder"):
        rlsched.load(path)
