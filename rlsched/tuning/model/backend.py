"""The entry point of `torch.compile(model, backend="rlsched")`, and when each shape of a graph is compiled."""

import collections
import math
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from rlsched import backends
from rlsched.backends import cuda
from rlsched.errors import Error, suggest
from rlsched.ir.workload import Workload
from rlsched.measure.check import TOLERANCE
from rlsched.targets import CpuTarget, Target
from rlsched.tuning.model.fusion import Group, fuse
from rlsched.tuning.model.graphs import Graph
from rlsched.tuning.model.kernels import choose
from rlsched.tuning.model.layouts import arrange
from rlsched.tuning.model.marking import UNSUPPORTED_DTYPE, mark
from rlsched.tuning.model.plan import Plan
from rlsched.tuning.model.pytorch import Tensors, fold
from rlsched.tuning.model.report import Report
from rlsched.tuning.model.tape import Tape, found_in
from rlsched.tuning.tune import check_budget, target_for
from rlsched.workloads.precision import full_precision

# A later shape is compiled once it has come this often in a row, or this often in all.
_IN_A_ROW, _IN_ALL = 3, 32
_MOST_PLANS = 4  # of one graph, as each packs the weights again
_MOST_COUNTED = 4096  # shapes
_COMPILING = threading.RLock()
_latest: list[Report] = []


@dataclass(frozen=True)
class Options:
    trials: int = 16
    later_trials: int = 0
    seconds: float | None = None
    policy: str | os.PathLike[str] | None = None
    target: str = "auto"

    @staticmethod
    def of(given: Mapping[str, Any]) -> "Options":
        known = [own.name for own in fields(Options)]
        for name in given.keys() - known:
            raise Error(f"unknown option {name!r}; {suggest(str(name), known)}")
        options = Options(**given)
        check_budget(options.seconds, trials=options.trials, later_trials=options.later_trials)
        return options


class _Model:
    """What the graphs of one `torch.compile` share."""

    def __init__(self, options: Options) -> None:
        self.options, self.report = options, Report()
        self.frames: set[Any] = set()
        self._warned: set[str] = set()

    def warn(self, what: str, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"rlsched leaves {what} to PyTorch: {reason}", stacklevel=2)

    def refuse(self, reason: str) -> None:
        self.report.left["a whole graph", reason.partition(";")[0]] += 1
        self.warn("a graph", reason)


def backend(
    module: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, **_: Any
) -> Callable[..., Any]:
    """Other keywords, such as `mode`, are for Inductor."""
    # The caller is torch.compile's own object for the model, and the only thing that its graphs have in common.
    owner = getattr(sys._getframe(1).f_locals.get("self"), "__dict__", {})
    model = owner.get("rlsched") or owner.setdefault("rlsched", _Model(Options.of(options or {})))
    _latest[:] = [model.report]
    if (graph := Graph(module, examples)).refusal:
        model.refuse(graph.refusal)
        return module.forward
    frame = getattr(torch._guards.CompileContext.current_compile_id(), "frame_id", None), graph.weight_shapes
    is_first = frame not in model.frames
    model.frames.add(frame)
    return _Dispatcher(graph, model, is_first)


def report() -> Report:
    """What the torch.compile back end has done with the model that it last saw: print it."""
    if not _latest:
        raise Error('no model has been compiled; call the result of torch.compile(model, backend="rlsched") first')
    return _latest[0]


