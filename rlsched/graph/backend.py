"""The entry point of `torch.compile(model, backend="rlsched")`, and when each shape of a graph is compiled."""

import collections
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch

from rlsched import backends
from rlsched.backends import cuda
from rlsched.errors import Error, OutgrownWeight, suggest
from rlsched.frontend import internals
from rlsched.frontend.precision import full_precision
from rlsched.frontend.tape import Tape, tensor_leaves
from rlsched.graph import calls
from rlsched.graph.calls import Model
from rlsched.graph.check import FirstCall
from rlsched.graph.fusion import Group, fuse
from rlsched.graph.graphs import NEEDS_TANGENTS, Graph
from rlsched.graph.kernels import choose
from rlsched.graph.layouts import arrange
from rlsched.graph.marking import UNSUPPORTED_DTYPE, mark
from rlsched.graph.plan import Plan
from rlsched.graph.pytorch import Tensors, fold
from rlsched.graph.report import LOST_TO_PYTORCH, Summary
from rlsched.graph.translation import Translations
from rlsched.ir.workload import Workload
from rlsched.runtime import forks
from rlsched.runtime.marks import address
from rlsched.targets import Target
from rlsched.tuning.tune import check_budget, target_for

# A later shape is compiled once it has come this often in a row, or this often in all.
_IN_A_ROW, _IN_ALL = 3, 32
_MOST_PLANS = 4  # of one graph, as each packs the weights again
_MOST_COUNTED = 4096  # shapes
_COMPILING = forks.lock()

# Why a call ran in PyTorch, and after the semicolon what to do about it.
_RECORDED = "it was the first call of its shape, which is compiled; keep to a few shapes"
_NEW_SHAPE = "its shape had not come often enough to be compiled; pad the inputs to a few fixed shapes"
_TOO_MANY_SHAPES = f"its graph has kernels for {_MOST_PLANS} other shapes; pad the inputs to one of those"
_BUSY = "another thread was compiling; call the model once before starting the threads"
_CAPTURING = "a CUDA graph was being captured before its shape was compiled; call the model once before the capture"
_MISALIGNED = f"an input does not start on a multiple of {cuda.ALIGNMENT} bytes; clone() it"
_WRITES_A_WEIGHT = "it writes into an input that overlaps a weight; clone() that input"
_DIFFERS = "its result on these inputs differed from PyTorch's"
_NO_KERNEL = "none of its operators has a kernel; write it with those that docs/operators.md lists"


@dataclass(frozen=True)
class Options:
    trials: int = 16
    later_trials: int = 0
    seconds: float | None = None
    policy: str | os.PathLike[str] | None = None
    target: str = "auto"
    freeze: bool = False

    @staticmethod
    def of(given: Mapping[str, Any]) -> "Options":
        known = [own.name for own in fields(Options)]
        for name in given.keys() - known:
            raise Error(f"unknown option {name!r}; {suggest(str(name), known)}")
        options = Options(**given)
        check_budget(options.seconds, trials=options.trials, later_trials=options.later_trials)
        if not isinstance(options.freeze, bool):
            raise Error(f"freeze={options.freeze!r} is not possible; give True or False")
        if not isinstance(options.policy, str | os.PathLike | None):
            raise Error(f"policy={options.policy!r} is not possible; give a training run's folder")
        return options


class _Outcome(NamedTuple):
    """Of compiling a graph at one shape: a plan, or else the reason for none. `warning` is (about what, why)."""

    summary: Summary
    plan: Plan | None = None
    reason: str | None = None
    warning: tuple[str, str] | None = None


def _refused(reason: str, detail: str = "") -> _Outcome:
    summary = Summary([("a whole graph", reason.partition(";")[0])])
    return _Outcome(summary, None, reason, ("a graph", reason + detail))


def backend(
    module: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, **_: Any
) -> Callable[..., Any]:
    """Other keywords, such as `mode`, are for Inductor."""
    chosen, graph, model = Options.of(options or {}), Graph(module, examples), calls.running() or Model()
    model.make_latest()
    frame = internals.frame_being_compiled(), graph.weight_shapes
    is_first = not graph.refusal and frame not in model.frames
    model.frames.update([frame] * is_first)
    return _Dispatcher(graph, chosen, model, is_first)


calls.follow_models_of(backend)


