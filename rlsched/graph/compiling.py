"""From one call of a graph to a plan: trace it, cut it into groups, choose their kernels, and check the whole."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch

from rlsched import backends
from rlsched.errors import Error, OutgrownWeight, suggest
from rlsched.frontend import internals
from rlsched.frontend.precision import full_precision
from rlsched.frontend.tape import Tape, tensor_leaves
from rlsched.graph.check import FirstCall
from rlsched.graph.choosing import Choosing
from rlsched.graph.cuts import Cuts
from rlsched.graph.fusion import Group
from rlsched.graph.graphs import Graph
from rlsched.graph.kernels import Search, kernels_of
from rlsched.graph.marking import UNSUPPORTED_DTYPE
from rlsched.graph.plan import Plan
from rlsched.graph.pytorch import Tensors, fold
from rlsched.graph.report import LOST_TO_PYTORCH, Report, Summary
from rlsched.graph.variation import Call, Domain
from rlsched.ir.sizes import Undecided, most
from rlsched.targets import Target
from rlsched.tuning.tune import check_budget, target_for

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


class Outcome(NamedTuple):
    """Of compiling a graph for a domain: a plan, or else the reason for none. `warning` is (about what, why)."""

    summary: Summary
    plan: Plan | None = None
    reason: str | None = None
    warning: tuple[str, str] | None = None


def refused(reason: str, detail: str = "") -> Outcome:
    summary = Summary([("a whole graph", reason.partition(";")[0])])
    return Outcome(summary, None, reason, ("a graph", reason + detail))


class Compilation:
    """It traces the graph as it is made. `outcome` is None until there is a plan or a refusal."""

    def __init__(
        self, graph: Graph, arguments: Sequence[Any], call: Call, target: Target, earlier: Sequence[Domain] = ()
    ) -> None:
        self._graph, self._target = graph, target
        try:
            self._trace(*graph.tape(arguments, call, earlier))
        except Undecided:  # A pass needs to know more of the sizes than their ranges say.
            self._trace(*graph.tape(arguments, call, earlier, is_fixed=True))

    def _trace(self, domain: Domain, tape: Tape | str) -> None:
        self.domain, self.outcome = domain, refused(tape) if isinstance(tape, str) else None
        self._tape = Tape() if isinstance(tape, str) else tape
        self._cuts, self.is_checked = Cuts(self._tape, self._target), bool(self.outcome)
        self.groups = self._cuts.usual.groups

    @property
    def left(self) -> float:
        """How many operators and workloads PyTorch runs."""
        if not (self.outcome and self.outcome.plan):
            return math.inf
        return len(self.outcome.summary.left) + sum(row.calls for row in self.outcome.summary.rows if row.reason)

    @property
    def weight_bytes(self) -> int:
        return sum(most(value.nbytes) for value in self._tape.inputs.values() if value.is_constant)

    def plan(self, arguments: Sequence[Any], options: Options, trials: int, report: Report) -> None:
        if self.outcome:
            return
        tape, target = self._tape, self._target

        def constants(groups: Sequence[Group]) -> Tensors:
            inputs = [*arguments, *tape.captured]
            given = {value: inputs[n] for n, value in tape.inputs.items() if value.is_constant}
            with torch.no_grad(), internals.without_autocast():
                return given | fold(tape.folds, given, {value for group in groups for value in group.reads})

        left = math.inf if options.seconds is None else options.seconds - report.seconds
        seconds = options.seconds
        if left <= 0 and self.domain.symbols:  # This plan takes the place of one that had kernels.
            trials, seconds, left = 0, None, math.inf
        policy = None if options.policy is None else os.fspath(options.policy)
        search = Search(target, trials, seconds, time.monotonic() + left, policy, self.weight_bytes)
        choosing = Choosing(self._cuts, constants, search)
        cut, entries = choosing.best()
        report.measured += choosing.measured
        summary, groups = Summary.of(cut, entries), cut.groups
        dtypes = [group.reason for group in groups if group.reason and group.reason.startswith(UNSUPPORTED_DTYPE)]
        warning = ("some operators", f"{dtypes[0]}; convert the model with float()") if dtypes else None
        if kernels := kernels_of(entries):
            self.outcome = Outcome(summary, Plan(cut.tape, groups, kernels, target, options.freeze), None, warning)
        else:
            reason = warning[1] if warning else LOST_TO_PYTORCH if entries else _NO_KERNEL
            self.outcome = Outcome(summary, None, reason, warning)

    def check(self, arguments: Sequence[Any], call: Call, plan: Callable[[], None] = lambda: None) -> Any:
        """Run the call in PyTorch, and return its result. Each kernel was checked alone, and this checks them together.

        `plan` is called in between, so that no time goes into a graph that raises.
        """
        if self.is_checked:
            return self._graph.in_pytorch(*arguments)
        modes, first = _modes(), FirstCall(self._tape, [*arguments, *self._tape.captured])
        with full_precision():
            result = first.run(self._graph.in_pytorch, arguments)
        if modes != _modes():
            self.outcome = refused("it turns gradients or autocast on or off")
        plan()
        if self.outcome and self.outcome.plan:
            with full_precision(), torch.no_grad():
                try:
                    if wrong := first.difference(self.outcome.plan, self.domain.bound(call), result):
                        self.outcome = refused(_DIFFERS, f": {wrong}")
                except OutgrownWeight:  # It did so after the trace. The plan's next call finds that too, and is redone.
                    pass
        self.is_checked = True
        return result


def _modes() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), internals.is_autocasting()


def target_of(name: str, arguments: Sequence[Any]) -> Target:
    tensors = tensor_leaves(arguments)
    # A model on a GPU may also be given a few numbers on the CPU.
    on_gpu = [tensor for tensor in tensors if tensor.is_cuda]
    target = target_for(name, on_gpu[:1] or [torch.empty(0, device="cpu")])
    backends.require_device(target)
    return target
