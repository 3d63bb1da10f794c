"""`tune`: from a function, a spec string or a workload to a checked kernel."""

import collections
import contextlib
import json
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rlsched import backends, targets
from rlsched.agents.models.inference import shipped_guide
from rlsched.agents.search.evolution import EvolutionarySearch
from rlsched.agents.search.guide import Guide, Predict, WithCostModel
from rlsched.agents.search.strategies import GreedySearch, GuidedSearch, RandomSearch, Strategy, search
from rlsched.envs.state import State
from rlsched.errors import Error, suggest
from rlsched.ir.workload import Workload
from rlsched.lower import Pass
from rlsched.measure.builder import Builder
from rlsched.measure.records import Records
from rlsched.measure.runner import Runner
from rlsched.measure.session import Session
from rlsched.measure.workers import shared_workers, working_on
from rlsched.runtime.kernel import Kernel
from rlsched.space import Extensions
from rlsched.space.decisions import Rule
from rlsched.space.mutators import Mutator
from rlsched.space.postprocs import Postprocessor
from rlsched.targets import Target
from rlsched.tuning import customisation
from rlsched.tuning.found import Found, in_pieces, untimed
from rlsched.tuning.pieces import pieces_of
from rlsched.tuning.progress import duration
from rlsched.tuning.reuse import finder_of, hints_for
from rlsched.workloads.specs import parse_spec

if TYPE_CHECKING:
    from rlsched.workloads.tracing import Traced

STRATEGIES = ("policy", "greedy", "evolutionary", "random")
ANALYTIC = "analytic"


class _Subject(NamedTuple):
    """What is tuned. `promised` are the positions in `constants=`. Only a function has the other fields."""

    workload: Workload
    promised: tuple[int, ...]
    function: Callable[..., Any] | None = None
    traced: "Traced | None" = None
    examples: Sequence[Any] = ()

    @property
    def tensors(self) -> Sequence[Any]:
        """The examples, and then those that the function captured."""
        return [*self.examples, *self.traced.bound] if self.traced else ()


