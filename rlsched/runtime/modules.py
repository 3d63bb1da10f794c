"""Following what a kernel was traced from, as parameters are replaced or settings change."""

import collections
import copy
import io
import itertools
import operator
import pickle
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from rlsched.errors import Error
from rlsched.frontend.internals import GLOBAL_HOOKS
from rlsched.frontend.reachable import CONTAINERS, Variables, names_in, reachable
from rlsched.ir.rewrite import nodes
from rlsched.ir.workload import Workload
from rlsched.workloads.tracing import trace_at

Strides = Sequence[Sequence[int]]

_MOST_ITEMS = 4096  # of one container: a larger one is data, such as a vocabulary, and would slow every call
_INTERNAL = set(vars(nn.Module()))
# Backward hooks and those of state dicts cannot change a result.
_IRRELEVANT = {name for name in _INTERNAL if "backward" in name or "state_dict" in name or "persist" in name}


def modules_of(function: Any) -> list[nn.Module]:
    """The Module that the function is or is bound to; or else the outermost of those that it encloses or names."""
    if isinstance(own := getattr(function, "__self__", function), nn.Module):
        return [own]
    found = {id(item): item for item, _ in reachable(function, through_code=True) if isinstance(item, nn.Module)}
    inner = {id(child) for module in found.values() for child in module.children()}
    return [module for key, module in found.items() if key not in inner]


class _State:
    """The very objects that a function reaches now. `bound` are the tensors that its trace captured."""

    def __init__(self, function: Any, bound: Sequence[torch.Tensor]) -> None:
        items = {id(item): item for item, _ in reachable(function, through_code=True, into_packages=False)}
        self._modules = [item for item in items.values() if isinstance(item, nn.Module)]
        self._kinds, internal = list(map(type, self._modules)), set[int]()
        for module in self._modules:
            internal |= {id(vars(module)), *(id(vars(module).get(name)) for name in _INTERNAL)}
            for name in _IRRELEVANT:
                items.pop(id(vars(module).get(name)), None)
        views: list[Collection[Any]] = [own.values() for own in GLOBAL_HOOKS if self._modules]
        # The function's own variables were copied for this kernel, so nothing can rebind them.
        fixed = {id(getattr(function, "__globals__", None)), *map(id, getattr(function, "__closure__", None) or ())}
        self._getters: list[Callable[[], Any]] = []
        for item in items.values():
            if isinstance(item, Variables) and id(item.owner) not in fixed:
                self._getters += item.getters.values()
            elif isinstance(item, type):
                views.append(vars(item).values())
            elif isinstance(item, CONTAINERS) and len(item) <= _MOST_ITEMS:
                views += [item.values()] if isinstance(item, dict) else []
                views += [item] if id(item) not in internal else []
        # A captured tensor that nothing holds was made in the function, perhaps as a copy of a large array.
        limit = _MOST_ITEMS if all(id(tensor) in items for tensor in bound) else np.inf
        self._arrays = [item for item in items.values() if isinstance(item, np.ndarray) and item.size <= limit]
        # Most are dicts of hooks with nothing in them, which are quicker to test than to read.
        self._empty, self._views = [view for view in views if not view], [view for view in views if view]
        self.held, self._bytes = self._read(), [array.tobytes() for array in self._arrays]
        self.can_change = bool(self.held or self._arrays)

    def _read(self) -> list[Any]:
        return [*itertools.chain.from_iterable(self._views), *map(operator.call, self._getters)]

    def is_current(self) -> bool:
        now = self._read()
        if any(self._empty) or len(now) != len(self.held) or not all(map(operator.is_, now, self.held)):
            return False
        return self._kinds == list(map(type, self._modules)) and (not self._arrays or self._has_same_arrays())

    def _has_same_arrays(self) -> bool:
        return [array.tobytes() for array in self._arrays] == self._bytes

    def has_only_gained(self, kernel: object) -> bool:
        """Whether the only change is that the kernel itself has been stored somewhere."""
        now, before = [*self._read(), *itertools.chain(*self._empty)], collections.Counter(map(id, self.held))
        gained = collections.Counter(map(id, now)) - before
        new = [item for item in now if id(item) in gained]
        names, others = [own for own in new if isinstance(own, str)], [own for own in new if not isinstance(own, str)]
        is_addition = len(names) <= len(now) - len(self.held) and self._has_same_arrays()
        return is_addition and bool(others) and all(own is kernel for own in others)


def _rebound(function: Any, change: Callable[[Any], Any]) -> Any:
    """A plain function with variables of its own, whose values are `change` of the present ones."""
    if not isinstance(function, types.FunctionType):
        return change(function)
    names = ["__builtins__", "__name__", *names_in(function.__code__)]
    named = {name: change(function.__globals__[name]) for name in names if name in function.__globals__}
    cells = [
        c if c == types.CellType() else types.CellType(change(c.cell_contents)) for c in function.__closure__ or ()
    ]
    defaults = tuple(map(change, function.__defaults__ or ()))
    twin = types.FunctionType(function.__code__, named, function.__name__, defaults, tuple(cells))
    twin.__kwdefaults__, twin.__module__ = function.__kwdefaults__, function.__module__
    return twin


