"""Putting back the Python state that a function changes while it is traced or checked."""

import collections
import functools
import operator
from typing import Any, NamedTuple

import numpy as np
import torch

from rlsched.frontend.reachable import CONTAINERS, Variables, contents, reachable, tensors_in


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
        self._caches: list[tuple[Any, int]] = []
        for item, in_model in reachable(fn, through_code=True):
            if isinstance(item, torch.Tensor):
                self.tensors.append(item)
            elif isinstance(item, (*CONTAINERS, type, Variables)) and (in_model or id(item) not in self._saved):
                self._saved[id(item)] = item, contents(item), in_model
            elif in_model and type(item) is np.ndarray:
                self._arrays.append((item, item.copy()))
            elif isinstance(item, functools._lru_cache_wrapper):
                self._caches.append((item, item.cache_info().misses))

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def changes(self) -> list[Change]:
        arrays = [Change("a NumPy array", saved, array) for array, saved in self._changed_arrays()]
        return [change for entry in self._saved.values() for change in _changes(*entry)] + arrays

    def restore(self) -> None:
        for cache, misses in self._caches:
            # A new entry may hold a traced tensor, and cannot be removed alone.
            if cache.cache_info().misses != misses:
                cache.cache_clear()
        for array, values in self._changed_arrays():
            array[...] = values
        for holder, saved, in_model in self._saved.values():
            if changes := _changes(holder, saved, in_model):
                _put_back(holder, saved, changes)

    def _changed_arrays(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(array, saved) for array, saved in self._arrays if array.tobytes() != saved.tobytes()]


def _changes(holder: Any, saved: dict[Any, Any], in_model: bool) -> list[Change]:
    now = contents(holder)
    names = [name for name in saved | now if name not in saved or name not in now or saved[name] is not now[name]]
    changes = [Change(name, saved.get(name), now.get(name)) for name in names]
    return [change for change in changes if in_model or tensors_in([change.old, change.new])]


def _put_back(holder: Any, saved: dict[Any, Any], changes: list[Change]) -> None:
    if isinstance(holder, list | set | collections.deque):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(saved.values())
        return
    owner = holder.owner if isinstance(holder, Variables) else holder
    put, remove = (operator.setitem, operator.delitem) if isinstance(owner, dict) else (setattr, delattr)
    for name, old, _ in changes:
        put(owner, name, old) if name in saved else remove(owner, name)
