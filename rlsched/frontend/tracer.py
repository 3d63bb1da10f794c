"""The tracer: run a PyTorch function on stand-ins without data, and write down what it asks for.

Shapes come from the operator library. PyTorch's meta and fake tensors would give them too, but their first use
imports its compiler, which takes seconds.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from rlsched.errors import Error
from rlsched.frontend import aten
from rlsched.frontend.reachable import tensors_in
from rlsched.frontend.state import Snapshot
from rlsched.ir.expr import const
from rlsched.ir.workload import MAX_RANK
from rlsched.ops.builder import Builder, View
from rlsched.ops.elementwise import convert

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_CAPTURED = "a parameter, buffer or captured tensor"
_READS_VALUES = (
    "the function reads a tensor's values in Python ({}), so its control flow or sizes depend on the data; "
    "use torch.where, or pass a Python number"
)
KEEPS_STATE = "the function keeps state between calls ({}), and a kernel does not; pass the state in, and return it"
# Methods that reach a tensor's memory without passing through the dispatcher.
_VALUES = ("numpy", "tolist", "__array__", "__dlpack__", "apply_", "map_", "map2_")
_ADDRESSES = ("data_ptr", "const_data_ptr", "untyped_storage", "storage", "share_memory_", "__cuda_array_interface__")


def call_operator(builder: Builder, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Apply one of PyTorch's operators to views. One that works in place returns the new values."""
    with torch.inference_mode(False), torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
        args, kwargs = tree_map_only(View, lambda view: _Proxy.of(view, _Memory()), (args, kwargs))
        tracer = Tracer(builder)
        try:
            result = tracer.__torch_dispatch__(operator, (), args, kwargs)
        except Error:
            raise
        except Exception as error:
            raise aten.unsupported(f"{operator} with these arguments") from error
    if builder.divisors:
        raise aten.unsupported(f"{operator} of integers, which must raise where a tensor holds a zero,")
    if tracer.bound:
        raise aten.unsupported(f"{operator}, which makes a table of its own,")
    return tree_map_only(_Proxy, _Proxy.read, result)


@dataclass
class _Memory:
    """What a tensor and its views share. `version` counts the writes."""

    owner: str | None = None
    version: int = 0
    overlaps: bool = False  # in some view, several elements have one address


class _Proxy(torch.Tensor):
    """Stands in for a tensor. It claims to be dense and on the CPU, so that a trace is the same on any device."""

    value: View
    memory: _Memory
    seen: int
    # Of a slice: the tensor that it was cut from, and how to put new values for it back into that.
    whole: tuple[_Proxy, Callable[[View, View], View]] | None = None

    @staticmethod
    def of(value: View, memory: _Memory) -> _Proxy:
        if min(value.shape, default=1) < 1:
            raise Error(f"the result has the shape {value.shape} and is empty; every size must be positive")
        if value.rank > MAX_RANK:
            raise Error(f"a tensor of rank {value.rank} is past the limit of {MAX_RANK}; merge some dimensions")
        dtype = getattr(torch, value.dtype)
        proxy = torch.Tensor._make_wrapper_subclass(_Proxy, value.shape, dtype=dtype, device=torch.device("cpu"))
        torch._C._set_throw_on_mutable_data_ptr(proxy)  # Otherwise an extension in C++ would get a null pointer.
        proxy.value, proxy.memory, proxy.seen = value, memory, memory.version
        return proxy

    def read(self) -> View:
        if self.seen != self.memory.version:
            raise Error(
                "a tensor is used after an in-place write to another view of its memory; "
                "build the result with torch.cat or torch.where, or clone() before writing"
            )
        return self.value

    def write(self, value: View) -> None:
        if owner := self.memory.owner:
            hint = ". Batch norm does this in training mode; call .eval()" if owner == _CAPTURED else ""
            raise Error(f"the function changes {owner} in place; use the out-of-place form, or clone() it{hint}")
        if value.shape != self.value.shape:
            raise Error(f"a result of shape {value.shape} does not fit {self.value.shape}; use the out-of-place form")
        self.memory.version += 1
        part = self
        part.value, part.seen = convert(value, self.value.dtype), self.memory.version
        while part.whole and not self.memory.overlaps:
            whole, put_back = part.whole
            whole.value, whole.seen = put_back(whole.value, part.value), self.memory.version
            part = whole

    def __repr__(self) -> str:  # type: ignore[override]
        return f"traced tensor of shape {self.value.shape}"

    # Having this method also keeps torch.nn's transformer layers off their fused, opaque operators.
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            # The real tensor may or may not be copied, so the result is neither this proxy nor independent of it.
            return torch.ops.aten.alias(args[0]) if name == "contiguous" else func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Error("this tensor was stored while a function was traced, and has no data; do not keep tensors in it")


