"""A functional graph, as a list of operators. Views are not operators: each read names its own strides."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from rlsched.frontend.internals import FakeTensor, tree_flatten, tree_leaves
from rlsched.ir.expr import Symbol
from rlsched.ir.sizes import Size, Sizes, most, shape_at, value_at, varies

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor)
VIEW_SCATTERS = ("slice_scatter", "select_scatter", "diagonal_scatter")  # Each puts a view's new values back.


@dataclass(eq=False)
class Value:
    """The memory of one input or result, of `size` elements.

    One that `is_pinned` keeps PyTorch's layout, and one that `escapes` is a tensor of its own on every call. One that
    `is_int4` is a weight of int8 whose numbers were all from -8 to 7 when it was traced.
    """

    dtype: torch.dtype
    device: torch.device
    size: int
    is_constant: bool = False
    is_pinned: bool = False
    escapes: bool = False
    is_int4: bool = False

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class Ref:
    """A strided view of a value."""

    value: Value
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> list[int]:
        """The dimensions, outermost in memory first."""
        return sorted(range(len(self.shape)), key=lambda dim: -most(self.strides[dim]))

    @property
    def is_whole(self) -> bool:
        """Whether it holds each element of its value once."""
        return self.size == self.value.size and self.has_strides(dense_strides(self.shape, self.order))

    def has_strides(self, strides: Sequence[int]) -> bool:
        return all(a == b or size < 2 for size, a, b in zip(self.shape, self.strides, strides, strict=True))

    def permuted(self, order: Sequence[int]) -> Ref:
        return replace(self, shape=tuple(self.shape[d] for d in order), strides=tuple(self.strides[d] for d in order))

    def in_memory_order(self) -> Ref:
        """A whole view's value as a row-major tensor, without the sizes of 1."""
        shape = tuple(self.shape[dim] for dim in self.order if self.shape[dim] > 1) or (1,)
        return Ref(self.value, shape, dense_strides(shape))

    def expanded(self, shape: Sequence[int]) -> Ref:
        own = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=tuple(shape), strides=(0,) * (len(shape) - len(own)) + tuple(own))

    @functools.cached_property
    def varies(self) -> bool:
        return varies(*self.shape, *self.strides, self.offset)

    def at(self, sizes: Sizes) -> Ref:
        if not self.varies:
            return self
        return Ref(self.value, shape_at(self.shape, sizes), shape_at(self.strides, sizes), value_at(self.offset, sizes))

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The view itself, given a tensor that starts where the value does."""
        if not self.offset and tensor.shape == self.shape and tensor.stride() == self.strides:
            return tensor
        return tensor.as_strided(self.shape, self.strides, int(tensor.storage_offset()) + self.offset)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    order = list(range(len(shape)) if order is None else order)
    return tuple(math.prod(shape[inner] for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape)))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a view's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0


def tensor_leaves(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its strides and the numbers in its memory are all there is to it."""
    odd = tensor.is_nested or tensor.is_quantized or tensor.is_neg() or tensor.is_conj()
    return type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not odd


def fits_int4(tensor: torch.Tensor) -> bool:
    least, most = tensor.aminmax()
    return bool(least >= -8 and most <= 7)


def name_of(function: Any) -> str:
    return function.overloadpacket.__name__ if function.namespace == "aten" else function.name()


class Nested:
    """Nested containers that hold refs. They are flattened once, since a plan fills them in at every call."""

    def __init__(self, tree: Any) -> None:
        self._leaves, self._spec = tree_flatten(tree)
        self.refs = [leaf for leaf in self._leaves if isinstance(leaf, Ref)]
        self._is_flat = type(tree) is list and tree == self.refs
        self.varies = any(isinstance(leaf, Size) for leaf in self._leaves) or any(ref.varies for ref in self.refs)

    def tensors(
        self, tensors: Mapping[Value, torch.Tensor], sizes: Sizes, copied: Collection[int] = ()
    ) -> list[torch.Tensor]:
        """One for each ref. `copied` are positions among them."""
        found = [ref.at(sizes).of(tensors[ref.value]) for ref in self.refs]
        return [own.clone() if n in copied else own for n, own in enumerate(found)] if copied else found

    def filled(self, tensors: Sequence[Any], sizes: Sizes | None = None) -> Any:
        """With these in place of the refs, and with `sizes`, numbers in place of what varies."""
        if self._is_flat:
            return list(tensors)
        each = iter(tensors)
        leaves = [next(each) if isinstance(leaf, Ref) else leaf for leaf in self._leaves]
        return self._spec.unflatten([value_at(leaf, sizes) for leaf in leaves] if sizes and self.varies else leaves)


class Kind(enum.Enum):
    POINTWISE = enum.auto()
    PRODUCT = enum.auto()
    CONVOLUTION = enum.auto()
    OTHER = enum.auto()


@dataclass(eq=False)
class Op:
    """One call of `function`, with refs for tensors. `written` and `overwritten` are positions among those.

    What is `written` keeps its value, as if the function were given a copy. `outputs` has the copies and then the
    function's results, with None for one that is an argument or has no use. What is `overwritten` changes in place, so
    nothing may move across such an op. `reason` says why PyTorch has to run it.
    """

    name: str
    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: list[Ref | None]
    written: list[int] = field(default_factory=list)
    overwritten: list[int] = field(default_factory=list)
    is_pure: bool = True
    kind: Kind = Kind.OTHER
    reason: str | None = None
    is_prologue: bool = False  # It runs in the kernel of the op that reads its result.
    limit: tuple[Symbol, Value] | None = None  # a size in its refs that an earlier op computes

    @functools.cached_property
    def arguments(self) -> Nested:
        return Nested((list(self.args), self.kwargs))

    @property
    def reads(self) -> list[Ref]:
        return list(self.arguments.refs)

    def set_arguments(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        vars(self).pop("arguments", None)

    @property
    def repeats(self) -> bool:
        """Whether it only writes out a tensor that was expanded, as grouped heads are for attention."""
        if self.name != "copy" or self.overwritten or len(self.reads) != 1 or not self.results:
            return False
        (source,), dtype = self.reads, self.results[0].value.dtype
        return source.value.dtype == dtype and any(
            most(n) > 1 and not step for n, step in zip(source.shape, source.strides, strict=True)
        )

    @property
    def results(self) -> list[Ref]:
        return [ref for ref in self.outputs if ref]


@dataclass
class Tape:
    """`inputs` has a value for each tensor among the arguments and then `captured`. `folds` read only constants.

    `written` are the positions of the inputs that it writes into.
    """

    inputs: dict[int, Value] = field(default_factory=dict)
    captured: list[torch.Tensor] = field(default_factory=list)
    folds: list[Op] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    written: list[int] = field(default_factory=list)
