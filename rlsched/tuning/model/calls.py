"""Following the calls of each compiled model: which of them kernels serve, and what to say if few do.

torch.compile shares graphs among models of one class, and makes none for some models. So a model is known by the
context object that torch.compile made for it, which is found on the stack and has hooks around each call.
"""

import collections
import contextlib
import inspect
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from rlsched.backends.origin import modules_of
from rlsched.errors import Error
from rlsched.tuning.model.report import LOST_TO_PYTORCH, Report, Summary, merged

_PATIENCE = 16  # calls of graphs, after which their counts are taken as typical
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


@dataclass
class _Call:
    """`modules` and `uses`, which has what became of each weight by its id, are for a model's first call only."""

    model: "Model"
    modules: Sequence[nn.Module] | None
    graphs: int = 0
    uses: dict[int, tuple[int, str | None]] = field(default_factory=dict)


class Model:
    """What the graphs of one `torch.compile` share."""

    def __init__(self) -> None:
        self.report = Report()
        self.frames: set[Any] = set()
        self._summaries: dict[Summary, int] = {}  # each with the bytes of weights that its plan compares
        self._remedies: dict[str, str] = {}
        self._warned: set[str] = set()
        self._why_mostly_left: str | None = None
        self.make_latest()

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

    def enter(self, modules: Sequence[nn.Module] | None = None) -> Callable[[], None]:
        """Begin a call. The result ends it."""
        outer, handled = getattr(_THREAD, "call", None), sys.exception()
        _THREAD.call = call = _Call(self, modules)

        def leave() -> None:
            _THREAD.call = outer
            if sys.exception() is handled:
                self._judge(call)

        return leave

    def _judge(self, call: _Call) -> None:
        report = self.report
        if not call.graphs:
            self.count(_NO_GRAPH, None, (), ())
        if call.modules is not None:
            self._why_mostly_left = self._survey(call)
        if self._warned:
            return
        # Losing to PyTorch is what the comparison is for, so that is said only of a model that stays in use.
        reason = None if self._why_mostly_left == LOST_TO_PYTORCH else self._why_mostly_left
        if not reason and report.served + report.missed.total() >= _PATIENCE + len(self._summaries):
            # Each summary stands for a call that was recorded, which only happens once.
            is_missing = report.missed.total() - len(self._summaries) > report.served
            reason = self._remedies[report.missed.most_common(1)[0][0]] if is_missing else self._why_mostly_left
        if reason:
            self.warn("most of this model", f"{reason}. rlsched.report(model) has the details")

    def _survey(self, call: _Call) -> str | None:
        """Why PyTorch has most of the work, if it has. Matrices and filters stand for the work that uses them."""
        sizes = collections.Counter[str]()
        for size, use in call.uses.values():
            if use is not None:
                sizes[use] += size
        for module in call.modules or ():
            self.report.outside += _unseen(module, type(module).__name__, call.uses)
        unseen = {id(own): _size(own) for module in call.modules or () for own in module.parameters()}
        sizes[_OUTSIDE.format(", ".join(self.report.outside[:3]))] = sum(unseen[n] for n in unseen.keys() - call.uses)
        if not call.graphs:
            return _NO_GRAPH
        if sizes.pop("", 0) >= sizes.total():
            return None
        ((reason, _),) = sizes.most_common(1)
        return reason


def _size(weight: Any) -> int:
    return weight.numel() if not nn.parameter.is_lazy(weight) and weight.dim() > 1 else 0


def _unseen(module: nn.Module, name: str, seen: Mapping[int, Any]) -> list[str]:
    """The largest submodules of which no graph has a weight."""
    if (own := [id(weight) for weight in module.parameters() if _size(weight)]) and seen.keys().isdisjoint(own):
        return [name]
    return [found for part, child in module.named_children() for found in _unseen(child, f"{name}.{part}", seen)]


def running() -> Model | None:
    """The model that this thread is in a call of."""
    return call.model if (call := getattr(_THREAD, "call", None)) else find()


def find(backend: Any = None) -> Model | None:
    """The same, from the stack. With a `backend`, only a model that was compiled with it."""
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_name == "compile_wrapper" and "cleanups" in frame.f_locals):
        frame = frame.f_back
    if frame is None:
        return None
    context = frame.f_locals["self"]
    if "rlsched" not in vars(context):
        compiler = context.callback
        while hasattr(compiler, "_torchdynamo_orig_backend"):
            compiler = compiler._torchdynamo_orig_backend
        if backend and getattr(compiler, "compiler_fn", compiler) is not backend:
            return None
        if vars(context).setdefault("rlsched", model := Model()) is model:
            modules = modules_of(frame.f_locals["fn"])
            _BY_MODULE.update(dict.fromkeys(modules, model))
            frame.f_locals["cleanups"].append(model.enter(modules))
            context.enter_exit_hooks.append(model.enter)
    return vars(context)["rlsched"]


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
    wrappers = [model, *(own for part in parts for own in vars(part).values())]
    contexts = [context for wrapper in wrappers if (context := _context_of(wrapper))]
    models = [vars(own)["rlsched"] for own in contexts if "rlsched" in vars(own)]
    models = list(dict.fromkeys(models or [_BY_MODULE[part] for part in parts if part in _BY_MODULE]))
    if not (models or contexts):
        raise Error(
            f"this {type(model).__name__} has not been compiled; "
            'give the result of torch.compile(model, backend="rlsched"), or the module whose forward it replaced'
        )
    return models[0].report if len(models) == 1 else merged([own.report for own in models])


def _context_of(compiled: Any) -> Any:
    function = getattr(compiled, "__func__", compiled) if inspect.ismethod(compiled) else compiled
    if inspect.isfunction(function) and function.__code__.co_name == "compile_wrapper":
        with contextlib.suppress(ValueError):
            return (function.__closure__ or ())[function.__code__.co_freevars.index("self")].cell_contents
    return None
