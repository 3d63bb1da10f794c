"""Buffers, and the layouts that map their indices to memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from rlsched.errors import Error
from rlsched.ir.dtypes import DTYPE_BYTES
from rlsched.ir.expr import INDEX, Expr, Load, Operand, affine, as_expr
from rlsched.ir.interned import Interned
from rlsched.ir.sizes import most, varies, within

GLOBAL = "global"  # visible to every thread
SHARED = "shared"  # one copy for each GPU block
LOCAL = "local"  # one copy for each thread
REGISTER = "register"  # a tile of accumulators: local, and padded so that whole vectors can be written


class Digit(NamedTuple):
    """Adds `index[dim] // block % extent * stride` to an element's offset. A dim's top digit takes no modulo."""

    dim: int
    block: int
    extent: int
    stride: int


Layout = tuple[Digit, ...]
Packing = tuple[tuple[int, int], ...]


def packed_layout(shape: Sequence[int], packing: Packing = (), padding: int = 0) -> Layout:
    """A dense layout whose digits, outermost first, are the (dim, block) pairs of `packing`; row-major by default.

    `((1, 16), (0, 1), (1, 1))` stores a matrix as panels of 16 columns. `padding` elements follow each innermost row.
    """
    digits: list[Digit] = []
    stride = 1
    for dim, block in reversed(packing or [(dim, 1) for dim in range(len(shape))]):
        above = min([b for d, b in packing if d == dim and b > block], default=shape[dim])
        extent = -(-above // block)
        digits.append(Digit(dim, block, extent, stride))
        stride = stride * extent + (padding if len(digits) == 1 else 0)
    return tuple(reversed(digits))


def layout_elements(layout: Layout) -> int:
    return 1 + sum([(digit.extent - 1) * digit.stride for digit in layout])


class Buffer(Interned):
    """A named array. Indexing it gives a load, and an index outside its shape reads as zero.

    One that `varies` is dense at its `dims`, of which `shape` and `layout` have the upper bounds.
    """

    __slots__ = ("dims", "dtype", "layout", "name", "scope", "shape", "varies")

    def __init__(
        self, name: str, shape: tuple[int, ...], dtype: str, scope: str, layout: Layout, dims: tuple[int, ...] = ()
    ) -> None:
        self.name, self.shape, self.dtype, self.scope, self.layout = name, shape, dtype, scope, layout
        self.dims, self.varies = dims or shape, bool(dims)

    @staticmethod
    def dense(name: str, dims: Sequence[int], dtype: str = "float32", scope: str = GLOBAL) -> Buffer:
        shape = tuple(map(most, dims))
        return Buffer(name, shape, dtype, scope, packed_layout(shape), *[tuple(dims)] * varies(*dims))

    def renamed(self, name: str) -> Buffer:
        return Buffer(name, *self.fields[1:])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def elements(self) -> int:
        """The length of its storage, padding included."""
        return layout_elements(self.layout)

    @property
    def itemsize(self) -> int:
        return DTYPE_BYTES[self.dtype]

    @property
    def nbytes(self) -> int:
        return self.elements * self.itemsize

    def offset(self, indices: Sequence[Expr]) -> Expr:
        if not self.varies:
            return self.largest_offset(indices)
        return affine([(index * math.prod(self.dims[dim + 1 :]), 1) for dim, index in enumerate(indices)])

    def largest_offset(self, indices: Sequence[Expr]) -> Expr:
        """By `layout`, whose strides are plain numbers."""
        parts = []
        for dim, block, extent, stride in self.layout:
            digit = indices[dim] // block if block > 1 else indices[dim]
            on_top = all(other.block <= block for other in self.layout if other.dim == dim)
            parts.append((digit if on_top else digit % extent, stride))
        return affine(parts)

    def __getitem__(self, key: Operand | Sequence[Operand]) -> Load:
        indices = [as_expr(index) for index in (key if isinstance(key, Sequence) else [key])]
        if len(indices) != len(self.shape):
            raise Error(f"a tensor of shape {self.shape} takes {len(self.shape)} indices, not {len(indices)}")
        if any(index.dtype != INDEX for index in indices):
            raise Error("an index must be built from axes and whole numbers; for a tensor's value, use lookup")
        return Load(self, tuple(affine([(index, 1)]) for index in indices), within(indices, self.dims))