class Guard(TorchFunctionMode):
    """Stops what would go around the tracer, on proxies and on the user's own tensors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        method = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if method in ("__get__", "__set__") else method
        if name in _VALUES:
            raise Error(_READS_VALUES.format(name))
        if name in _ADDRESSES:
            raise Error(f"the function takes a tensor's memory ({name}), and a trace has none; use PyTorch's operators")
        if method == "__set__" and name == "data":
            raise Error("the function assigns to a tensor's .data, which a trace cannot follow; use a new variable")
        if method in ("__set__", "requires_grad_"):
            return args[0]  # These concern only gradients.
        return func(*args, **(kwargs or {}))


class Tracer(TorchDispatchMode):
    def __init__(self, builder: Builder) -> None:
        super().__init__()
        self.builder = builder
        self.bound: list[torch.Tensor] = []
        self._captured: dict[int, _Proxy] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operator imports torch._dynamo

    def input(self, tensor: object, label: str, constant: bool) -> _Proxy:
        if not isinstance(tensor, torch.Tensor):
            raise Error(f"{label} is {type(tensor).__name__}, not a tensor; bind other arguments with a lambda")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise Error(f"{label} is sparse or nested; give a dense tensor")
        if tensor.numel() == 0:
            raise Error(f"{label} has the shape {tuple(tensor.shape)} and is empty; every size must be positive")
        value = self.builder.input(*tensor.shape, dtype=aten.dtype_name(tensor.dtype, label), constant=constant)
        return _Proxy.of(value, _Memory(label))

    def proxy(self, tensor: torch.Tensor) -> _Proxy:
        if isinstance(tensor, _Proxy):
            if tensor.value.builder is not self.builder:
                raise Error("the function uses a tensor that it stored in an earlier trace; do not keep tensors in it")
            return tensor
        if id(tensor) not in self._captured:
            self._captured[id(tensor)] = self.input(tensor, _CAPTURED, True)
            self.bound.append(tensor)
        return self._captured[id(tensor)]

    def refuse_state(self, state: Snapshot) -> None:
        """Raises if the function replaced a tensor that it read, as the next call would read the new one."""
        for name, old, new in state.changes():
            kept = [tensor.value for tensor in tensors_in(new) if isinstance(tensor, _Proxy)]
            read = [self._captured[id(tensor)] for tensor in tensors_in(old) if id(tensor) in self._captured]
            if any(proxy.value not in kept for proxy in read):
                raise Error(KEEPS_STATE.format(f"it reads {name!r} and replaces it"))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__ if func.namespace == "aten" else func.name()
        if name in ("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"):
            raise Error(_READS_VALUES.format("an if, a while or item()"))
        if name == "lift_fresh":
            return self._literal(args[0])
        if name == "one_hot":
            raise Error("one_hot must raise on a class that is out of range; write x[..., None] == torch.arange(n)")
        if "dropout" in name and args[1] and args[2]:
            raise aten.in_training(name)
        args, kwargs = tree_map_only(torch.Tensor, self.proxy, (args, kwargs or {}))
        in_place = name.endswith("_") and not name.endswith("__")
        rule = aten.find_rule(name[:-1] if in_place else name, func._overloadname, self.builder)
        # The operator's own test also counts kernels written in Python, and calling one of those this way segfaults.
        if rule is None and not torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            raise aten.unsupported(name if func._overloadname == "default" else f"{name} ({func})")
        try:
            if rule is not None:
                return _apply(func, rule, args, kwargs, args[0] if in_place else kwargs.pop("out", None))
            with self, torch._C._AutoDispatchBelowADInplaceOrView():
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        except Error as error:
            if re.search(rf"(^|^in |operator ){re.escape(name)}\b", str(error)):
                raise
            raise Error(f"in {name}: {error}") from None

    def _literal(self, tensor: torch.Tensor) -> _Proxy:
        """A `torch.tensor(...)` in the function. One number goes into the expression, and more are bound."""
        if tensor.dim():
            return self.proxy(tensor)
        with _disable_current_modes():
            number = const(tensor.item(), aten.dtype_name(tensor.dtype, "a torch.tensor() in the function"))
        return _Proxy.of(self.builder.view((), lambda _: number), _Memory())


def _apply(func: Any, rule: aten.Rule, args: Sequence[Any], kwargs: dict[str, Any], target: _Proxy | None) -> Any:
    """Run a rule on the proxies' values. `target` receives the result of an in-place operator."""
    given = {key: value for key, value in kwargs.items() if value is not None and key not in aten.IGNORED_OPTIONS}
    values, options = tree_map_only(_Proxy, _Proxy.read, (args, given))
    try:
        inspect.signature(rule).bind(*values, **options)
    except TypeError:
        raise aten.unsupported(f"{func} with these arguments") from None
    result = rule(*values, **options)
    if target is None:
        proxy = tree_map_only(View, lambda view: _Proxy.of(view, args[0].memory if func.is_view else _Memory()), result)
        if put_back := aten.PUT_BACK.get(rule):
            proxy.whole = args[0], lambda whole, part: put_back(whole, part, *values[1:], **options)
        elif rule in aten.OVERLAPPING:
            proxy.memory.overlaps = True
        return proxy
    if result is not target.value:
        target.write(result)
    return target
