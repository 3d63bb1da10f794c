"""Capturing a whole function as one workload: each operator is translated as it comes, or refused.

The stand-ins are zeros on the CPU. Fake tensors would save running the operators, but their first use imports PyTorch's
compiler, which takes longer than tuning may. So only sizes that vary are traced on those.
"""

import re
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlsched.errors import Error
from rlsched.frontend import aten, internals
from rlsched.frontend.capture import READS_VALUES, Capture, Layout
from rlsched.frontend.conversions import viewed_by_torch
from rlsched.frontend.effects import is_pure
from rlsched.frontend.reachable import tensors_in
from rlsched.frontend.state import Snapshot
from rlsched.frontend.symbolic import Symbols
from rlsched.frontend.tape import Op, Ref, Value, dense_strides, name_of, tensor_leaves
from rlsched.frontend.translation import Translator, in_memory_order
from rlsched.ir.dtypes import DTYPE_BYTES
from rlsched.ir.expr import Load
from rlsched.ir.sizes import most
from rlsched.ir.workload import Overwritten, check_size
from rlsched.ops.builder import Builder, View

_CAPTURED = "a parameter, buffer or captured tensor"
KEEPS_STATE = "the function keeps state between calls ({}), and a kernel does not; pass the state in, and return it"
# Methods that reach a tensor's memory without passing through the dispatcher.
_VALUES = ("numpy", "tolist", "__array__", "__dlpack__", "apply_", "map_", "map2_")
_ADDRESSES = ("data_ptr", "const_data_ptr", "untyped_storage", "storage", "share_memory_", "__cuda_array_interface__")
_VIEWS_OR_COPIES = ("contiguous", "reshape", "reshape_as", "flatten", "ravel")  # by the strides
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")


class Guard(TorchFunctionMode):
    """Stops what would go around the tracer, on stand-ins and on the user's own tensors.

    A mode of this kind also keeps torch.nn's transformer layers off their fused operators.
    """

    def __init__(self, tracer: "Tracer") -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        method = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if method in ("__get__", "__set__") else method
        if name in _VALUES:
            raise Error(READS_VALUES.format(name))
        if name in _ADDRESSES:
            raise Error(f"the function takes a tensor's memory ({name}), and a trace has none; use PyTorch's operators")
        if method == "__set__" and name == "data":
            raise Error("the function assigns to a tensor's .data, which a trace cannot follow; use a new variable")
        if method in ("__set__", "requires_grad_"):
            return args[0]  # These concern only gradients.
        if method in ("__repr__", "__format__") and internals.is_functional(args[0]):
            return f"traced tensor of shape {tuple(args[0].shape)}"
        if method == "_nested_tensor_from_mask_left_aligned":  # nn.TransformerEncoder asks, to pick a nested tensor.
            return False
        result = func(*args, **(kwargs or {}))
        if method in _VIEWS_OR_COPIES:  # A kernel takes any strides, so it could not know what a later write reaches.
            self._tracer.forbid_writes(result)
        return result


