"""Comparing a traced function with its kernel, since a trace misses what PyTorch's dispatcher does not see."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from rlsched.errors import Error
from rlsched.frontend.conversions import copy_to_numpy
from rlsched.frontend.internals import tree_map_only, without_function_modes
from rlsched.frontend.precision import full_precision
from rlsched.frontend.state import Snapshot
from rlsched.frontend.structure import describe
from rlsched.frontend.tape import is_plain
from rlsched.frontend.tracer import KEEPS_STATE
from rlsched.ir.dtypes import is_float
from rlsched.ir.expr import Symbol
from rlsched.ir.ranges import buffer_at, small_checks
from rlsched.ir.reference import evaluate
from rlsched.ir.rewrite import nodes
from rlsched.ir.workload import Workload
from rlsched.measure.comparison import rough_mismatch, rough_share
from rlsched.runtime.kernel import Kernel
from rlsched.runtime.signature import Signature
from rlsched.workloads.tracing import Traced

Tensors = Sequence[torch.Tensor]

# A function that changed its state is called again: the second call may read that state, and the third accumulate it.
_MOST_CALLS = 3
_MOST_ONES = 3  # sizes of a range that are 1 together, other than all


class _Result(NamedTuple):
    structure: Any
    outputs: list[np.ndarray]
    written: list[np.ndarray]  # the inputs that it changed in place

    @staticmethod
    def of(returned: Any, written: Sequence[Any] = ()) -> "_Result":
        outputs = []

        def position(output: Any) -> int:
            outputs.append(_array(output))
            return len(outputs) - 1

        return _Result(describe(returned, position), outputs, list(map(_array, written)))


def check_trace(fn: Callable[..., Any], traced: Traced, examples: Tensors, kernel: Kernel) -> None:
    """Raises unless the kernel gives what `fn` does. The function runs on copies, and its state is put back.

    Of a range, small sizes are compared too: PyTorch traces as if no size were 1.
    """
    workload = traced.workload
    given = dict(zip(workload.symbols, Signature(workload).sizes([*examples, *traced.bound]), strict=True))
    _check_at(fn, replace(traced, workload=workload.at(given)), examples, kernel, "the example inputs")
    for sizes in _ones_and_primes(workload):
        shapes = [buffer_at(buffer, sizes).shape for buffer in workload.inputs]
        resized = list(map(_resized, examples, shapes))
        where = f"inputs of shape {', '.join(map(str, shapes[: len(examples)]))}"
        _check_at(fn, replace(traced, workload=workload.at(sizes)), resized, kernel, where, True)


def _ones_and_primes(workload: Workload) -> list[dict[Symbol, int]]:
    """Small sizes, with each choice of those that may be 1 at 1."""
    if not workload.symbols:
        return []
    low, odd = small_checks(workload)
    ones = [own for own in workload.symbols if own.lo == 1]
    chosen = (own for count in range(min(len(ones), _MOST_ONES) + 1) for own in itertools.combinations(ones, count))
    return [low, *(sizes for own in chosen if (sizes := odd | dict.fromkeys(own, 1)) != low)]


def _resized(example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Its elements are cut off or repeated."""
    if example.shape == shape:
        return example
    for dim, size in enumerate(shape):
        example = example.detach().index_select(dim, torch.arange(size, device=example.device) % example.shape[dim])
    return example


