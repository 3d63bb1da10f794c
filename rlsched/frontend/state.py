"""The Python state that a function can reach, so that it can be put back after the function has been run."""

import collections
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

_CONTAINERS = (dict, list, set, collections.deque, types.CellType)
_LEAVES = (int, float, str, bytes, type, types.NoneType, types.ModuleType)
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "rlsched"}


class Change(NamedTuple):
    """An attribute, item or variable with another value. None stands for a missing one."""

    name: Any
    old: Any
    new: Any


class Snapshot:
    """A context that puts back what its body changes.

    In a model, that is any attribute. Elsewhere, as in closures and globals, it is only what holds tensors: the rest
    may be another thread's work. Tensors' own values are not saved.
    """

    def __init__(self, fn: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self._saved: dict[int, tuple[Any, dict[Any, Any], bool]] = {}
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        for item, in_model in reachable(fn, through_code=True):
            if isinstance(item, torch.Tensor):
                self.tensors.append(item)
            elif isinstance(item, _CONTAINERS) and (in_model or id(item) not in self._saved):
                self._saved[id(item)] = item, _slots(item), in_model
            elif in_model and type(item) is np.ndarray:
                self._arrays.append((item, item.copy()))

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def changes(self) -> list[Change]:
        arrays = [Change("a NumPy array", saved, array) for array, saved in self._changed_arrays()]
        return [change for entry in self._saved.values() for change in _changes(*entry)] + arrays

    def restore(self) -> None:
        for array, values in self._changed_arrays():
            array[...] = values
        for holder, saved, in_model in self._saved.values():
            if changes := _changes(holder, saved, in_model):
                _put_back(holder, saved, changes)

    def _changed_arrays(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(array, saved) for array, saved in self._arrays if array.tobytes() != saved.tobytes()]


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [item for item, _ in reachable(value, through_code=False) if isinstance(item, torch.Tensor)]


def _slots(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, types.CellType):
        return {"a variable": holder.cell_contents} if holder != types.CellType() else {}
    return dict(dict.items(holder)) if isinstance(holder, dict) else dict(enumerate(list(holder)))


def _changes(holder: Any, saved: dict[Any, Any], in_model: bool) -> list[Change]:
    now = _slots(holder)
    names = [name for name in saved | now if name not in saved or name not in now or saved[name] is not now[name]]
    changes = [Change(name, saved.get(name), now.get(name)) for name in names]
    return [change for change in changes if in_model or tensors_in([change.old, change.new])]


def _put_back(holder: Any, saved: dict[Any, Any], changes: list[Change]) -> None:
    if isinstance(holder, types.CellType):
        holder.cell_contents = changes[0].old
    elif isinstance(holder, dict):
        for name, old, _ in changes:
            if name in saved:
                holder[name] = old
            else:
                del holder[name]
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(saved.values())


def reachable(root: Any, through_code: bool) -> Iterator[tuple[Any, bool]]:
    """Each object, and whether it is part of a model: of a Module, or of the object that is called."""
    waiting, seen = [(root, True), (getattr(root, "__self__", None), True)], {}
    while waiting:
        item, in_model = waiting.pop()
        in_model = in_model or isinstance(item, torch.nn.Module)
        if isinstance(item, _LEAVES) or (id(item), in_model) in seen:
            continue
        seen[id(item), in_model] = item
        yield item, in_model
        if isinstance(item, (*_CONTAINERS, tuple)):
            waiting += [(part, in_model) for part in _slots(item).values()]
        elif isinstance(item, torch.nn.Module | torch.Tensor) or not _is_library(type(item)):
            waiting += [(getattr(item, "__dict__", None), in_model)]
        if through_code and callable(item):
            waiting += [(part, False) for part in _used_by(item)]
            if isinstance(item, types.FunctionType) and not _is_library(item):
                yield item.__globals__, False  # It may assign any global, but only those that it names are followed.


def _used_by(fn: Any) -> list[Any]:
    if isinstance(fn, types.MethodType):
        return [fn.__self__, fn.__func__]
    if isinstance(fn, functools.partial):
        return [fn.func, fn.args, fn.keywords]
    if not isinstance(fn, types.FunctionType):
        methods = [member for kind in type(fn).__mro__ if not _is_library(kind) for member in vars(kind).values()]
        return [member for member in methods if isinstance(member, types.FunctionType)]
    names = [] if _is_library(fn) else _names(fn.__code__)
    named = [fn.__globals__.get(name) for name in names]
    modules = [vars(value) for value in named if isinstance(value, types.ModuleType)]
    return [fn.__closure__, fn.__defaults__, vars(fn), *named, *(own.get(name) for own in modules for name in names)]


def _names(code: types.CodeType) -> list[str]:
    inner = [name for part in code.co_consts if isinstance(part, types.CodeType) for name in _names(part)]
    return [*code.co_names, *inner]


def _is_library(thing: Any) -> bool:
    return thing is not types.SimpleNamespace and str(thing.__module__).partition(".")[0] in _LIBRARIES
