"""What training is worth: runs' kernels on unseen workloads, timed side by side with a baseline's. It resumes.

formula RUN...   each run's greedy policy against the analytic formula's kernel at no trials, by family
plain RUN...     each run's greedy policy against plain loops, on products
cliffs RUN...    no trials against 32 on new shapes, and a file of those that are far behind, for `train --file`
ablate           train the full learner and imitation alone with equally many timings, and compare them
"""

import argparse
import functools
import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

import rlsched
from rlsched.agents.search.evolution import EvolutionarySearch
from rlsched.agents.search.guide import Guide
from rlsched.agents.search.strategies import GreedySearch, GuidedSearch, Strategy, search
from rlsched.agents.training.runs import Run
from rlsched.envs.state import State
from rlsched.measure.session import Session
from rlsched.schedule import Schedule
from rlsched.targets import resolve
from rlsched.tuning.tune import load_guide
from rlsched.workloads.families import CPU_FAMILIES, FAMILIES
from rlsched.workloads.specs import parse_spec
from rlsched.workloads.suites import new_shapes, unseen

TARGET = resolve("cpu")
VARIANTS = {"full": {}, "imitation alone": {"imitation_share": 1}}
TRIALS, TIMINGS = 8, 2
CLIFF = 0.8  # of the speed at 32 trials
# From a new session to the schedule that a method settles on. A method has one of these for each seed.
Finder = Callable[[Session], Schedule]


def found_by(make: Callable[[], Strategy], trials: int = 0, seed: int = 0) -> Finder:
    def find(session: Session) -> Schedule:
        start, random = State.start(session.workload, TARGET), np.random.default_rng(seed)
        if not trials:
            return make().propose(start, session, 1, random)[0].schedule
        search(make(), start, session, trials, random)
        return session.winner()[1]

    return find


def log_times(spec: str, methods: Mapping[str, Sequence[Finder]]) -> dict[str, float]:
    """Each method's mean over its seeds. Each timing loads the kernels again, as their place in memory matters."""
    session = Session(workload := parse_spec(spec), TARGET, None)
    schedules = {name: [find(Session(workload, TARGET, None)) for find in own] for name, own in methods.items()}
    kernels = {schedule: session.checked(schedule) for own in schedules.values() for schedule in dict.fromkeys(own)}
    is_brief = "plain" in methods  # Plain loops take long, and the ratio is far beyond the noise.
    times = [session.runner.compare(list(kernels.values()), workload, TARGET, is_brief) for _ in range(TIMINGS)]
    logs = dict(zip(kernels, np.log(times).mean(0), strict=True))
    return {name: float(np.mean([logs[schedule] for schedule in own])) for name, own in schedules.items()}


def measured(path: Path, specs: Sequence[str], methods: Mapping[str, Sequence[Finder]]) -> dict[str, np.ndarray]:
    rows = json.loads(path.read_text()) if path.exists() else {}
    for spec in specs:
        if methods.keys() - rows.get(spec, {}).keys():
            rows[spec] = log_times(spec, methods)
            path.write_text(json.dumps(rows))
    return {name: np.array([rows[spec][name] for spec in specs]) for name in methods}


def paired(logs: np.ndarray) -> str:
    """From the log speed-up on each workload. The interval resamples the workloads."""
    means = logs[np.random.default_rng(0).integers(len(logs), size=(4000, len(logs)))].mean(1)
    low, high, worst = *np.quantile(means, (0.025, 0.975)), np.sort(logs)[: math.ceil(len(logs) / 10)].mean()
    return "{:.2f}x ({:.2f} to {:.2f}), and {:.2f}x in the worst tenth".format(*np.exp([logs.mean(), low, high, worst]))


