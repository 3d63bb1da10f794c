"""Following the Modules that a kernel was traced from, as their parameters are replaced or their settings change."""

import functools
import io
import itertools
import operator
import pickle
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from rlsched.errors import Error
from rlsched.ir.workload import Workload
from rlsched.workloads.tracing import trace

_MOST_DEPTH = 4  # of functions that lead to a Module, and of containers and objects in one of its attributes
_MOST_ITEMS = 4096  # of one container: a larger one is data, such as a vocabulary, and would slow every call
# Backward hooks and those of state dicts cannot change a result.
_IRRELEVANT = {name for name in vars(nn.Module()) if "backward" in name or "state_dict" in name or "persist" in name}
_OPAQUE = (torch.Tensor, type, types.ModuleType, types.FunctionType, types.MethodType)
_REMEDY = "call tune again, or undo the change"


def modules_of(function: Any, depth: int = _MOST_DEPTH) -> list[nn.Module]:
    """The function itself if it is a Module, and else those that it is bound to, encloses or names."""
    if isinstance(function, nn.Module):
        return [function]
    found = (module for part in (_parts(function) if depth else ()) for module in modules_of(part, depth - 1))
    return list({id(module): module for module in found}.values())


def _parts(item: Any) -> Iterable[Any]:
    match item:
        case types.MethodType():
            return [item.__self__] if isinstance(item.__self__, nn.Module) else [item.__self__, item.__func__]
        case functools.partial():
            return [item.func, *item.args, *item.keywords.values()]
        case types.FunctionType():
            cells = [cell.cell_contents for cell in item.__closure__ or () if cell != types.CellType()]
            named = [item.__globals__.get(name) for name in _names(item.__code__)]
            return [*cells, *named, *(item.__defaults__ or ()), *(item.__kwdefaults__ or {}).values()]
    return list(_contents(item) or ())


def _names(code: types.CodeType) -> list[str]:
    inner = [name for own in code.co_consts if isinstance(own, types.CodeType) for name in _names(own)]
    return [*code.co_names, *inner]


def _contents(item: Any) -> Iterable[Any] | None:
    """A live view of what a container or a plain object holds."""
    if isinstance(item, _OPAQUE) or type(item).__module__.startswith(("rlsched.", "logging")):
        return None
    own = item if isinstance(item, dict | list | tuple | set) else getattr(item, "__dict__", None)
    if own is None or len(own) > _MOST_ITEMS:
        return None
    return own.values() if isinstance(own, dict) else own


def _views(modules: Sequence[nn.Module]) -> list[Iterable[Any]]:
    hooks = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
    views, seen = [], set()
    waiting = [(item, 0) for item in (*modules, *hooks)]
    for item, depth in waiting:
        if id(item) in seen or depth > _MOST_DEPTH or (view := _contents(item)) is None:
            continue
        seen.add(id(item))
        views += [] if isinstance(item, tuple) else [view]
        if isinstance(item, nn.Module):
            view = [value for name, value in vars(item).items() if name not in _IRRELEVANT]
        waiting += [(part, 0 if isinstance(part, nn.Module) else depth + 1) for part in view]
    return views


def origin_of(function: Callable[..., Any], bound: Sequence[torch.Tensor]) -> "Origin | None":
    """For a function that has just been traced. None if it uses no Module."""
    origin = Origin(function)
    origin._remember(bound)
    return origin if origin._modules else None


class _Trial(pickle.Pickler):
    """Finds whether something can be pickled, without the work of its tensors and kernels."""

    def persistent_id(self, item: Any) -> int | None:
        return 0 if isinstance(item, torch.Tensor) or type(item).__module__.startswith("rlsched.") else None


class Origin:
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
        views, flatten, is_same = _views(self._modules), itertools.chain.from_iterable, operator.is_
        held = list(flatten(views))

        def is_current() -> bool:
            now = list(flatten(views))
            return len(now) == len(held) and all(map(is_same, now, held))

        names = {id(tensor): name for name, tensor in self._named().items()}
        self.is_current, self._names = is_current, [names.get(id(tensor)) for tensor in bound]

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
