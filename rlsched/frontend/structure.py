"""The shape of a traced function's result, as JSON data.

A number is the position of an output and null is None. A container is `{"tuple": [...]}`, `{"list": [...]}` or
`{"dict": [[key, value], ...]}`; a subclass adds its "type" as "module:name", and a named tuple its "fields".
`{"result": ..., "bad_index": n}` is a result that holds unless output n is true. It may name any of `FAULTS`, or none.
"""

import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlsched.errors import FAULTS, Error

MAX_NESTING = 100


class _TypeName(str):
    """It holds the class too, since one that was defined in a function cannot be found by name."""

    kind: type

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def __deepcopy__(self, _: Any) -> "_TypeName":
        return self


class _Fields(dict[Any, Any]):
    """Stands in for a subclass of dict that this process has not imported."""

    def __getattr__(self, name: str) -> Any:
        return self[name] if name in self else object.__getattribute__(self, name)


def describe(result: object, position: Callable[[Any], int], depth: int = 0) -> Any:
    """The structure of `result`. `position` numbers each tensor in it."""
    if not isinstance(result, tuple | list | Mapping):
        return None if result is None else position(result)
    if depth == MAX_NESTING:
        raise Error(f"the result is nested past the limit of {MAX_NESTING} containers; return a flatter one")
    structure: dict[str, Any]
    if isinstance(result, Mapping):
        if not all(isinstance(key, str | int) for key in result):
            raise Error("the function returns a dict whose keys cannot be saved; use strings or whole numbers")
        structure = {"dict": [[key, describe(item, position, depth + 1)] for key, item in result.items()]}
    else:
        items = [describe(item, position, depth + 1) for item in result]
        structure = {"tuple" if isinstance(result, tuple) else "list": items}
    if (kind := type(result)) not in (tuple, list, dict):
        # A class that its items alone cannot make, such as defaultdict, comes back as the plain container.
        with contextlib.suppress(TypeError):
            if len(_made(kind, dict(result) if isinstance(result, Mapping) else result)) == len(result):
                structure["type"] = name = _TypeName(f"{kind.__module__}:{kind.__qualname__}")
                name.kind = kind
        if hasattr(kind, "_fields"):
            structure["fields"] = list(kind._fields)
    return structure


def pack(structure: Any, outputs: Sequence[Any]) -> Any:
    """Arrange a workload's outputs as the function returned them."""
    plain: Any
    match structure:
        case None:
            return None
        case int() if 0 <= structure < len(outputs):
            return outputs[structure]
        case {"tuple": items}:
            plain = tuple([pack(item, outputs) for item in items])
        case {"list": items}:
            plain = [pack(item, outputs) for item in items]
        case {"dict": items}:
            plain = {key: pack(item, outputs) for key, item in items}
        case {"result": result, **flags} if flags.keys() <= FAULTS.keys():
            raise_faults(flags, outputs)
            return pack(result, outputs)
        case _:
            raise Error(f"{structure!r} does not describe a result of {len(outputs)} outputs; trace the function again")
    if "type" not in structure:
        return plain
    name = structure["type"]
    base: Any = type(plain)
    kind = name.kind if isinstance(name, _TypeName) else _imported(name, base)
    return _made(kind or _stand_in(base, tuple(structure.get("fields", ()))), plain)


def result_and_flags(structure: Any) -> tuple[Any, dict[str, int]]:
    if not (isinstance(structure, dict) and "result" in structure):
        return structure, {}
    return structure["result"], {kind: structure[kind] for kind in FAULTS if kind in structure}


def raise_faults(flags: Mapping[Any, Any], outputs: Sequence[Any]) -> None:
    for kind, flag in flags.items():
        if pack(flag, outputs):
            raise FAULTS[kind]()


def _made(kind: Any, items: Any) -> Any:
    if hasattr(kind, "_fields"):
        return tuple.__new__(kind, items)
    return kind(**items) if hasattr(kind, "__dataclass_fields__") else kind(items)


def _imported(name: str, base: type) -> type | None:
    """A saved kernel names its result's class. Nothing is imported for it, so that opening one runs no new code."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) and issubclass(found, base) else None


@functools.cache
def _stand_in(base: type, fields: tuple[str, ...]) -> type:
    return collections.namedtuple("Result", fields, rename=True) if fields else _Fields if base is dict else base
