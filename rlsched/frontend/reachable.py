"""Walking the Python state that a function can reach: attributes, containers, closures, globals and classes."""

import argparse
import collections
import functools
import site
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

CONTAINERS = (dict, list, set, collections.deque)
MISSING = object()
_LEAVES = (int, float, str, bytes, types.NoneType, types.ModuleType)
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "rlsched"}
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())


class Variables:
    """Some of a module's globals, given its dict; or else attributes of an object without one, such as a cell."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self.owner = owner
        get = owner.get if isinstance(owner, dict) else functools.partial(_attribute, owner)
        self.getters: dict[str, Callable[[], Any]] = {name: functools.partial(get, name, MISSING) for name in names}


def _attribute(owner: Any, name: str, default: Any) -> Any:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # An empty cell raises the second.
        return default


def contents(holder: Any) -> dict[Any, Any]:
    """What a container, a class or `Variables` holds, by key, position or name."""
    if isinstance(holder, Variables):
        return {name: value for name, get in holder.getters.items() if (value := get()) is not MISSING}
    if isinstance(holder, type):
        return dict(vars(holder))
    return dict(dict.items(holder)) if isinstance(holder, dict) else dict(enumerate(list(holder)))


def reachable(root: Any, through_code: bool, into_packages: bool = True) -> Iterator[tuple[Any, bool]]:
    """Each object, and whether it is part of a model: of a Module, or of the object that is called.

    `through_code` also follows classes, closures and globals: of installed packages' globals, only if `into_packages`.
    """
    waiting, seen = [(root, True), (getattr(root, "__self__", None), True)], {}
    while waiting:
        item, in_model = waiting.pop()
        in_model = in_model or isinstance(item, torch.nn.Module)
        if isinstance(item, _LEAVES) or (id(item), in_model) in seen:
            continue
        if isinstance(item, type) and (not through_code or _is_library(item)):
            continue
        seen[id(item), in_model] = item
        yield item, in_model
        if isinstance(item, type):
            data = [member for name, member in contents(item).items() if not (_functions_of(member) or "__" in name)]
            waiting += [(part, False) for part in (*data, *item.__bases__)]
            continue
        if isinstance(item, (*CONTAINERS, tuple, Variables)):
            waiting += [(part, in_model) for part in contents(item).values()]
        elif isinstance(item, torch.nn.Module | torch.Tensor) or not _is_library(type(item)):
            waiting += [(part, in_model) for part in (getattr(item, "__dict__", None), _slots_of(item))]
            waiting.append((type(item), False))
        if through_code and callable(item):
            waiting += [(part, False) for part in _used_by(item, into_packages)]


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [item for item, _ in reachable(value, through_code=False) if isinstance(item, torch.Tensor)]


def names_in(code: types.CodeType) -> list[str]:
    """Those of the globals and attributes that it or its inner functions use."""
    inner = [name for part in code.co_consts if isinstance(part, types.CodeType) for name in names_in(part)]
    return [*code.co_names, *inner]


def _members(item: Any) -> list[tuple[str, Any]]:
    return [member for kind in type(item).__mro__ if not _is_library(kind) for member in vars(kind).items()]


def _slots_of(item: Any) -> Variables | None:
    if not hasattr(type(item), "__slots__"):
        return None
    return Variables(item, [name for name, own in _members(item) if isinstance(own, types.MemberDescriptorType)])


def _functions_of(member: Any) -> list[Any]:
    if isinstance(member, property):
        return [member.fget]
    if isinstance(member, staticmethod | classmethod):
        return [member.__func__]
    return [member] * isinstance(member, types.FunctionType)


def _used_by(fn: Any, into_packages: bool) -> list[Any]:
    if isinstance(fn, types.MethodType):
        return [fn.__self__, fn.__func__]
    if isinstance(fn, functools.partial):
        return [fn.func, fn.args, fn.keywords]
    if isinstance(fn, functools._lru_cache_wrapper):
        return [fn.__wrapped__]
    if not isinstance(fn, types.FunctionType):
        return [function for _, member in _members(fn) for function in _functions_of(member)]
    used = [*(Variables(cell, ["cell_contents"]) for cell in fn.__closure__ or ()), fn.__defaults__, vars(fn)]
    if _is_library(fn) or (not into_packages and fn.__code__.co_filename.startswith(_INSTALLED)):
        return used
    names = names_in(fn.__code__)
    named = [value for value in map(fn.__globals__.get, names) if isinstance(value, types.ModuleType)]
    modules = [vars(own) for own in named if own.__name__.partition(".")[0] not in _LIBRARIES]
    return [*used, *(Variables(own, names) for own in (fn.__globals__, *modules))]


def _is_library(thing: Any) -> bool:
    return thing not in _NAMESPACES and str(thing.__module__).partition(".")[0] in _LIBRARIES
