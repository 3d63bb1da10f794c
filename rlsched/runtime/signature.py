"""Reading the sizes that vary from a call's arguments."""

from collections.abc import Sequence
from typing import Any

from rlsched.errors import Error
from rlsched.ir.buffer import Buffer
from rlsched.ir.expr import Symbol, as_expr, terms_of
from rlsched.ir.ranges import buffer_at
from rlsched.ir.workload import Workload


class Signature:
    """Each symbol is read from the first dimension of an input that is a multiple of it, plus a number."""

    def __init__(self, workload: Workload) -> None:
        self._workload, found = workload, dict[Any, tuple[int, int, int, int]]()
        for position, buffer in enumerate(workload.inputs):
            for dim, (terms, offset) in enumerate(terms_of(as_expr(size)) for size in buffer.dims):
                if len(terms) == 1 and terms[0][1] > 0:
                    found.setdefault(terms[0][0], (position, dim, terms[0][1], offset))
        if not found.keys() >= set(workload.symbols):
            raise Error("a size varies that no input has; give it to a dimension of an input")
        self._sources = [(symbol, *found[symbol]) for symbol in workload.symbols]
        self.dims = [(position, dim) for _, position, dim, _, _ in self._sources]

    def lengths(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        """Of the dimensions that the symbols are read from, unchecked. They may be torch's symbolic ones."""
        return tuple([inputs[position].shape[dim] for position, dim in self.dims])

    def sizes(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        """The symbols' values. Raises if one is outside its range."""
        values = []
        for symbol, position, dim, scale, offset in self._sources:
            shape, rank = tuple(getattr(inputs[position], "shape", ())), len(self._workload.inputs[position].shape)
            allowed = range(symbol.lo * scale + offset, symbol.hi * scale + offset + 1, scale)
            if len(shape) != rank or not (
                allowed.start <= shape[dim] < allowed.stop and (shape[dim] - offset) % scale == 0
            ):
                raise Error(
                    f"input {position} has shape {shape}, but the kernel is for rank {rank}, with dimension {dim} from "
                    f"{allowed[0]} to {allowed[-1]}{f' in steps of {scale}' * (scale > 1)}; tune one for a wider range"
                )
            values.append((shape[dim] - offset) // scale)
        return tuple(values)

    def buffers(self, values: tuple[int, ...]) -> tuple[tuple[Buffer, ...], ...]:
        """The inputs and the outputs."""
        sizes: dict[Symbol, int] = dict(zip(self._workload.symbols, values, strict=True))
        return tuple(tuple(buffer_at(b, sizes) for b in own) for own in (self._workload.inputs, self._workload.outputs))
