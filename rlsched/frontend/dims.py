"""`dynamic_shapes=`: the examples' shapes, with a size for each of torch.export's `Dim`s."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlsched.errors import Error
from rlsched.ir.sizes import least, most, varying

_EXAMPLE = 'such as ({0: torch.export.Dim("rows", min=1, max=512)}, None)'
_LARGEST = 1 << 31


def shapes_of(examples: Sequence[Any], dynamic_shapes: Any) -> list[tuple[int, ...]]:
    if not isinstance(dynamic_shapes, tuple | list) or len(dynamic_shapes) != len(examples):
        raise Error(f"dynamic_shapes needs one entry for each of the {len(examples)} inputs; give a tuple {_EXAMPLE}")
    roots: dict[str, tuple[int, int, int]] = {}  # by name: the number and the range
    shapes, seen = [], dict[int, int]()
    for position, (example, entry) in enumerate(zip(examples, dynamic_shapes, strict=True)):
        shape = list(getattr(example, "shape", ()))
        for dim, given in _by_dimension(position, entry, len(shape)).items():
            where, size = f"dimension {dim} of example input {position}", _size(given, shape[dim], roots)
            if not least(size) <= shape[dim] <= most(size) or seen.setdefault(size, shape[dim]) != shape[dim]:
                raise Error(f"{where} is {shape[dim]}, which does not fit its Dim; give examples inside the ranges")
            shape[dim] = size
        shapes.append(tuple(shape))
    return shapes


def _by_dimension(position: int, entry: Any, rank: int) -> dict[int, Any]:
    if isinstance(entry, tuple | list) and len(entry) == rank:
        return dict(enumerate(entry))
    if entry is None or (isinstance(entry, Mapping) and all(type(dim) is int and -rank <= dim < rank for dim in entry)):
        return {dim % rank: given for dim, given in (entry or {}).items()}
    raise Error(f"dynamic_shapes[{position}] does not fit an input of rank {rank}; give None or a dict, {_EXAMPLE}")


def _size(given: Any, example: int, roots: dict[str, tuple[int, int, int]]) -> int:
    if given is None or getattr(getattr(given, "type", None), "name", "") == "STATIC":
        return example
    if type(given) is int:
        return given
    root = getattr(given, "root", given)
    name, lo, hi = (getattr(root, field, None) for field in ("__name__", "min", "max"))
    if not (isinstance(name, str) and isinstance(lo, int) and isinstance(hi, int) and hi < _LARGEST):
        raise Error(f"{given!r} is not a named Dim with a max, and a kernel is for a range; give Dims {_EXAMPLE}")
    number, *ends = roots.setdefault(name, (len(roots), max(1, lo), hi))
    if ends != [max(1, lo), hi]:
        raise Error(f"two Dims are called {name} and have different ranges; use one Dim, or two names")
    size = varying(number, *ends)
    if root is given:
        return size
    offset = int(given.fn(0))  # torch.export derives only sums and multiples.
    return size * (int(given.fn(1)) - offset) + offset