def against(baseline: str, runs: Sequence[str], out: Path, count: int) -> None:
    families = dict(zip(unseen()[:count], [*FAMILIES] * 3, strict=False))
    if baseline == "plain":
        families = {spec: family for spec, family in families.items() if family in ("product", "linear")}
    find = found_by(lambda: GuidedSearch(Guide())) if baseline == "formula" else lambda s: Schedule.of(s.workload)
    guides = {run: load_guide(_folder(run), TARGET) for run in runs}
    methods = {run: [found_by(lambda guide=guide: GreedySearch(guide))] for run, guide in guides.items()}
    times = measured(out / f"{baseline}.json", list(families), methods | {baseline: [find]})
    for run in runs:
        print(f"{run}, greedy, on {len(families)} workloads: {paired(logs := times[baseline] - times[run])}")
        for family in dict.fromkeys(families.values()):
            own = np.exp(logs[[family == other for other in families.values()]])
            print(f"    {family:24} {np.exp(np.log(own).mean()):.2f}x, from {', '.join(f'{x:.2f}' for x in own)}")


def cliffs(runs: Sequence[str], out: Path, count: int, seed: int) -> None:
    """The 32 trials, and the file, are the first run's."""
    specs = new_shapes(seed, itertools.islice(itertools.cycle(CPU_FAMILIES), count))
    searches = {run: functools.partial(GuidedSearch, load_guide(_folder(run), TARGET)) for run in runs}
    methods = {run: [found_by(search)] for run, search in searches.items()}
    times = measured(out / f"cliffs-{seed}.json", specs, methods | {"32 trials": [found_by(searches[runs[0]], 32)]})
    for run in runs:
        logs = times["32 trials"] - times[run]
        found = [(share, spec) for share, spec in sorted(zip(np.exp(logs), specs, strict=True)) if share < CLIFF]
        print(f"{run}, at no trials against 32, on {count} new workloads: {paired(logs)}")
        print("".join(f"    {share:.2f}x {spec}\n" for share, spec in found), end="")
        if run == runs[0]:
            (path := out / f"cliffs-{seed}.txt").write_text("".join(f"{spec}\n" for _, spec in found))
            print(f"    They are in {path}.")


def _folder(run: str) -> str | None:
    return None if run == "shipped" else run


def ablate(out: Path, count: int, suite: str, seeds: int, timings: int, updates: int) -> None:
    agents: dict[str, list[Guide]] = {name: [] for name in VARIANTS}
    for seed in range(seeds):
        for name, changes in VARIANTS.items():
            folder, settings = out / f"{name.replace(' ', '-')}-{seed}", {"max_timings": timings, "updates": updates}
            if not Run.exists(folder) or Run.open(folder).spent < updates:
                rlsched.train(folder, suite=suite, start_from="random", settings=settings | changes, seed=seed)
            agents[name].append(agent := Run.open(folder).agent())
            agent.lean = 0  # The formula would hide what each has learned.
    methods = {}
    for name, own in agents.items():
        methods[f"{name} at 0"] = [found_by(lambda a=a: GreedySearch(a)) for a in own]
        methods[f"{name} at {TRIALS}"] = [found_by(lambda a=a: GuidedSearch(a), TRIALS, n) for n, a in enumerate(own)]
    for trials in (0, TRIALS):
        evolutions = [lambda a=a: EvolutionarySearch(a) for a in agents["full"]]
        methods[f"evolution at {trials}"] = [found_by(make, trials, n) for n, make in enumerate(evolutions)]
    times = measured(out / "ablation.json", unseen()[:count], methods)
    for trials in (0, TRIALS):
        for name in [*VARIANTS, "evolution"][1:]:
            gains = times[f"{name} at {trials}"] - times[f"full at {trials}"]
            print(f"at {trials} trials, the full learner against {name}: {paired(gains)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("formula", "plain", "cliffs", "ablate"))
    parser.add_argument("runs", nargs="*", default=["shipped"], help="training runs' folders, shipped or analytic")
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--workloads", type=int, default=36, help="of the test set, which goes round the families")
    parser.add_argument("--suite", default="all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--sample", type=int, default=0, help="another number draws other shapes for cliffs")
    parser.add_argument("--timings", type=int, default=2500)
    parser.add_argument("--updates", type=int, default=120)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    if options.what == "ablate":
        ablate(options.out, options.workloads, options.suite, options.seeds, options.timings, options.updates)
    elif options.what == "cliffs":
        cliffs(options.runs, options.out, options.workloads, options.sample)
    else:
        against(options.what, options.runs, options.out, options.workloads)


if __name__ == "__main__":
    main()