def tune(
    fn: Callable[..., Any] | Workload | str,
    inputs: Sequence[Any] | None = None,
    *,
    target: str = "auto",
    trials: int = 32,
    seconds: float | None = None,
    strategy: str | Strategy = "policy",
    policy: str | os.PathLike[str] | None = None,
    cost_model: Predict | None = None,
    constants: Iterable[int] = (),
    dynamic_shapes: Sequence[Any] | None = None,
    seed: int = 0,
    rules: Sequence[Rule] = (),
    mutators: Sequence[Mutator] = (),
    postprocessors: Sequence[Postprocessor] = (),
    passes: Sequence[tuple[int, Pass]] = (),
    builder: Builder | None = None,
    runner: Runner | None = None,
    progress: Callable[[int], None] | None = None,
    ray: str | None = None,
) -> Kernel:
    """Find a fast kernel for a torch function or Module with example `inputs`, or for a spec string or Workload.

    target: "cpu", "cpu:avx2,threads=1", "cuda", "cuda:1" or "cuda:sm_90". "auto" follows the inputs, and without
        any takes the best device present.
    trials: the most distinct kernels to measure, with those that the same strategy has stored. 0 times nothing.
    seconds: a wall-clock budget. The first limit reached ends the search.
    strategy: "policy", "greedy", "evolutionary", "random", or an object with a method `propose`, as docs/extending.md
        shows. "greedy" takes the policy's likeliest moves.
    policy: a training run's folder, or "analytic" for the formula alone. None is the package's own weights for the
        target, or else the formula.
    cost_model: a function from (schedules, target) to the seconds of each, to rank candidates by.
    constants: positions of inputs that may be repacked, such as weights. After a write to a NumPy or CuPy one, call
        `kernel.repack()`.
    dynamic_shapes: the sizes that vary, as for torch.export: for each input, None or a dict from dimensions to `Dim`s.
    rules, mutators, postprocessors: your additions to the search space.
    passes: (phase, function) pairs, run during lowering.
    builder, runner: a `Builder` and a `Runner` with your own timeouts or hooks.
    progress: called with the number of trials so far.
    ray: the address of a Ray cluster to build and time on.
    """
    began = time.monotonic()
    check_budget(seconds, trials=trials, seed=seed)
    if progress is not None and not callable(progress):
        raise Error(f"progress={progress!r} cannot be called; give a function, or None")
    extensions, subject = (
        Extensions.of(rules, mutators, postprocessors),
        _subject(fn, inputs, constants, dynamic_shapes),
    )
    workload = subject.workload
    values = _constant_values(subject) if isinstance(builder, Builder) and builder.hooks[0] else None
    with contextlib.ExitStack() as stack:
        resolve, _ = stack.enter_context(working_on(ray, builder, runner))
        device = target_for(target, subject.tensors) if ray is None else resolve(_name_for(target, subject.tensors))
        if trials:
            backends.require_device(device)
        builder, runner = (builder, runner) if ray is None else shared_workers()
        chosen = _strategy(strategy, policy, cost_model, device)
        finder, apart = finder_of(chosen, extensions.mutators), (*extensions.rules, *extensions.postprocessors)
        # The greedy kernel shows what a policy does by itself, so no stored one may take its place.
        is_greedy = isinstance(chosen, GreedySearch)
        records = None if is_greedy else stack.enter_context(contextlib.closing(Records(optional=not trials)))
        pieces = pieces_of(workload, device)
        sessions = [
            stack.enter_context(
                contextlib.closing(Session(own, device, records, builder, runner, passes, values, apart, finder))
            )
            for own in dict.fromkeys([*pieces, workload])
        ]
        session, deadline = sessions[-1], math.inf if seconds is None else began + seconds
        session.warm_up(max(1, trials - len(session.trials)))

        def count() -> int:
            return sum(len(own.trials) for own in sessions) if trials else 0

        def find(session: Session, share: int, deadline: float) -> Found:
            if strategy == "policy" and isinstance(chosen, GuidedSearch):
                # A piece that gets no trial would follow the other pieces' winners, and so change when tuned again.
                chosen.hints = hints_for(session) if share or not trials else []
            start = State.start(session.workload, device, extensions)
            random = np.random.default_rng([seed, len(session.trials)])
            if not share:
                return untimed(chosen, start, session, random, deadline)
            with _noting_the_best(session):
                search(chosen, start, session, share, random, deadline, lambda: progress and progress(count()))
                return Found.of(session, deadline)

        found = in_pieces(sessions, find, trials, deadline) if len(pieces) > 1 else find(session, trials, deadline)
        if progress and trials and len(pieces) > 1:
            progress(count())
        schedule, choices, artifact, record = found
        calls, best = sum(sample.repeats for sample in workload.samples), session.best()
        latency = None if record is None else float(record.retimed or record.latency or 0) / calls
        record = record or (best if best and json.dumps(best.trace) == json.dumps(schedule.trace) else None)
    failures = sum((own.failures() for own in sessions if trials), collections.Counter[str]())
    report = {
        "workload": workload.name,
        "target": str(device),
        "strategy": finder.name,
        "guide": session.found_by(record) if record else finder.name,
        "trials": count(),
        "measured": sum(own.measured for own in sessions),
        "failed": failures.total(),
        "failures": dict(failures),
        "stalled": sum(len(own.stalled()) for own in sessions),
        "latency": latency,
        "tune_seconds": time.monotonic() - began,
        "moves": choices,
        **customisation.describe(session, artifact),
    }
    device = device if ray is None else targets.seen_from_here(device)
    structure, bound = (subject.traced.structure, subject.traced.bound) if subject.traced else (None, ())
    source = subject.function, [example.stride() for example in subject.examples]
    kernel = Kernel(schedule, device, artifact, latency, structure, bound, report, subject.promised, *source)
    if subject.traced and subject.function is not None:
        from rlsched.tuning.trace_check import check_trace  # It imports torch.

        check_trace(subject.function, subject.traced, subject.examples, kernel)
    return kernel


@contextlib.contextmanager
def _noting_the_best(session: Session) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        best = "".join(f", the best at {duration(record.latency or 0)}" for record in session.ranked()[:1])
        interrupt.add_note(f"{len(session.trials) - len(session.stalled())} trials are stored{best}")
        raise


