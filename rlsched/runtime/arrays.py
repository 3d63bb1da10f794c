"""The three kinds of array that a kernel takes and returns: torch tensors, NumPy arrays and CuPy arrays.

Each class turns an argument into a dense array of the kernel's device, copying a view where it must.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from rlsched.backends import cpu, cuda
from rlsched.errors import Error
from rlsched.ir.buffer import Buffer
from rlsched.targets import CudaTarget, Target


def _mismatch(position: int, buffer: Buffer, shape: Sequence[int], dtype: object) -> Error:
    if tuple(shape) != buffer.shape:
        return Error(
            f"input {position} has shape {tuple(shape)}, but the kernel is for {buffer.shape}; tune one for that shape"
        )
    return Error(f"input {position} has dtype {dtype}, but the kernel is for {buffer.dtype}; convert it first")


def _misplaced(position: int, where: object, target: Target) -> Error:
    device = target if isinstance(target, CudaTarget) else "cpu"
    return Error(f"input {position} is on {where}, but the kernel is for {device}; move it, or tune for its device")


def _mixed(position: int, value: object) -> Error:
    return Error(
        f"input {position} is a {type(value).__name__}; give all torch tensors, all NumPy arrays or all CuPy arrays"
    )


def _refuse_shared(position: int, shape: Sequence[int], strides: Sequence[int]) -> None:
    if any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True)):
        raise Error(f"input {position} is written in place, and several of its elements share memory; give a copy")


class TorchArrays:
    """If `is_detached`, a tensor may need a gradient, as the results are not torch's."""

    def __init__(
        self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], target: Target, is_detached: bool = False
    ) -> None:
        from rlsched.frontend import internals
        from rlsched.runtime.marks import address
        from rlsched.runtime.results import allocator_for

        self.torch = torch = sys.modules["torch"]
        self.internals, self._is_detached = internals, is_detached
        self.target, self.on_gpu = target, isinstance(target, CudaTarget)
        self.device = torch.device(str(target) if self.on_gpu else "cpu")
        self.inputs = [(buffer, torch.Size(buffer.shape), getattr(torch, buffer.dtype)) for buffer in inputs]
        self._allocator_for = allocator_for
        self.makers = [self._maker(buffer) for buffer in outputs]
        self.address: Callable[[Any], int] = address

    def _maker(self, buffer: Buffer) -> Callable[[], Any]:
        shape, dtype = buffer.shape, getattr(self.torch, buffer.dtype)
        if self.on_gpu and self.torch.cuda.device_count() > 1:  # The quicker way allocates on the current device.
            return functools.partial(self.torch.empty, shape, dtype=dtype, device=self.device)
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        empty = self.internals.empty_on_gpu if self.on_gpu else self._allocator_for(buffer.nbytes)
        return functools.partial(empty, shape, strides, dtype)

    def likeness(self, accepted: Sequence[Any]) -> Callable[..., bool]:
        """A quick test that `dense` would take other tensors as they are, as it took these."""
        check = self.internals.TensorGuards(*accepted, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        if any(tensor.requires_grad for tensor in accepted):
            return lambda *tensors: check(*tensors) and not self.torch.is_grad_enabled()
        return check

    def dense(self, position: int, value: Any) -> Any:
        buffer, shape, dtype = self.inputs[position]
        if not isinstance(value, self.torch.Tensor):
            raise _mixed(position, value)
        if self.internals.is_traced():
            raise Error("a trace would take a kernel's result for a constant; use torch.compile, which can call one")
        if value.shape != shape or value.dtype is not dtype:
            raise _mismatch(position, buffer, value.shape, value.dtype)
        if value.device != self.device if self.on_gpu else not value.is_cpu:
            raise _misplaced(position, value.device, self.target)
        if value.requires_grad and self.torch.is_grad_enabled() and not self._is_detached:
            name = "a parameter" if isinstance(value, self.torch.nn.Parameter) else f"input {position}"
            raise Error(f"{name} needs a gradient, and a kernel has none; call it under torch.no_grad()")
        if value.layout is not self.torch.strided:
            raise Error(f"input {position} is {value.layout}; call to_dense() on it first")
        if self.internals.has_tangents() and self.torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
            raise Error(f"input {position} has a tangent, and a kernel has no derivative; call the function itself")
        if value.is_contiguous() and not value.is_neg() and not (self.on_gpu and self.address(value) % cuda.ALIGNMENT):
            return value
        return value.clone(memory_format=self.torch.contiguous_format)

    def adopt(self, value: Any) -> Any:
        from rlsched.frontend.conversions import viewed_by_torch

        return value if isinstance(value, self.torch.Tensor) else viewed_by_torch(value).to(self.device)

    def before_write(self, position: int, value: Any) -> None:
        """Lets autograd, and whatever watches the tensor, see the write."""
        _refuse_shared(position, value.shape, value.stride())
        self.torch.autograd.graph.increment_version(value)
        value.data_ptr()

    def empty(self, skipped: Collection[int] = ()) -> list[Any]:
        return [None if n in skipped else make() for n, make in enumerate(self.makers)]

    def stream(self) -> Any:
        return torch_stream(self.device)


def torch_allocator(device: Any) -> cuda.Allocator:
    torch = sys.modules["torch"]

    def allocate(nbytes: int) -> tuple[int, Any]:
        block = torch.empty(nbytes, dtype=torch.uint8, device=device)
        return block.data_ptr(), block

    return allocate


def torch_stream(where: Any) -> contextlib.ExitStack:
    """Makes the caller's stream on that device CuPy's too, and has kernels take their memory from PyTorch."""
    import cupy

    torch, stack = sys.modules["torch"], contextlib.ExitStack()
    device = torch.device(where)
    stack.callback(cuda.CALLERS_ALLOCATOR.reset, cuda.CALLERS_ALLOCATOR.set(torch_allocator(device)))
    stack.enter_context(cupy.cuda.Device(device.index))
    stack.enter_context(cupy.cuda.Stream.from_external(torch.cuda.current_stream(device)))
    return stack


class NumpyArrays:
    def __init__(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], target: Target) -> None:
        self.inputs, self.outputs, self.target = inputs, outputs, target

    def dense(self, position: int, value: Any) -> Any:
        buffer = self.inputs[position]
        if not isinstance(value, np.ndarray):
            raise _mixed(position, value)
        if value.shape != buffer.shape or value.dtype != buffer.dtype:
            raise _mismatch(position, buffer, value.shape, value.dtype)
        if isinstance(self.target, CudaTarget):
            raise _misplaced(position, "the CPU", self.target)
        return value if value.flags.c_contiguous and value.flags.aligned else value.copy(order="C")

    def adopt(self, value: Any) -> Any:
        return value

    def before_write(self, position: int, value: Any) -> None:
        _refuse_shared(position, value.shape, value.strides)
        if not value.flags.writeable:
            raise Error(f"input {position} is read-only, and the kernel writes into it; give a copy")

    def empty(self, skipped: Collection[int] = ()) -> list[Any]:
        return [
            None if n in skipped else cpu.allocate(buffer.nbytes).view(buffer.dtype).reshape(buffer.shape)
            for n, buffer in enumerate(self.outputs)
        ]

    @staticmethod
    def address(array: Any) -> int:
        return array.ctypes.data

    def stream(self) -> Any:
        return contextlib.nullcontext()