class _Kept(Tensor):
    """What a stand-in becomes after its trace."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise Error("this tensor was stored in an earlier trace, and has no data; do not keep tensors in the function")

    def __repr__(self) -> str:  # type: ignore[override]
        return "a tensor of an earlier trace"


class Tracer(Capture):
    is_strict = True

    def __init__(self, arity: int, symbols: Symbols | None = None) -> None:
        super().__init__(arity, symbols=symbols)
        self.builder, self._depth = Builder(), 0
        self.translator = Translator(self.builder, self._left_out)
        self._fixed: set[Value] = set()
        self._makers: dict[Value, str] = {}
        self._alive: list[weakref.ref[Tensor]] = []

    def close(self) -> None:
        for tensor in (own for reference in self._alive if (own := reference()) is not None):
            tensor.__class__ = _Kept

    def _label(self, position: int) -> str:
        return f"example input {position}" if position < self._arity else _CAPTURED

    def input(self, position: int, tensor: Any, is_constant: bool, layout: Layout | None = None) -> Tensor:
        label = self._label(position)
        if not isinstance(tensor, Tensor):
            raise Error(f"{label} is {type(tensor).__name__}, not a tensor; bind other arguments with a lambda")
        if tensor.layout != torch.strided or tensor.is_nested or internals.is_wrapper(tensor):
            raise Error(f"{label} is sparse, nested or wraps other tensors; give a dense tensor")
        if tensor.numel() == 0:
            raise Error(f"{label} has the shape {tuple(tensor.shape)} and is empty; every size must be positive")
        dtype = aten.dtype_name(tensor.dtype, label)
        check_size(tensor.numel() * tensor.itemsize, 0)
        ref = self.ref(stand_in := super().input(position, tensor, is_constant, layout))
        view = self.builder.input(*ref.shape, dtype=dtype, constant=is_constant, is_int4=ref.value.is_int4)
        self.translator.memories[ref.value] = in_memory_order(view, ref)
        if isinstance(tensor, torch.nn.Parameter) or (is_constant and position < self._arity):
            self._fixed.add(ref.value)
        return stand_in

    def _like(self, tensor: Tensor) -> Tensor:
        """Dense, and with the tensor's own strides if that is. NumPy's zeros take no memory until they are written."""
        ref = Ref(Value(tensor.dtype, tensor.device, tensor.numel()), tuple(tensor.shape), tensor.stride())
        strides = ref.strides if ref.is_whole else dense_strides(ref.shape)
        if self.symbols:
            return torch.empty_strided(ref.shape, strides, dtype=tensor.dtype, device="cpu")
        with internals.outside_modes():
            zeros = viewed_by_torch(np.zeros(ref.size, aten.dtype_name(tensor.dtype)))
            return zeros.as_strided(ref.shape, strides)

    def _device_for(self, tensor: Tensor) -> str:
        return "cpu"

    def _given_out(self, tensor: Tensor) -> Tensor:
        self._alive.append(weakref.ref(tensor))
        return tensor

    def forbid_writes(self, tensor: Tensor) -> None:
        """If it is an input, or a view of one."""
        with internals.outside_modes():
            self._fixed.add(self.ref(tensor).value)

    def _literal(self, tensor: Tensor) -> Tensor:
        self.forbid_writes(literal := super()._literal(tensor))
        return literal

    def output(self, tensor: Tensor) -> View:
        """A kernel returns an input that it has written as itself, so a clone of that needs a stage."""
        view = self.translator.rounded(ref := self.ref(tensor))
        is_written = isinstance(view.element, Load) and view.element.buffer in self.builder.updated.values()
        return self.builder.stored_as_it_is(view) if is_written and ref.value not in self._inputs else view

    def _left_out(self, ref: Ref) -> NoReturn:
        raise aten.unsupported(f"{self._makers[ref.value]}, with this result of it in use,")

    def refuse_state(self, state: Snapshot) -> None:
        """Raises if the function replaced a tensor that it read, as the next call would read the new one."""
        for name, old, new in state.changes():
            kept = [self.ref(tensor) for tensor in tensors_in(new) if internals.is_functional(tensor)]
            if any(self.ref(tensor) not in kept for tensor in tensors_in(old) if id(tensor) in self.stand_ins):
                raise Error(KEEPS_STATE.format(f"it reads {name!r} and replaces it"))

    def in_place(self, position: int | None) -> Error:
        owner = "a tensor" if position is None else self._label(position)
        return Error(
            f"the function changes {owner} in place; use the out-of-place form, or clone() it. A kernel can write only "
            "into what is neither a parameter nor a constant, and whose old values have no other use"
        )

    def _apply(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = name_of(func)
        if "dropout" in name and not is_pure(func, args, kwargs):
            raise aten.in_training(name)
        if name.startswith("as_strided") and self.ref(args[0]).value in self._inputs:
            raise Error("as_strided of an input depends on where that lies in memory; slice or unfold it instead")
        self._depth += 1
        try:
            return super()._apply(func, args, kwargs)
        except Error as error:
            if self._depth > 1 or re.search(rf"(^|^in |operator (aten\.)?){re.escape(name)}\b", str(error)):
                raise
            raise Error(f"in {name}: {error}") from None
        except Exception as error:
            if self._depth > 1:
                raise
            cause = f"{type(error).__name__}: {error}"
            raise Error(f"{name} fails in PyTorch: {cause}; check that the function runs on the examples") from error
        finally:
            self._depth -= 1

    def _execute(self, op: Op, args: list[Any], kwargs: dict[str, Any], written: dict[int, Tensor]) -> Any:
        # The rule goes first, so that what is too large is refused before it is allocated.
        views = self.translator.apply(op)
        check_size(sum(most(view.size) * DTYPE_BYTES[view.dtype] for view in views), 0)
        # Zero is a valid index, probability and offset, so with it no operator fails on the stand-ins but a division.
        if op.name.removesuffix("_") in _DIVISIONS and isinstance(args[1], Tensor):
            args[1] = torch.ones_like(args[1])
        result = super()._execute(op, args, kwargs | ({"device": "cpu"} if "device" in kwargs else {}), written)
        for tensor in () if self.symbols else tensor_leaves([result, written]):
            tensor.zero_()
        self._makers |= {ref.value: op.name for ref in op.results}
        positions = {value: position for position, value in self.tape.inputs.items()} if op.overwritten else {}
        position = next((positions[op.reads[n].value] for n in op.overwritten), None)
        try:
            if position is not None and self.tape.inputs[position] in self._fixed:
                raise Overwritten(position)
            self.translator.bind(op, views)
        except Overwritten:
            raise self.in_place(position) from None
        return result
