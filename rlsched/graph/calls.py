"""Following the calls of each compiled model: which of them kernels serve, and what to say if few do.

torch.compile shares graphs among models of one class, and makes none for some models. So a model is known by the
context object that torch.compile made for it, which has hooks around each call.
"""

import collections
import contextlib
import functools
import inspect
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from rlsched.errors import Error
from rlsched.frontend import internals
from rlsched.graph.report import LOST_TO_PYTORCH, Report, Summary, merged
from rlsched.measure.locks import if_no_other_thread
from rlsched.measure.workers import shared_workers
from rlsched.runtime.modules import modules_of

_PATIENCE = 16  # calls of graphs, after which their counts are taken as typical
_EARLY_BUILDERS = 4  # A model with no kernel should not cost a process for each core.
_NO_GRAPH = (
    "torch.compile made no graph of it; it skips recurrent layers, and stops at its limit of recompilations. "
    "Run with TORCH_LOGS=graph_breaks,recompiles to see where, and compile the other parts alone"
)
_OUTSIDE = (
    "no graph has the weights of {}; torch.compile skips recurrent layers, and sees only what the compiled function "
    "calls. Compile a part that is called from elsewhere too, or run with TORCH_LOGS=graph_breaks"
)
_THREAD = threading.local()
_BY_MODULE: "weakref.WeakKeyDictionary[nn.Module, Model]" = weakref.WeakKeyDictionary()
_latest: list[Report] = []


@dataclass(slots=True)
class _Call:
    """`modules` and `uses`, which has what became of each weight by its id, are for a model's first call only."""

    model: "Model"
    modules: Sequence[nn.Module] | None
    graphs: int = 0
    uses: dict[int, tuple[int, str | None]] = field(default_factory=dict)


class Model:
    """What the graphs of one `torch.compile` share."""

    def __init__(self, function: Any = None) -> None:
        self.report, self._uncalled = Report(), function
        self.frames: dict[Any, weakref.WeakSet[Any]] = {}  # the graphs of each piece of code
        self._summaries: dict[Summary, int] = {}  # each with the bytes of weights that its plan compares
        self._remedies: dict[str, str] = {}
        self._warned: set[str] = set()
        self._why_mostly_left: str | None = None
        self._is_judged = False
        self._is_settled = False  # Past its first calls, only a missed one can change the judgement.

    def make_latest(self) -> None:
        _latest[:] = [self.report]

    def warn(self, what: str, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"rlsched leaves {what} to PyTorch: {reason}", stacklevel=2)

    def count(
        self, reason: str | None, summary: Summary | None, arguments: Sequence[Any], weights: Collection[int]
    ) -> None:
        """One call of a graph. `reason` is why PyTorch ran it, and `weights` are positions among the arguments."""
        if summary and summary not in self._summaries:
            self._summaries[summary] = 0
            self.report._add(summary)
        if reason:
            self._remedies[cause := reason.partition(";")[0]] = reason
            self.report.missed[cause] += 1
            self._is_settled = False
        else:
            self.report.served += 1
        if (call := getattr(_THREAD, "call", None)) and call.model is self:
            call.graphs += 1
            for n in () if call.modules is None else weights:
                call.uses[id(arguments[n])] = _size(arguments[n]), summary.uses.get(n) if summary else ""

    def note_compared(self, summary: Summary, nbytes: int) -> None:
        if nbytes != self._summaries[summary]:
            self._summaries[summary] = nbytes
            self.report.compared = max(self._summaries.values())

    def enter(self) -> Callable[[], None]:
        """Begin a call. The result ends it."""
        outer, handled, modules = getattr(_THREAD, "call", None), sys.exception(), None
        function, self._uncalled = self._uncalled, None
        if function is not None:
            _BY_MODULE.update(dict.fromkeys(modules := modules_of(function), self))
            self.make_latest()
            _start_builders()
        _THREAD.call = call = _Call(self, modules)

        def leave() -> None:
            _THREAD.call = outer
            if sys.exception() is not handled:
                self._uncalled = self._uncalled if function is None else function
            elif not (self._is_settled and call.graphs):
                self._judge(call)

        return leave

    def _judge(self, call: _Call) -> None:
        report = self.report
        if not call.graphs:
            self.count(_NO_GRAPH, None, (), ())
        if call.modules is not None:
            self._why_mostly_left = self._survey(call)
        if self._is_judged:
            return
        # Losing to PyTorch is what the comparison is for, so that is said only of a model that stays in use.
        reason = None if self._why_mostly_left == LOST_TO_PYTORCH else self._why_mostly_left
        if not reason and report.served + report.missed.total() >= _PATIENCE + len(self._summaries):
            self._is_settled = True
            # Each summary stands for a call that was recorded, which only happens once.
            is_missing = report.missed.total() - len(self._summaries) > report.served
            reason = self._remedies[report.missed.most_common(1)[0][0]] if is_missing else self._why_mostly_left
        self._is_judged = bool(reason)
        if reason and not any(said.partition(";")[0] in reason for said in self._warned):
            self.warn("most of this model", f"{reason}. rlsched.report(model) has the details")

    def _survey(self, call: _Call) -> str | None:
        """Why PyTorch has most of the work, if it has. Matrices and filters stand for the work that uses them."""
        sizes = collections.Counter[str]()
        for size, use in call.uses.values():
            if use is not None:
                sizes[use] += size
        parts = [part for module in call.modules or () for part in module.modules()]
        elsewhere = [part for part in parts if set(_models_of(part)) - {self}]
        seen = {*call.uses, *(id(own) for part in elsewhere for own in _weights(part))}
        for module in call.modules or ():
            self.report.outside += _unseen(module, type(module).__name__, seen)
        unseen = {id(own): _size(own) for module in call.modules or () for own in _weights(module)}
        sizes[_OUTSIDE.format(", ".join(self.report.outside[:3]))] = sum(unseen[n] for n in unseen.keys() - seen)
        if not call.graphs:
            return _NO_GRAPH
        if sizes.pop("", 0) >= sizes.total():
            return None
        ((reason, _),) = sizes.most_common(1)
        return reason