class CupyArrays:
    def __init__(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], target: Target) -> None:
        self.cupy, self.inputs, self.outputs, self.target = sys.modules["cupy"], inputs, outputs, target
        self.device = getattr(target, "device", None)

    def dense(self, position: int, value: Any) -> Any:
        buffer = self.inputs[position]
        if not isinstance(value, self.cupy.ndarray):
            raise _mixed(position, value)
        if value.shape != buffer.shape or value.dtype != buffer.dtype:
            raise _mismatch(position, buffer, value.shape, value.dtype)
        if value.device.id != self.device:
            raise _misplaced(position, f"cuda:{value.device.id}", self.target)
        return value if value.flags.c_contiguous and value.data.ptr % cuda.ALIGNMENT == 0 else value.copy(order="C")

    def adopt(self, value: Any) -> Any:
        with self.stream():
            return self.cupy.asarray(value if isinstance(value, np.ndarray) else value.detach())

    def before_write(self, position: int, value: Any) -> None:
        _refuse_shared(position, value.shape, value.strides)

    def empty(self, skipped: Collection[int] = ()) -> list[Any]:
        with self.stream():
            return [None if n in skipped else self.cupy.empty(b.shape, b.dtype) for n, b in enumerate(self.outputs)]

    @staticmethod
    def address(array: Any) -> int:
        return array.data.ptr

    def stream(self) -> Any:
        return self.cupy.cuda.Device(self.device)


Arrays = TorchArrays | NumpyArrays | CupyArrays


def arrays_for(example: object, inputs: Sequence[Buffer], outputs: Sequence[Buffer], target: Target) -> Arrays:
    """Neither torch nor CuPy is imported here: whoever holds one of their arrays has done so."""
    kinds: list[tuple[str, str, type[Arrays]]] = [
        ("torch", "Tensor", TorchArrays),
        ("cupy", "ndarray", CupyArrays),
        ("numpy", "ndarray", NumpyArrays),
    ]
    for module, name, kind in kinds:
        if isinstance(example, getattr(sys.modules.get(module), name, ())):
            return kind(inputs, outputs, target)
    raise _mixed(0, example)