def operators(model: Callable[..., Any], inputs: Sequence[Any] | Mapping[str, Any]) -> list[Workload]:
    """The distinct workloads that the back end would tune for a model, for `train`. The model is run once."""
    found: list[Workload] = []

    def collect(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            result, tape = graph.record(arguments)
            if isinstance(tape, Tape):
                groups = _cut(tape, _target("auto", arguments))
                found.extend(group.translation.workload for group in groups if group.translation)
            return result

        return module.forward if (graph := Graph(module, examples)).refusal else run

    with torch.no_grad():
        compiled = torch.compile(model, backend=collect, dynamic=False)
        compiled(**inputs) if isinstance(inputs, Mapping) else compiled(*found_in(inputs, torch.Tensor))
    return list(dict.fromkeys(found))


class _Dispatcher:
    """Runs one graph: by a plan where its shapes have one, and else in PyTorch."""

    def __init__(self, graph: Graph, model: _Model, is_first: bool) -> None:
        self._graph, self._model, self._is_first = graph, model, is_first
        self._plans: dict[Any, Plan | None] = {}
        self._counts: collections.Counter[Any] = collections.Counter()
        self._recent: collections.deque[Any] = collections.deque(maxlen=_IN_A_ROW)
        self._on_gpu = False

    def __call__(self, *arguments: Any) -> Any:
        key = self._graph.key(arguments)
        self._recent.append(key)
        if not (self._on_gpu and _is_misaligned(arguments)):
            if plan := self._plans.get(key):
                return plan(arguments)
            # While one thread compiles, the others go on in PyTorch.
            if key not in self._plans and self._is_due(key) and _COMPILING.acquire(blocking=False):
                try:
                    if key not in self._plans:
                        return self._compile(key, arguments)
                finally:
                    _COMPILING.release()
        return self._graph.module.forward(*arguments)

    def _is_due(self, key: Any) -> bool:
        if len(self._counts) >= _MOST_COUNTED:
            self._counts.clear()
        self._counts[key] += 1
        is_steady = list(self._recent).count(key) == _IN_A_ROW or self._counts[key] >= _IN_ALL
        return self._is_first or (is_steady and len(self._plans) < _MOST_PLANS)

    def _compile(self, key: Any, arguments: Sequence[Any]) -> Any:
        began, model = time.monotonic(), self._model
        target = _target(model.options.target, arguments)
        self._on_gpu = target.kind == "cuda"
        if self._on_gpu and (_is_misaligned(arguments) or torch.cuda.is_current_stream_capturing()):
            return self._graph.module.forward(*arguments)
        with full_precision():
            result, tape = self._graph.record(arguments)
        try:
            plan = self._plan(tape, target, arguments, result) if isinstance(tape, Tape) else tape
        finally:
            model.report.seconds += time.monotonic() - began
        if isinstance(plan, str):
            model.refuse(plan)
        self._plans[key], self._is_first = plan if isinstance(plan, Plan) else None, False
        return result

    def _plan(self, tape: Tape, target: Target, arguments: Sequence[Any], result: Any) -> Plan | str | None:
        """Or why the graph is refused; or None if it has no use for a kernel."""
        model, options, groups = self._model, self._model.options, _cut(tape, target)
        if reason := next((g.reason for g in groups if g.reason and g.reason.startswith(UNSUPPORTED_DTYPE)), None):
            model.warn("some operators", reason)

        def constants() -> Tensors:
            inputs = [*arguments, *tape.captured]
            given = {value: inputs[n] for n, value in tape.inputs.items() if value.is_constant}
            with torch.no_grad():
                return given | fold(tape.folds, given, {value for group in groups for value in group.reads})

        trials = options.trials if self._is_first else options.later_trials
        left = math.inf if options.seconds is None else options.seconds - model.report.seconds
        policy = None if options.policy is None else os.fspath(options.policy)
        entries = choose(groups, constants, target, trials, options.seconds, left, policy)
        model.report._add(groups, entries)
        kernels = {g: e.artifact for e in entries if e.artifact and not e.verdict.reason for g in e.groups}
        if not kernels:
            return None
        plan = Plan(tape, groups, kernels, target)
        # Each kernel was checked alone. A graph that can be run twice is also checked whole, on the real inputs.
        with full_precision():
            if all(op.is_pure for op in tape.ops) and not all(map(_agree, plan(arguments), result)):
                return f"its result on these inputs differed from PyTorch's by more than {TOLERANCE:g} of the largest"
        return plan


def _target(name: str, arguments: Sequence[Any]) -> Target:
    tensors = list(found_in(arguments, torch.Tensor))
    # A model on a GPU may also be given a few numbers on the CPU.
    on_gpu = [tensor for tensor in tensors if tensor.is_cuda]
    target = target_for(name, on_gpu[:1] or [torch.empty(0, device="cpu")])
    backends.require_device(target)
    if isinstance(target, CpuTarget) and "threads" not in name.lower():
        return replace(target, threads=min(target.threads, torch.get_num_threads()))
    return target


def _cut(tape: Tape, target: Target) -> list[Group]:
    mark(tape, torch.device(str(target) if target.kind == "cuda" else "cpu"))
    arrange(tape, channels_last=target.kind == "cpu")
    return fuse(tape)


def _is_misaligned(arguments: Sequence[Any]) -> bool:
    return any(x.is_cuda and x.data_ptr() % cuda.ALIGNMENT for x in arguments if isinstance(x, torch.Tensor))


def _agree(ours: Any, theirs: Any) -> bool:
    if not isinstance(theirs, torch.Tensor) or not theirs.numel():
        return True
    if not theirs.is_floating_point():
        return torch.equal(ours, theirs)
    largest = float(theirs.detach().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(ours, theirs, rtol=0, atol=TOLERANCE * largest, equal_nan=True)
