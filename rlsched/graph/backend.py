"""The entry point of `torch.compile(model, backend="rlsched")`, and when a graph is compiled for which sizes."""

import collections
import contextlib
import functools
import gc
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from rlsched.backends import cuda
from rlsched.errors import OutgrownWeight
from rlsched.frontend import internals
from rlsched.graph import calls
from rlsched.graph.calls import Model
from rlsched.graph.compiling import Compilation, Options, Outcome, refused, target_of
from rlsched.graph.graphs import NEEDS_TANGENTS, Graph
from rlsched.graph.report import Summary
from rlsched.graph.variation import Call
from rlsched.runtime import forks
from rlsched.runtime.marks import address
from rlsched.targets import Target

# A later fixed shape is compiled once it has come this often in a row, or this often in all.
_IN_A_ROW, _IN_ALL = 3, 32
_MOST_PLANS = 4  # of one graph
_MOST_COUNTED = 4096  # shapes
_COMPILING = forks.lock()
# While a thread compiles, PyTorch's operators wait this long for Python's lock each. The default is 5 ms.
_SWITCH_SECONDS = 1e-4
# A compilation this long leaves a full garbage collection due, which would stall a later request for half a second.
_LONG_SECONDS = 3
COMPILER_THREAD = "rlsched compiler"

# Why a call ran in PyTorch, and after the semicolon what to do about it.
_RECORDED = "it was the first call of its plan, which is checked against it; keep to a few graphs"
_NEW_SHAPE = "its shape had not come often enough to be compiled; pad the inputs to a few shapes"
_TOO_MANY_SHAPES = f"its graph has {_MOST_PLANS} plans for other sizes or numbers; pad the inputs to a few shapes"
_WIDENING = "its sizes were being compiled in the background; call the model once at its largest sizes"
_BUSY = "another thread was compiling; call the model once before starting the threads"
_CAPTURING = "a CUDA graph was being captured before its shape was compiled; call the model once before the capture"
_MISALIGNED = f"an input does not start on a multiple of {cuda.ALIGNMENT} bytes; clone() it"
_WRITES_A_WEIGHT = "it writes into an input that overlaps a weight; clone() that input"


def backend(
    module: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, **_: Any
) -> Callable[..., Any]:
    """Other keywords, such as `mode`, are for Inductor."""
    chosen, graph, model = Options.of(options or {}), Graph(module, examples), calls.running() or Model()
    model.make_latest()
    frame = internals.frame_being_compiled(), graph.weight_shapes
    # After an open graph, a fixed one is for a size of 1.
    is_urgent = graph.variation or frame not in model.frames or any(own.is_open for own in model.frames[frame])
    dispatcher = _Dispatcher(graph, chosen, model, bool(is_urgent))
    if not graph.refusal:
        earlier = model.frames.setdefault(frame, weakref.WeakSet())
        # torch.compile will call this graph in place of the fixed one that it came from.
        for other in earlier if graph.variation else ():
            other.rest()
        earlier.add(dispatcher)
    return dispatcher


calls.follow_models_of(backend)