def check_budget(seconds: float | None, **counts: int) -> None:
    for name, number in counts.items():
        if not isinstance(number, int | np.integer) or isinstance(number, bool) or number < 0:
            raise Error(f"{name}={number!r} is not possible; give a whole number, 0 or more")
    if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
        raise Error(f"seconds={seconds!r} leaves no time; give a positive number, or None")


def _subject(fn: Any, inputs: Sequence[Any] | None, constants: Iterable[int], dynamic_shapes: Any) -> _Subject:
    if not isinstance(constants, Iterable):
        raise Error(f"constants={constants!r} is not a list of positions; write constants=({constants!r},)")
    constants = tuple(constants)
    if isinstance(fn, str | Workload):
        if inputs is not None:
            raise Error("a spec string or a Workload has its own shapes; leave out the example inputs")
        if dynamic_shapes is not None:
            raise Error("dynamic_shapes is for a function's inputs; in a spec string, write a range such as m=1..512")
        workload = parse_spec(fn) if isinstance(fn, str) else fn
        return _Subject(workload.with_constants([*workload.constants, *constants]), constants)
    if inputs is None:
        raise Error("a function needs example inputs; call tune(fn, (x, w)) with tensors of the shapes to tune for")
    from rlsched.workloads.tracing import trace  # Only here is torch needed.

    traced = trace(fn, inputs, constants, dynamic_shapes)
    examples = inputs if isinstance(inputs, Sequence) else [inputs]
    return _Subject(traced.workload, constants, fn, traced, examples)


def _name_for(name: str, tensors: Sequence[Any]) -> str:
    """On a cluster, the examples say only which kind of device is meant."""
    return tensors[0].device.type if tensors and name == "auto" else name


def target_for(name: str, tensors: Sequence[Any]) -> Target:
    devices = sorted({str(tensor.device) for tensor in tensors})
    if len(devices) > 1:
        raise Error(f"the tensors are on several devices ({', '.join(devices)}); move them all to one")
    if devices and not devices[0].startswith(("cpu", "cuda")):
        raise Error(f"the tensors are on the {devices[0]} device; move them to the CPU or a CUDA device")
    target = targets.resolve(devices[0] if devices and name == "auto" else name)
    if devices and target.runnable and devices[0] != (str(target) if target.kind == "cuda" else "cpu"):
        raise Error(f'the tensors are on {devices[0]}, but the target is {target}; move them, or use target="auto"')
    return target


def _constant_values(subject: _Subject) -> dict[str, np.ndarray]:
    if not (tensors := subject.tensors):
        return {}
    from rlsched.frontend.conversions import copy_to_numpy  # It imports torch.

    return {subject.workload.inputs[n].name: copy_to_numpy(tensors[n]) for n in subject.workload.constants}


def _strategy(
    strategy: str | Strategy, policy: str | os.PathLike[str] | None, cost_model: Predict | None, target: Target
) -> Strategy:
    if strategy in ("policy", "evolutionary"):
        guide = Guide() if strategy == "evolutionary" and policy is None else load_guide(policy, target)
        guide = guide if cost_model is None else WithCostModel(guide, cost_model)
        return GuidedSearch(guide) if strategy == "policy" else EvolutionarySearch(guide)
    if cost_model is not None:
        raise Error(f'strategy={strategy!r} ranks nothing; give cost_model with "policy" or "evolutionary"')
    if strategy == "greedy":
        return GreedySearch(load_guide(policy, target))
    if policy is not None:
        load_guide(policy, target)  # It plays no part, but a wrong folder is still a mistake.
    if strategy == "random":
        return RandomSearch()
    if isinstance(strategy, str) or not hasattr(strategy, "propose"):
        raise Error(f"unknown strategy {strategy!r}; {suggest(str(strategy), STRATEGIES)}")
    return strategy


def load_guide(policy: str | os.PathLike[str] | None, target: Target) -> Guide:
    if str(policy) == ANALYTIC and not os.path.isdir(ANALYTIC):
        return Guide()
    if policy is not None:
        # It imports torch, which the package's own policy does without.
        from rlsched.agents.training.runs import open_for

        return open_for(policy, target.kind).agent()
    return shipped_guide(target.kind) or Guide()