def _start_builders() -> None:
    """They then start while torch.compile traces. A failure can wait until a build needs them."""
    with contextlib.suppress(OSError), if_no_other_thread() as is_free:
        if is_free:
            shared_workers()[0].warm_up(_EARLY_BUILDERS)


def _weights(module: nn.Module) -> list[Any]:
    """Its parameters, with the tensors that one wraps in its place."""
    found: list[Any] = list(module.parameters())
    for own in found:
        found += [getattr(own, name) for name in own.__tensor_flatten__()[0]] if internals.is_wrapper(own) else []
    return [own for own in found if not internals.is_wrapper(own)]


def _size(weight: Any) -> int:
    return weight.numel() if not nn.parameter.is_lazy(weight) and weight.dim() > 1 else 0


def _unseen(module: nn.Module, name: str, seen: set[int]) -> list[str]:
    """The largest submodules of which no graph has a weight."""
    if (own := [id(weight) for weight in _weights(module) if _size(weight)]) and seen.isdisjoint(own):
        return [name]
    return [found for part, child in module.named_children() for found in _unseen(child, f"{name}.{part}", seen)]


def running() -> Model | None:
    """The model that this thread is in a call of."""
    return call.model if (call := getattr(_THREAD, "call", None)) else None


def follow_models_of(backend: Callable[..., Any]) -> None:
    """Give each later `torch.compile` with this back end a `Model`, which is told of every call.

    torch.compile offers a back end no hook for that, so the method that wraps a function is extended.
    """
    contexts = internals.compile_context_class()
    wrap = contexts.__call__

    @functools.wraps(wrap)
    def wrap_and_follow(context: Any, function: Any) -> Any:
        if internals.backend_of(context) is backend and "rlsched" not in vars(context):
            context.rlsched = Model(function)
            internals.around_each_call(context, context.rlsched.enter)
        return wrap(context, function)

    contexts.__call__ = wrap_and_follow


def report(model: Any = None) -> Report:
    """What the torch.compile back end has done with a model, and how many of its calls ran in kernels: print it.

    Give what torch.compile returned, or a module whose `forward` or whose parts were compiled. With nothing, it is of
    the model that was compiled last.
    """
    if model is None:
        if not _latest:
            raise Error('no model has been compiled; call the result of torch.compile(model, backend="rlsched") first')
        return _latest[0]
    parts = list(model.modules()) if isinstance(model, nn.Module) else []
    models = [own for part in parts or [model] for own in _models_of(part)]
    if not (models := list(dict.fromkeys(models or [_BY_MODULE[part] for part in parts if part in _BY_MODULE]))):
        raise Error(
            f"this {type(model).__name__} has not been compiled with rlsched; "
            'give the result of torch.compile(model, backend="rlsched"), or the module whose forward it replaced'
        )
    return models[0].report if len(models) == 1 else merged([own.report for own in models])


def _models_of(item: Any) -> list[Model]:
    """That of a compiled function, or those of a module's compiled methods."""
    found = []
    for own in [*vars(item).values(), type(item).forward] if isinstance(item, nn.Module) else [item]:
        function = own.__func__ if inspect.ismethod(own) else own
        if inspect.isfunction(function):
            context = internals.context_of(inspect.unwrap(function, stop=internals.context_of))
            found.append(getattr(context, "rlsched", None))
    return list(filter(None, found))