class _Dispatcher:
    """Runs one graph: by a plan where its sizes have one, and else in PyTorch. Models of one class share it.

    The caller waits for the graph's first plan, which is made at once if it `is_urgent`, and for no later one.
    """

    def __init__(self, graph: Graph, options: Options, model: Model, is_urgent: bool) -> None:
        self._graph, self._options, self._model, self._is_urgent = graph, options, model, is_urgent
        self.is_open = bool(graph.variation)
        self._refusal = refused(graph.refusal) if graph.refusal else None
        self._compiled: list[Compilation] = []  # those that leave the least to PyTorch first
        self._steady: tuple[Callable[..., Any], Summary] | None = None  # the only plan's quick call
        self._thread: threading.Thread | None = None
        self._failure: str | None = None  # of that thread, after which none is started
        self._counts: collections.Counter[Call] = collections.Counter()
        self._recent: collections.deque[Call] = collections.deque(maxlen=_IN_A_ROW)

    def __call__(self, *given: Any) -> Any:
        model, arguments = calls.running() or self._model, self._graph.unwrapped(given)
        steady = self._steady
        if steady and not self._hindrance(arguments) and (outputs := steady[0](arguments, {})) is not None:
            model.count(None, steady[1], arguments, self._graph.constants)
            return outputs
        outcome, reason, result = self._run(model, arguments)
        model.count(reason, outcome and outcome.summary, arguments, self._graph.constants)
        if outcome and outcome.warning:
            model.warn(*outcome.warning)
        if outcome and outcome.plan:
            model.note_compared(outcome.summary, outcome.plan.compared_bytes)
            needs_tests = reason or outcome.warning or outcome.plan.may_write_a_weight or not self._graph.is_fixed
            if outcome.plan.quickly and not needs_tests:
                self._steady = outcome.plan.quickly, outcome.summary
        return result

    def rest(self) -> None:
        """Free the memory of a graph of fixed shapes. Another call would pack its weights again."""
        for own in () if self.is_open else self._compiled:
            if own.outcome and own.outcome.plan:
                own.outcome.plan.release()

    def _run(self, model: Model, arguments: Sequence[Any]) -> tuple[Outcome | None, str | None, Any]:
        """The outcome for the call's sizes if they have one, why PyTorch ran the call if it did, and the result."""
        outcome, reason = self._refusal, self._graph.refusal or self._hindrance(arguments)
        if not reason:
            self._recent.append(call := self._graph.call(arguments))
            found = next((own for own in self._compiled if own.is_checked and own.domain.holds(call)), None)
            if found and (outcome := found.outcome):
                sizes = found.domain.bound(call)
                if outcome.plan and not outcome.plan.writes_a_weight(arguments, sizes):
                    try:
                        return outcome, None, outcome.plan(arguments, sizes)
                    except OutgrownWeight:
                        self._graph.packs_int4, self._is_urgent, self._compiled = False, True, []
                        self._steady = None
                        return self._run(model, arguments)
                reason = outcome.reason or _WRITES_A_WEIGHT
            elif not (reason := self._why_not_yet(call) or self._widen(model, arguments, call)):
                reason = _BUSY  # While one thread compiles, the others go on in PyTorch.
                if _COMPILING.acquire(blocking=False):
                    try:
                        return self._compile(model, arguments, call)
                    finally:
                        _COMPILING.release()
        return outcome, reason, self._graph.in_pytorch(*arguments)

    def _hindrance(self, arguments: Sequence[Any]) -> str | None:
        if internals.has_tangents() or internals.is_transforming():
            return NEEDS_TANGENTS
        on_gpu = self._graph.on_gpu
        return _MISALIGNED if on_gpu and any(address(arguments[n]) % cuda.ALIGNMENT for n in on_gpu) else None

    def _why_not_yet(self, call: Call) -> str | None:
        if self._graph.on_gpu and torch.cuda.is_current_stream_capturing():
            return _CAPTURING
        if self._thread and self._thread.is_alive():
            return _WIDENING
        if any(own.domain.holds(call) for own in self._compiled):
            return None
        if self._failure and self._compiled:
            return self._failure
        if len(self._counts) >= _MOST_COUNTED:
            self._counts.clear()
        self._counts[call] += 1
        if len(self._compiled) >= _MOST_PLANS:
            return _TOO_MANY_SHAPES
        is_steady = list(self._recent).count(call) == _IN_A_ROW or self._counts[call] >= _IN_ALL
        is_near = any(own.domain.is_near(call) and not own.domain.spans(call) for own in self._compiled)
        return None if is_steady or is_near or (self._is_urgent and not self._compiled) else _NEW_SHAPE

    def _widen(self, model: Model, arguments: Sequence[Any], call: Call) -> str | None:
        """Start a thread for a later plan, unless this is the first or the call has one."""
        if not self._compiled or any(own.domain.holds(call) for own in self._compiled):
            return None
        given = model, arguments, call, target_of(self._options.target, arguments), _autocasts()
        self._thread = threading.Thread(target=self._compile_aside, args=given, name=COMPILER_THREAD)
        self._thread.start()
        return _WIDENING

    def _compile(self, model: Model, arguments: Sequence[Any], call: Call) -> tuple[Outcome | None, str, Any]:
        options, target = self._options, target_of(self._options.target, arguments)
        if ready := next((own for own in self._compiled if own.domain.holds(call)), None):
            result = ready.check(arguments, call)
            kept = [
                own
                for own in self._compiled
                if own is ready or own.left < ready.left or not ready.domain.replaces(own.domain)
            ]
            self._compiled = sorted(kept, key=lambda own: own.left)
        else:
            trials = options.trials if self._is_urgent else options.later_trials
            began = time.monotonic()
            with _timed(model):
                ready = Compilation(self._graph, arguments, call, target)
                result = ready.check(
                    arguments, call, functools.partial(ready.plan, arguments, options, trials, model.report)
                )
            self._compiled = [ready, *self._compiled]
            if self.is_open and time.monotonic() - began > _LONG_SECONDS:
                gc.collect()
        return ready.outcome, (ready.outcome and ready.outcome.reason) or _RECORDED, result

    def _compile_aside(
        self, model: Model, arguments: Sequence[Any], call: Call, target: Target, autocasts: Sequence[Any]
    ) -> None:
        """A failure leaves such sizes to PyTorch, as no caller is there to raise it to."""
        earlier = [own.domain for own in self._compiled if own.domain.is_near(call)]
        with _COMPILING, _timed(model), contextlib.ExitStack() as stack:
            if any(own.domain.holds(call) for own in self._compiled):  # Two callers may each have started one.
                return
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(_SWITCH_SECONDS)
            for context in autocasts:
                stack.enter_context(context)
            try:
                made = Compilation(self._graph, arguments, call, target, earlier)
                made.plan(arguments, self._options, self._options.later_trials, model.report)
                self._compiled = [*self._compiled, made]
            except Exception as error:
                self._failure = f"compiling it for other sizes failed ({type(error).__name__}: {error})".replace(
                    ";", ","
                )
                model.warn("some sizes", self._failure)


def finish_compiling() -> None:
    """Wait for the threads that compile. A child forked meanwhile would get their locks, and never their plans."""
    for thread in threading.enumerate():
        if thread.name == COMPILER_THREAD and thread is not threading.current_thread():
            thread.join()


os.register_at_fork(before=finish_compiling)


def _autocasts() -> list[Any]:
    """This thread's, for another to enter."""
    enabled = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    return [torch.autocast(device, torch.get_autocast_dtype(device)) for device in enabled]


@contextlib.contextmanager
def _timed(model: Model) -> Iterator[None]:
    began = time.monotonic()
    try:
        yield
    finally:
        model.report.seconds += time.monotonic() - began
