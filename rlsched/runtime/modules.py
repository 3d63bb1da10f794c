"""Following the Modules that a kernel was traced from, as their parameters are replaced or their settings change."""

import collections
import io
import itertools
import operator
import pickle
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from rlsched.errors import Error
from rlsched.frontend.state import reachable
from rlsched.ir.workload import Workload
from rlsched.workloads.tracing import trace

_MOST_ITEMS = 4096  # of one container: a larger one is data, such as a vocabulary, and would slow every call
# Backward hooks and those of state dicts cannot change a result.
_IRRELEVANT = {name for name in vars(nn.Module()) if "backward" in name or "state_dict" in name or "persist" in name}
_REMEDY = "call tune again, or undo the change"


def modules_of(function: Any) -> list[nn.Module]:
    """The Module that the function is or is bound to; or else the outermost of those that it encloses or names."""
    if isinstance(own := getattr(function, "__self__", function), nn.Module):
        return [own]
    found = {id(item): item for item, _ in reachable(function, through_code=True) if isinstance(item, nn.Module)}
    inner = {id(child) for module in found.values() for child in module.children()}
    return [module for key, module in found.items() if key not in inner]


def _test_of(modules: Sequence[nn.Module]) -> Callable[[], bool]:
    """Whether the modules, their classes and the global hooks still hold the very objects that they do now."""
    hooks = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
    items = {id(item): item for item, _ in reachable((*modules, *hooks), through_code=False)}
    for part in [item for item in items.values() if isinstance(item, nn.Module)]:
        for name in _IRRELEVANT:
            items.pop(id(vars(part).get(name)), None)
    kinds = {type(item) for item in items.values() if isinstance(item, nn.Module)}
    views: list[Collection[Any]] = [vars(kind).values() for kind in kinds if not kind.__module__.startswith("torch.")]
    for item in items.values():
        if isinstance(item, dict | list | set | collections.deque) and len(item) <= _MOST_ITEMS:
            views.append(item.values() if isinstance(item, dict) else item)
    arrays = [item for item in items.values() if isinstance(item, np.ndarray) and item.size <= _MOST_ITEMS]
    # Most are dicts of hooks with nothing in them, which are quicker to test than to read.
    empty, views = [view for view in views if not view], [view for view in views if view]
    flatten, is_same = itertools.chain.from_iterable, operator.is_
    held, values = list(flatten(views)), [array.tobytes() for array in arrays]

    def is_current() -> bool:
        now = list(flatten(views))
        if any(empty) or len(now) != len(held) or not all(map(is_same, now, held)):
            return False
        return not arrays or [array.tobytes() for array in arrays] == values

    return is_current


def source_function(function: Callable[..., Any], bound: Sequence[torch.Tensor]) -> "SourceFunction | None":
    """For a function that has just been traced. None if it uses no Module."""
    origin = SourceFunction(function)
    origin._remember(bound)
    return origin if origin._modules else None


class _Trial(pickle.Pickler):
    """Finds whether something can be pickled, without the work of its tensors and kernels."""

    def persistent_id(self, item: Any) -> int | None:
        return 0 if isinstance(item, torch.Tensor) or type(item).__module__.startswith("rlsched.") else None


class SourceFunction:
    """A function that uses Modules. `is_current()` says whether they hold what they did when it was last traced.

    A new one is not current and has not looked at them, as they may be only half unpickled.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._modules = function, modules_of(function)
        self._is_tracing = self._calls_kernel = False
        self.is_current: Callable[[], bool] = lambda: False
        self._names: list[str | None] = []

    def own_function(self, is_pickled: bool) -> Callable[..., Any] | None:
        """The function, if a copy of it can be made that uses copies of its Modules. A closure's would not."""
        if not isinstance(getattr(self._function, "__self__", self._function), nn.Module):
            return None
        try:
            _Trial(io.BytesIO()).dump(self._function if is_pickled else None)
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
            return None
        return self._function

    def _remember(self, bound: Sequence[torch.Tensor]) -> None:
        names = {id(tensor): name for name, tensor in self._named().items()}
        self.is_current, self._names = _test_of(self._modules), [names.get(id(tensor)) for tensor in bound]

    def _named(self) -> dict[str, torch.Tensor]:
        both = nn.ModuleList(self._modules)
        return dict([*both.named_parameters(remove_duplicate=False), *both.named_buffers(remove_duplicate=False)])

    def follow(self, workload: Workload, structure: Any, bound: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """The tensors that now take the place of `bound`, if the function still computes the same workload."""
        if self._is_tracing:
            self._calls_kernel = True
            raise Error("a Module calls the kernel that was tuned from it")
        if list(map(id, modules_of(self._function))) != list(map(id, self._modules)):
            raise Error(f"a Module has changed since it was tuned, and the function now names another; {_REMEDY}")
        self._is_tracing, self._calls_kernel = True, False
        try:
            now = self._trace(workload, structure, len(workload.inputs) - len(bound))
        except Error as error:
            if not self._calls_kernel:
                raise Error(f"a Module has changed since it was tuned ({error}); {_REMEDY}") from None
            # The kernel has been put in the Module's place, so only the tensors are left to follow.
            named = self._named()
            now = tuple(named.get(name or "", old) for name, old in itertools.zip_longest(self._names, bound))
        finally:
            self._is_tracing = False
        self._remember(now)
        return now

    def _trace(self, workload: Workload, structure: Any, arity: int) -> tuple[torch.Tensor, ...]:
        examples = [torch.empty(b.shape, dtype=getattr(torch, b.dtype), device="cpu") for b in workload.inputs[:arity]]
        traced = trace(self._function, examples, [n for n in workload.constants if n < arity])
        if (traced.workload, traced.structure) != (workload, structure):
            raise Error("it now computes something else")
        return traced.bound
