"""Opening a run's folder for training: its lock, its targets, its workloads and its first weights."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlsched import backends
from rlsched.agents.models.agent import Agent, Sizes
from rlsched.agents.models.inference import read_weights, shipped_weights
from rlsched.agents.training.runs import FORMAT, FORMAT_VERSION, Run, open_for
from rlsched.agents.training.settings import MODES, Settings
from rlsched.errors import Error, suggest
from rlsched.files import read_versioned, sole_writer
from rlsched.ir.workload import Workload
from rlsched.targets import Target
from rlsched.workloads import suites
from rlsched.workloads.specs import parse_spec

SHIPPED, RANDOM = "shipped", "random"
Workloads = Iterable[str | Workload]


class Start(NamedTuple):
    """What a command says of how the run learns. None stands for the run's own, or the default."""

    source: str | os.PathLike[str] | None
    mode: str | None
    seed: int | None
    settings: Mapping[str, Any]


@contextlib.contextmanager
def opened(
    folder: Path,
    devices: list[Target],
    resolve: Callable[[str], Target],
    measures: bool,
    workloads: Workloads,
    suite: str | None,
    held_out: Workloads | None,
    start: Start,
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
        for target in run.targets if measures and not run.is_modelled else ():
            backends.require_device(target)
        _add_workloads(run, _parse(workloads), suite, None if held_out is None else _parse(held_out))
        _configure(run, start, resumes)
        if not resumes:
            first = _begin(run, start)
            _check_unused(run, first is not None)
            stack.enter_context(sole_writer(folder))
            # Another command may have written to the folder before the lock was taken.
            _check_unused(run, first is not None)
            if first:
                first.save(run.first_weights)
        elif start.source is not None:
            _compare_start(run, start.source)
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


def _add_workloads(run: Run, own: list[Workload], suite: str | None, given: list[Workload] | None) -> None:
    """`given` are the held-out workloads, or None for the default ones."""
    trained, kept_out, held_out = set(run.train), set(run.held_out), given or []
    if seen := [workload for workload in held_out if workload in trained]:
        raise Error(f"{run.folder} trains on {seen[0].name}, so cannot hold it out; train into a new folder")
    if not (suite or own or trained):
        suite = "gpu" if run.kind == "cuda" else "matmul"
    if suite:
        named = suites.suite(suite)
        own, held_out = own + _parse(named.train), _parse(named.held_out) if given is None else given
    elif given is None and len(own) >= 8 and (not trained or kept_out == set(own[-2:])):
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
    for path in (run.folder / "run.json", run.weights, *[run.first_weights] * (not has_first)):
        if os.path.lexists(path):
            raise Error(f"{path} exists, and a new run would overwrite it; move it, or choose another --out")
    if os.path.lexists(run.records_path):
        run.records().close()  # Opening raises if the file is not a store of records.


def _configure(run: Run, start: Start, resumes: bool) -> None:
    if start.mode not in (None, *MODES):
        raise Error(f"unknown mode {start.mode!r}; {suggest(str(start.mode), MODES)}")
    if not (start.seed is None or (isinstance(start.seed, int | np.integer) and 0 <= start.seed < 1 << 63)):
        raise Error(f"seed={start.seed!r} is not possible; give a whole number, 0 or more")
    if resumes and start.mode not in (None, run.mode):
        raise Error(f"{run.folder} is a run in {run.mode} mode; train into a new folder for {start.mode} mode")
    run.mode, run.seed = start.mode or run.mode, int(run.seed if start.seed is None else start.seed)
    kept = dataclasses.replace(run.settings, updates=0, max_timings=0) if resumes else Settings.default(run.mode)
    settings = Settings.of(start.settings, kept)
    for name in Sizes._fields if resumes else ():
        if getattr(settings, name) != getattr(run.settings, name):
            raise Error(
                f"the networks of {run.folder} have {name}={getattr(run.settings, name)}; train into a new folder"
            )
    run.settings = settings


def _is_named(source: str | os.PathLike[str] | None, name: str) -> bool:
    """A run's folder of that name wins."""
    return str(source) == name and not Run.exists(Path(name))


def _begin(run: Run, start: Start) -> Agent | None:
    """Settle a new run's first weights, and return them if the command named trained ones."""
    has_shipped = run.mode == "guided" and shipped_weights(run.kind).exists()
    run.from_random = _is_named(start.source, RANDOM) or (start.source is None and not has_shipped)
    if run.from_random:
        return None
    agent = run.first_agent() if start.source is None else _first_agent(start.source, run)
    for name, size in agent.sizes._asdict().items():
        if name in start.settings and getattr(run.settings, name) != size:
            raise Error(f"the weights to start from have {name}={size}; for another, give --start-from random")
    run.settings = dataclasses.replace(run.settings, **agent.sizes._asdict())
    return None if start.source is None else agent


def _first_agent(source: str | os.PathLike[str], run: Run) -> Agent:
    if not _is_named(source, SHIPPED):
        if (other := open_for(source, run.kind)).mode != run.mode:
            raise Error(f"{source} is a run in {other.mode} mode; give --mode {other.mode}, or --start-from random")
        return other.agent()
    if run.mode == "free" or not (path := shipped_weights(run.kind)).exists():
        raise Error(f"the package has no weights for {run.kind} in {run.mode} mode; give --start-from random")
    return Agent.read(path, SHIPPED, run.kind)


def _compare_start(run: Run, source: str | os.PathLike[str]) -> None:
    """Check `start_from` against a resumed run.

    The command that began a run also resumes it, so different weights are reported and ignored.
    """
    if run.from_random and _is_named(source, RANDOM):
        return
    if not run.first_weights.exists():
        raise Error(f"{run.folder} has weights of its own; to start from {source}, train into a new folder")
    try:
        now, then = _first_agent(source, run).weights, read_weights(run.first_weights)
        if all(np.array_equal(now[name], then.get(name, ())) for name in now):
            return
        cause = f"it did not begin with the present weights of {source}"
    except Error as error:
        cause = str(error).partition(";")[0]
    _say(f"{run.folder} resumes from its own weights, and --start-from is ignored: {cause}.")