def _check_at(
    fn: Callable[..., Any], traced: Traced, examples: Tensors, kernel: Kernel, where: str, may_fail: bool = False
) -> None:
    """If it `may_fail`, PyTorch may refuse the inputs, as when indices point past a tensor that has shrunk."""
    name, stages = traced.workload.name, traced.workload.stages
    floats = [own for stage in stages if any(is_float(b.dtype) for b in stage.inputs) for own in stage.outputs]
    narrow = [own for own in traced.workload.inputs if is_float(own.dtype)]
    rounded = [own.dtype for stage in stages for own in nodes(stage.values) if own.dtype == "tfloat32"]
    share = rough_share([*(own.dtype for own in floats + narrow), *rounded], len(stages))

    def reference(inputs: Tensors) -> _Result:
        arrays = [_array(x) for x in (*inputs, *traced.bound)]
        outputs = evaluate(traced.workload, arrays)
        return _Result.of(traced.pack(outputs), [outputs[n] for n in traced.workload.updates])

    with torch.no_grad(), full_precision():
        for number, (inputs, theirs) in enumerate(_calls(fn, traced, examples, False, may_fail)):
            # A kernel that writes in place would change the user's tensors.
            is_run = kernel.target.runnable and not traced.workload.updates
            ours = _Result.of(kernel(*inputs)) if is_run else reference(inputs)
            wrong = _why_unlike(ours, theirs, traced)
            if not wrong and (wrong := _why_wrong(ours, theirs, share)) and torch.get_default_dtype() == torch.float32:
                # Rounding alone can do that, at a tie or where terms cancel. In float64 it cannot.
                for _, exact in _calls(fn, traced, examples, True, True)[number : number + 1]:
                    wrong = _why_wrong(reference(inputs), exact, share) and wrong
            if wrong and number:
                raise Error(KEEPS_STATE.format("a later call gives another result"))
            if wrong:
                raise Error(
                    f"the trace of {name} differs from the function on {where}: {wrong}. Remove what a trace cannot "
                    "see: a dependence on strides, devices, a size of 1, the default dtype, Python's state or chance"
                )


def _array(tensor: Any) -> np.ndarray:
    return copy_to_numpy(tensor) if isinstance(tensor, torch.Tensor) else np.asarray(tensor)


def _why_unlike(ours: _Result, theirs: _Result, traced: Traced) -> str | None:
    if ours.structure != theirs.structure:
        return "the results are nested differently"
    for n, (buffer, output) in enumerate(zip(traced.workload.outputs, theirs.outputs, strict=False)):
        if (buffer.dtype, buffer.shape) != (output.dtype, output.shape):
            return f"output {n} is {buffer.dtype}{list(buffer.shape)}, and should be {output.dtype}{list(output.shape)}"
    return None


def _why_wrong(ours: _Result, theirs: _Result, share: float) -> str | None:
    found = map(
        functools.partial(rough_mismatch, share=share), ours.outputs + ours.written, theirs.outputs + theirs.written
    )
    return next((f"output {n} at {wrong}" for n, wrong in enumerate(found) if wrong), None)


def _calls(
    fn: Callable[..., Any], traced: Traced, inputs: Tensors, in_float64: bool, may_fail: bool
) -> list[tuple[Tensors, _Result]]:
    """The inputs and the result of one call in PyTorch, and of more for as long as the function changes its state."""
    calls, random = [], torch.Generator().manual_seed(0)
    with contextlib.ExitStack() as restoring:
        for _ in range(_MOST_CALLS):
            state = restoring.enter_context(Snapshot(fn))
            try:
                with _OnCopies([*state.tensors, *traced.bound], in_float64) as copying:
                    returned = fn(*(given := [copying.widened(x.detach().clone()) for x in inputs]))
                given += map(copying.copy_of, traced.bound if traced.workload.updates else ())
                calls.append((inputs, _Result.of(returned, [given[n] for n in traced.workload.updates.values()])))
            except Exception as error:
                if may_fail:
                    return calls
                raise Error(
                    f"{traced.workload.name} fails in PyTorch: {type(error).__name__}: {error}; "
                    "check that it runs on the example inputs"
                ) from error
            if not (changes := state.changes()):
                return calls
            # Examples are often zeros, which would hide a sum over calls.
            inputs = [
                torch.rand(x.shape, generator=random, device="cpu").to(x) if x.is_floating_point() else x
                for x in inputs
            ]
        for name, old, new in changes:
            if isinstance(old, int | float | np.ndarray) and np.any(old != new):
                raise Error(KEEPS_STATE.format(f"{name!r} changes at each call"))
    return calls


class _OnCopies(TorchFunctionMode):
    """Gives PyTorch's functions a copy in place of each of `tensors`."""

    def __init__(self, tensors: Tensors, in_float64: bool) -> None:
        super().__init__()
        self._copies = {id(own): functools.cache(lambda own=own: self.widened(own.clone())) for own in tensors}
        self._in_float64 = in_float64

    def widened(self, tensor: torch.Tensor) -> torch.Tensor:
        with without_function_modes():
            return tensor.double() if self._in_float64 and tensor.is_floating_point() and is_plain(tensor) else tensor

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._copies[id(tensor)]() if id(tensor) in self._copies else self.widened(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, self.copy_of, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return self.widened(result) if isinstance(result, torch.Tensor) else result
