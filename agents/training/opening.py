"""Opening a run's folder for training: its lock, its targets, its workloads and its first weights."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from rlsched import backends
from rlsched.agents.models.agent import Agent
from rlsched.agents.models.inference import read_weights, shipped_weights
from rlsched.agents.training.runs import FORMAT, FORMAT_VERSION, Run, open_for
from rlsched.errors import Error
from rlsched.files import read_versioned, sole_writer
from rlsched.ir.workload import Workload
from rlsched.targets import Target
from rlsched.workloads import suites
from rlsched.workloads.specs import parse_spec

SHIPPED = "shipped"
Workloads = Iterable[str | Workload]


@contextlib.contextmanager
def opened(
    folder: Path,
    devices: list[Target],
    resolve: Callable[[str], Target],
    measures: bool,
    workloads: Workloads,
    suite: str | None,
    held_out: Workloads,
    start_from: str | os.PathLike[str] | None,
) -> Iterator[Run]:
    """The new or resumed run, which no other command may train meanwhile. Bad arguments leave nothing behind."""
    with contextlib.ExitStack() as stack:
        if resumes := Run.exists(folder):
            # Validate first, so that an unrelated folder gets no lock file.
            read_versioned(folder / "run.json", FORMAT, FORMAT_VERSION)
            stack.enter_context(sole_writer(folder))
            run = _resumed(folder, devices, measures, resolve)
        elif measures:
            run = Run(folder, devices or [resolve("auto")], [], [], [])
        else:
            raise Error(f"there are no records in {folder} to learn from; measure first, with a smaller --learning")
        if len({target.kind for target in run.targets + run.former_targets}) > 1:
            raise Error("one policy cannot serve both a CPU and a GPU; train each kind into a folder of its own")
        for target in run.targets if measures else ():
            backends.require_device(target)
        _add_workloads(run, _parse(workloads), suite, _parse(held_out))
        if not resumes:
            first = None if start_from is None else _first_agent(start_from, run.kind)
            _check_unused(run, first is not None)
            stack.enter_context(sole_writer(folder))
            # Another command may have written to the folder before the lock was taken.
            _check_unused(run, first is not None)
            if first:
                first.save(run.first_weights)
        elif start_from is not None:
            _compare_start(run, start_from)
        yield run


def _say(message: str) -> None:
    print(f"rlsched: {message}", file=sys.stderr)


def _parse(workloads: Workloads) -> list[Workload]:
    listed = [workloads] if isinstance(workloads, str | Workload) else workloads
    return [workload if isinstance(workload, Workload) else parse_spec(workload) for workload in listed]


def _resumed(folder: Path, devices: list[Target], measures: bool, resolve: Callable[[str], Target]) -> Run:
    run = Run.open(folder)
    known = run.targets
    if not measures:
        if devices and {target.key for target in devices} != {target.key for target in known}:
            raise Error(
                f"--learning 1 only learns from the records of {folder}, which was measured on "
                f"{' and '.join(target.key for target in known)}; leave out --target, or measure on {devices[0]}"
            )
        return run
    here = devices or [resolve(str(target)) for target in known]
    if not devices and [target.key for target in here] != [target.key for target in known]:
        raise Error(
            f"{folder} was measured on {known[0].key}, and this is {here[0].key}; timings do not mix, so give "
            "--target to add this machine's beside them, or learn from its records alone with --learning 1"
        )
    keys = {target.key for target in here}
    run.targets, run.former_targets = here, [t for t in known + run.former_targets if t.key not in keys]
    return run


def _add_workloads(run: Run, own: list[Workload], suite: str | None, held_out: list[Workload]) -> None:
    trained, kept_out = set(run.train), set(run.held_out)
    if seen := [workload for workload in held_out if workload in trained]:
        raise Error(f"{run.folder} trains on {seen[0].name}, so cannot hold it out; train into a new folder")
    if not (suite or own or trained):
        suite = "gpu" if run.kind == "cuda" else "matmul"
    if suite:
        named = suites.suite(suite)
        own, held_out = own + _parse(named.train), held_out or _parse(named.held_out)
    elif not held_out and len(own) >= 8 and (not trained or kept_out == set(own[-2:])):
        own, held_out = own[:-2], own[-2:]
    run.held_out = list(dict.fromkeys(run.held_out + [w for w in held_out if w not in trained]))
    run.train = [workload for workload in dict.fromkeys(run.train + own) if workload not in run.held_out]
    if not run.train:
        raise Error("every workload is held out; leave at least one to train on")
    if trained and ((own and set(own) - set(held_out) != trained) or (held_out and set(held_out) != kept_out)):
        _say(
            f"{run.folder} was begun with other workloads, and keeps them. It now trains on {len(run.train)} "
            f"({len(run.train) - len(trained)} new) and holds out {len(run.held_out)} "
            f"({len(run.held_out) - len(kept_out)} new). For these alone, train into a new folder."
        )


def _check_unused(run: Run, has_first: bool) -> None:
    """A new run neither overwrites nor takes over the files of its folder."""
    for path in (run.folder / "run.json", run.weights, run.weights_before_ppo, *[run.first_weights] * (not has_first)):
        if os.path.lexists(path):
            raise Error(f"{path} exists, and a new run would overwrite it; move it, or choose another --out")
    if os.path.lexists(run.folder / "records.sqlite"):
        run.records().close()  # Opening raises if the file is not a store of records.


def _first_agent(source: str | os.PathLike[str], kind: str) -> Agent:
    if str(source) != SHIPPED or Run.exists(Path(source)):
        return open_for(source, kind).agent()
    if not (path := shipped_weights(kind)).exists():
        raise Error(f"the package has no weights for {kind}; train without --start-from")
    (agent := Agent(SHIPPED)).load(path)
    return agent


def _compare_start(run: Run, source: str | os.PathLike[str]) -> None:
    """Check `start_from` against a resumed run.

    The command that began a run also resumes it, so different weights are reported and ignored.
    """
    if not run.first_weights.exists():
        raise Error(f"{run.folder} has weights of its own; to start from {source}, train into a new folder")
    try:
        now, then = _first_agent(source, run.kind).weights, read_weights(run.first_weights)
        if all(np.array_equal(now[name], then.get(name, ())) for name in now):
            return
        cause = f"it did not begin with the present weights of {source}"
    except Error as error:
        cause = str(error).partition(";")[0]
    _say(f"{run.folder} resumes from its own weights, and --start-from is ignored: {cause}.")