def _without_kernel(function: Any, kernel: object) -> Any:
    """A copy to trace, so that other threads never see traced tensors in the Modules. It shares all but those.

    Where the kernel has been stored in a Module, as its `forward` perhaps, the copy has what the class has.
    """
    twins: dict[int, nn.Module] = {}

    def is_kernel(name: str, value: Any) -> bool:
        return value is kernel or (name == "forward" and _is_wrapper(value, kernel))

    def twin(item: Any) -> Any:
        if isinstance(item, types.MethodType) and isinstance(item.__self__, nn.Module):
            return types.MethodType(item.__func__, twin(item.__self__))
        if isinstance(item, nn.Module) and id(item) not in twins:
            twins[id(item)] = made = object.__new__(type(item))
            for name, value in list(vars(item).items()):
                if name in _INTERNAL and isinstance(value, dict):
                    vars(made)[name] = type(value)({key: twin(part) for key, part in list(value.items())})
                elif not is_kernel(name, value):
                    vars(made)[name] = twin(value)
                elif not hasattr(type(item), name):
                    vars(made)[name] = None
        return twins.get(id(item), item)

    return _rebound(function, twin)


def _is_wrapper(function: Any, kernel: object) -> bool:
    return not isinstance(function, types.MethodType) and any(own is kernel for own, _ in reachable(function, True))


class _Trial(pickle.Pickler):
    """Finds whether something can be pickled, without the work of its tensors and kernels."""

    def persistent_id(self, item: Any) -> int | None:
        return 0 if isinstance(item, torch.Tensor) or type(item).__module__.startswith("rlsched.") else None


class SourceFunction:
    """What a kernel was traced from. `is_current()` says whether it reaches the same objects as at its last trace.

    A plain function keeps the values that its own variables had, so that kernels made in a loop stay distinct.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        """It is not current, and looks at nothing: the function's Modules may be only half unpickled."""
        self._function, self._is_tracing = function, False
        self._state: _State | None = None
        self.is_current: Callable[[], bool] = lambda: False

    @staticmethod
    def just_traced(function: Callable[..., Any], bound: Sequence[torch.Tensor]) -> "SourceFunction | None":
        """None if the function reaches nothing that can change."""
        source = SourceFunction(_rebound(function, lambda value: value))
        return source if source._remember(bound).can_change else None

    def _remember(self, bound: Sequence[torch.Tensor]) -> _State:
        self._state = state = _State(self._function, bound)
        self.is_current = state.is_current
        return state

    def picklable(self) -> Callable[..., Any] | None:
        """The function, unless it is or holds a closure or the like."""
        try:
            _Trial(io.BytesIO()).dump(self._function)
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
            return None
        return self._function

    def copied(self, memo: dict[int, Any]) -> Callable[..., Any]:
        """The function for a deep copy of the kernel. A closure gets copies of its Modules and tensors."""

        def duplicate(value: Any) -> Any:
            has_tensors = any(isinstance(own, torch.Tensor | nn.Module) for own, _ in reachable(value, False))
            return copy.deepcopy(value, memo) if has_tensors else value

        return _rebound(self._function, duplicate)

    def follow(
        self, kernel: object, workload: Workload, structure: Any, strides: Strides, bound: Sequence[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        """The tensors that now take the place of `bound`, if the function still computes the same workload."""
        if self._is_tracing:
            raise Error("it calls the kernel that was tuned from it")
        if not (self._state and self._state.has_only_gained(kernel)):
            self._is_tracing = True
            try:
                bound = _trace(_without_kernel(self._function, kernel), workload, structure, strides)
            except Error as error:
                raise Error(
                    f"{workload.name} has changed since it was tuned ({error}); call tune again, or undo the change"
                ) from None
            finally:
                self._is_tracing = False
        self._remember(bound)
        return tuple(bound)


def _trace(function: Any, workload: Workload, structure: Any, strides: Strides) -> tuple[torch.Tensor, ...]:
    examples = [
        torch.empty_strided(
            *(([1], [1]) if buffer.varies else (buffer.shape, own)), dtype=getattr(torch, buffer.dtype), device="cpu"
        )
        for buffer, own in zip(workload.inputs, strides, strict=False)
    ]
    # The values of a constant of int8 decide whether it is packed in four bits.
    packing = [stage for stage in workload.stages if any(node.dtype == "uint4" for node in nodes(stage.values))]
    for buffer, example in zip(workload.inputs, examples, strict=False):
        if buffer.dtype == "int8":
            example.fill_(1 if any(buffer in stage.inputs and not stage.reducer for stage in packing) else 127)
    constants, shapes = [n for n in workload.constants if n < len(examples)], [own.dims for own in workload.inputs]
    traced = trace_at(function, examples, constants, shapes[: len(examples)])
    if (traced.workload, traced.structure) != (workload, structure):
        raise Error("it now computes something else")
    return traced.bound
