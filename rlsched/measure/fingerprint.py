"""A digest of a user's passes and hooks that is the same in every process, and changes when they are edited.

A pickle does neither. For an importable function it holds only the name, and for others it holds file names, line
numbers, random class identifiers and sets in hash order.
"""

import functools
import hashlib
import sys
import sysconfig
import types
from typing import Any

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def fingerprint(*values: Any) -> str:
    return hashlib.sha256(repr(_describe(values, {})).encode()).hexdigest()[:16]


def _is_library(value: Any) -> bool:
    name = value.__module__ or ""
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name.partition(".")[0] in ("rlsched", *sys.stdlib_module_names) or file.startswith(_LIBRARIES)


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def _describe(value: Any, seen: dict[int, tuple[int, Any]]) -> Any:
    """Plain data. `seen` numbers and holds the objects met so far, which ends cycles."""
    describe = functools.partial(_describe, seen=seen)
    match value:
        case None | int() | float() | complex() | str():
            return repr(value)
        case bytes() | bytearray():
            return hashlib.sha256(value).hexdigest()
        case tuple():
            return [type(value).__name__, *map(describe, value)]
        case set() | frozenset():
            return sorted(repr(_describe(item, dict(seen))) for item in value)
        case types.CodeType():
            return describe((value.co_code, value.co_consts, value.co_names, value.co_exceptiontable))
        case types.ModuleType():
            return value.__name__
    if id(value) in seen:
        return seen[id(value)][0]
    seen[id(value)] = len(seen), value
    match value:
        case list():
            return list(map(describe, value))
        case dict():
            return list(map(describe, value.items()))
        case types.FunctionType():
            used = () if _is_library(value) else sorted(_names(value.__code__) & value.__globals__.keys())
            own = (value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__)
            return describe((*own, *(value.__globals__[name] for name in used)))
        case types.CellType():
            return None if value == types.CellType() else describe(value.cell_contents)
        case types.MethodType():
            return describe((value.__func__, value.__self__))
        case property():
            return describe(value.fget)
        case type() if _is_library(value):
            return value.__module__, value.__qualname__
        case type():
            kept = [item for item in vars(value).items() if callable(item[1]) or not item[0].startswith("__")]
            return describe((value.__qualname__, value.__bases__, *kept))
    try:
        state = value.__reduce_ex__(4)
    except Exception:
        state = None  # A lock or a file, say, in an importable module.
    return describe((type(value), getattr(value, "__wrapped__", None), state))