def operators(model: Callable[..., Any], inputs: Sequence[Any] | Mapping[str, Any]) -> list[Workload]:
    """The distinct workloads that the back end would tune for a model, for `train`. The model is run once."""
    found: list[Workload] = []

    def collect(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            if isinstance(tape := graph.tape(graph.unwrapped(arguments)), Tape):
                groups = _cut(tape, _target("auto", arguments))
                found.extend(group.translation.workload for group in groups if group.translation)
            return module.forward(*arguments)

        return module.forward if (graph := Graph(module, examples)).refusal else run

    with torch.no_grad():
        compiled = torch.compile(model, backend=collect, dynamic=False)
        compiled(**inputs) if isinstance(inputs, Mapping) else compiled(*tensor_leaves(inputs))
    return list(dict.fromkeys(found))


class _Dispatcher:
    """Runs one graph: by a plan where its shapes have one, and else in PyTorch. Models of one class share it."""

    def __init__(self, graph: Graph, options: Options, model: Model, is_first: bool) -> None:
        self._graph, self._options, self._model, self._is_first = graph, options, model, is_first
        self._refusal = _refused(graph.refusal) if graph.refusal else None
        self._outcomes: dict[Any, _Outcome] = {}
        self._counts: collections.Counter[Any] = collections.Counter()
        self._recent: collections.deque[Any] = collections.deque(maxlen=_IN_A_ROW)

    def __call__(self, *given: Any) -> Any:
        model, arguments = calls.running() or self._model, self._graph.unwrapped(given)
        outcome, reason, result = self._run(model, arguments)
        model.count(reason, outcome and outcome.summary, arguments, self._graph.constants)
        if outcome and outcome.warning:
            model.warn(*outcome.warning)
        if outcome and outcome.plan:
            model.note_compared(outcome.summary, outcome.plan.compared_bytes)
        return result

    def _run(self, model: Model, arguments: Sequence[Any]) -> tuple[_Outcome | None, str | None, Any]:
        """The shape's outcome if it has one, why PyTorch ran the call if it did, and the result."""
        outcome, reason = self._refusal, self._graph.refusal or self._hindrance(arguments)
        if not reason:
            self._recent.append(key := self._graph.key(arguments))
            if outcome := self._outcomes.get(key):
                if outcome.plan and not outcome.plan.writes_a_weight(arguments):
                    try:
                        return outcome, None, outcome.plan(arguments)
                    except OutgrownWeight:
                        self._graph.packs_int4, self._is_first, self._outcomes = False, True, {}
                        return self._run(model, arguments)
                reason = outcome.reason or _WRITES_A_WEIGHT
            elif not (reason := self._why_not_yet(key)):
                reason = _BUSY  # While one thread compiles, the others go on in PyTorch.
                if _COMPILING.acquire(blocking=False):
                    try:
                        if key not in self._outcomes:
                            result, outcome = self._compile(model, arguments)
                            self._outcomes[key], self._is_first = outcome, False
                            return outcome, outcome.reason or _RECORDED, result
                    finally:
                        _COMPILING.release()
        return outcome, reason, self._graph.in_pytorch(*arguments)

    def _hindrance(self, arguments: Sequence[Any]) -> str | None:
        if internals.has_tangents() or internals.is_transforming():
            return NEEDS_TANGENTS
        return _MISALIGNED if any(address(arguments[n]) % cuda.ALIGNMENT for n in self._graph.on_gpu) else None

    def _why_not_yet(self, key: Any) -> str | None:
        if self._graph.on_gpu and torch.cuda.is_current_stream_capturing():
            return _CAPTURING
        if len(self._counts) >= _MOST_COUNTED:
            self._counts.clear()
        self._counts[key] += 1
        if len(self._outcomes) >= _MOST_PLANS:
            return _TOO_MANY_SHAPES
        is_steady = list(self._recent).count(key) == _IN_A_ROW or self._counts[key] >= _IN_ALL
        return None if self._is_first or is_steady else _NEW_SHAPE

    def _compile(self, model: Model, arguments: Sequence[Any]) -> tuple[Any, _Outcome]:
        began, target = time.monotonic(), _target(self._options.target, arguments)
        try:
            if isinstance(tape := self._graph.tape(arguments), str):
                return self._graph.in_pytorch(*arguments), _refused(tape)
            groups, modes = _cut(tape, target), _modes()
            first = FirstCall(tape, [*arguments, *tape.captured])
            with full_precision():
                result = first.run(self._graph.in_pytorch, arguments)
            if modes != _modes():
                return result, _refused("it turns gradients or autocast on or off")
            outcome = self._plan(model, tape, groups, target, arguments)
            # Each kernel was checked alone. The graph is also checked whole, on the real inputs.
            with full_precision(), torch.no_grad():
                wrong = outcome.plan and first.difference(outcome.plan, result)
            return result, _refused(_DIFFERS, f": {wrong}") if wrong else outcome
        finally:
            model.report.seconds += time.monotonic() - began

    def _plan(
        self, model: Model, tape: Tape, groups: list[Group], target: Target, arguments: Sequence[Any]
    ) -> _Outcome:
        options = self._options

        def constants() -> Tensors:
            inputs = [*arguments, *tape.captured]
            given = {value: inputs[n] for n, value in tape.inputs.items() if value.is_constant}
            with torch.no_grad(), internals.without_autocast():
                return given | fold(tape.folds, given, {value for group in groups for value in group.reads})

        trials = options.trials if self._is_first else options.later_trials
        left = math.inf if options.seconds is None else options.seconds - model.report.seconds
        policy = None if options.policy is None else os.fspath(options.policy)
        entries = choose(groups, constants, target, trials, options.seconds, left, policy)
        model.report.measured += sum(entry.measured for entry in entries)
        summary = Summary.of(tape, groups, entries)
        dtypes = [group.reason for group in groups if group.reason and group.reason.startswith(UNSUPPORTED_DTYPE)]
        warning = ("some operators", f"{dtypes[0]}; convert the model with float()") if dtypes else None
        if kernels := {g: e.artifact for e in entries if e.artifact and not e.comparison.reason for g in e.groups}:
            return _Outcome(summary, Plan(tape, groups, kernels, target, options.freeze), None, warning)
        return _Outcome(summary, None, warning[1] if warning else LOST_TO_PYTORCH if entries else _NO_KERNEL, warning)


def _modes() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), internals.is_autocasting()


def _target(name: str, arguments: Sequence[Any]) -> Target:
    tensors = tensor_leaves(arguments)
    # A model on a GPU may also be given a few numbers on the CPU.
    on_gpu = [tensor for tensor in tensors if tensor.is_cuda]
    target = target_for(name, on_gpu[:1] or [torch.empty(0, device="cpu")])
    backends.require_device(target)
    return target


def _cut(tape: Tape, target: Target) -> list[Group]:
    mark(tape, torch.device(str(target) if target.kind == "cuda" else "cpu"), translations := Translations())
    arrange(tape, channels_last=target.kind == "cpu")
    return fuse(tape, translations)
