"""Every private name of PyTorch's that rlsched uses. tests/frontend/test_internals.py keeps them all here."""

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as outside_modes
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_wrapper
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "is_wrapper",
    "outside_modes",
    "suggest_memory_format",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
]

_TORCH: Any = torch
_C: Any = torch._C
_COMPOSITE, _FUNCTIONALIZE = _C.DispatchKey.CompositeImplicitAutograd, _C.DispatchKey.Functionalize

# Operators.
schema_of, overload_of = operator.attrgetter("_schema"), operator.attrgetter("_overloadname")
HigherOrderOperator = torch._ops.HigherOrderOperator
assert_on_device = torch._assert_async


def composite(function: Any) -> Callable[..., Any] | None:
    """PyTorch's own definition of an operator in terms of others, if that is how it runs it."""
    # The operator's own test also counts kernels written in Python, and calling one of those this way segfaults.
    if _C._dispatch_has_kernel(function.name()) and _C._dispatch_has_kernel_for_dispatch_key(
        function.name(), _COMPOSITE
    ):
        return lambda *args, **kwargs: function._op_dk(_COMPOSITE, *args, **kwargs)
    return None


def decomposition(function: Any) -> Callable[..., Any] | None:
    """The one that PyTorch has for compilers."""
    return decomposition_table.get(function)


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator imports torch._dynamo, which takes longer than tuning may.


# Below autograd, operators such as `linear` reach a mode whole, before PyTorch breaks them into reshapes and products.
below_autograd = _C._AutoDispatchBelowADInplaceOrView
without_function_modes = _C.DisableTorchFunction
dispatch_modes = _C._len_torch_dispatch_stack
without_autocast = _C._DisableAutocast
is_autocasting, is_transforming = _C._is_any_autocast_enabled, _C._are_functorch_transforms_active


def autocasts_inside(function: Any) -> bool:
    """Whether autocast is on and has no policy for the operator, so that it acts on those which the operator calls."""
    keys = {"cpu": _C.DispatchKey.AutocastCPU, "cuda": _C.DispatchKey.AutocastCUDA}
    enabled = [key for device, key in keys.items() if torch.is_autocast_enabled(device)]
    return any(not _C._dispatch_has_kernel_for_dispatch_key(function.name(), key) for key in enabled)


def before_list_writes(hook: Callable[[Sequence[torch.Tensor]], None]) -> Any:
    """Show `hook` each list of tensors that an operator is about to write, for as long as the result is kept."""
    library, key = torch.library.Library("aten", "IMPL"), _C.DispatchKey.BackendSelect
    later = _C._dispatch_keyset_full_after(key)

    def wrap(function: Any, written: list[tuple[int, str]]) -> Callable[..., Any]:
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            for position, name in written:
                hook(kwargs.get(name, ()) if position >= len(args) else args[position])
            return function.redispatch(keys & later, *args, **kwargs)

        return kernel

    for schema in _C._jit_get_all_schemas():
        if schema.is_mutable and schema.name.startswith("aten::"):
            lists = [(n, own) for n, own in enumerate(schema.arguments) if str(own.type) == "List[Tensor]"]
            written = [(n, own.name) for n, own in lists if own.alias_info and own.alias_info.is_write]
            name = schema.name + f".{schema.overload_name}" * bool(schema.overload_name)
            if written and _C._dispatch_has_kernel(name) and not _C._dispatch_has_kernel_for_dispatch_key(name, key):
                function = getattr(getattr(torch.ops.aten, schema.name[6:]), schema.overload_name or "default")
                library.impl(function, wrap(function, written), key.name, with_keyset=True)
    return library


def has_tangents() -> bool:
    """Whether forward-mode derivatives are on."""
    return forward_ad._current_level >= 0


def is_traced() -> bool:
    """By torch.jit.trace or make_fx."""
    key = _C._TorchDispatchModeKey.PROXY
    return _C._is_tracing() or (_C._get_dispatch_mode(key), torch._ops._get_dispatch_mode_pre_dispatch(key)) != (
        None,
        None,
    )


# Functionalisation. A functional tensor wraps a plain one, which a write to any of its aliases replaces.
is_functional, unwrapped, brought_up_to_date = (
    _TORCH._is_functional_tensor,
    _TORCH._from_functional_tensor,
    _TORCH._functionalize_sync,
)


def functional(tensor: torch.Tensor) -> torch.Tensor:
    wrapper = _TORCH._to_functional_tensor(tensor)
    _C._set_throw_on_mutable_data_ptr(wrapper)  # Otherwise an extension in C++ would get a null pointer.
    return wrapper


def overwrite(wrapper: torch.Tensor, tensor: torch.Tensor) -> None:
    _TORCH._functionalize_replace(wrapper, tensor)
    _TORCH._functionalize_commit_update(wrapper)
    _TORCH._functionalize_sync(wrapper)


@contextlib.contextmanager
def functionalizing(is_on: bool) -> Iterator[None]:
    """While it is off, operators on functional tensors go straight to a dispatch mode."""
    reapplied = _TORCH._functionalize_enable_reapply_views(True)
    try:
        with _C._PreserveDispatchKeyGuard():
            _C._dispatch_tls_set_dispatch_key_excluded(_FUNCTIONALIZE, not is_on)
            yield
    finally:
        _TORCH._functionalize_enable_reapply_views(reapplied)


# Memory. The addresses are of a storage's data and of the storage itself, and taking them leaves a mark in place.
shares_memory, has_storage = _C._is_alias_of, _C._has_storage
data_address, storage_address = _C._data_address, _C._storage_address
is_copy_on_write, lazy_clone = _C._is_cow_tensor, torch._lazy_clone
storage_at = _TORCH.UntypedStorage._new_with_weak_ptr
tensor_holders, storage_holders = _C.TensorBase._use_count, _C._storage_Use_Count
version_of, base_of, handle_of = map(operator.attrgetter, ("_version", "_base", "_cdata"))

GLOBAL_HOOKS = torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks

# What torch.compile's own wrappers call. They take a fraction of the public functions' time.
empty_on_cpu, TensorGuards = _C._dynamo.guards._empty_strided_cpu, _C._dynamo.guards.TensorGuards
empty_on_gpu = _C._dynamo.guards._empty_strided_cuda


def cuda_state() -> tuple[Callable[[], int], Callable[[int], int], Callable[[], bool]]:
    """Functions for the current device, a device's current stream, and whether that is being captured."""
    return _C._cuda_getDevice, _C._cuda_getCurrentRawStream, _C._cuda_isCurrentStreamCapturing


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


# Symbolic sizes. They need SymPy, which is slow to import.
def shape_environment() -> Any:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return ShapeEnv(duck_shape=False)


def new_symbol(environment: Any, name: str, most: int, example: int) -> Any:
    """From 2 to `most`."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    symbol = environment.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
    environment.constrain_symbol_range(symbol, 2, max(most, 3))
    return environment.create_symintnode(symbol, hint=example)


def conditions_of(environment: Any) -> list[Any]:
    asserted = [own.expr for group in environment.deferred_runtime_asserts.values() for own in group]
    return list(dict.fromkeys([guard.expr for guard in environment.guards] + asserted))


def as_function(condition: Any, symbols: Sequence[Any]) -> Callable[..., Any]:
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
    from torch.utils._sympy.printers import PythonPrinter

    return eval(f"lambda {', '.join(map(str, symbols))}: {PythonPrinter().doprint(condition)}", dict(SYMPY_INTERP))


def largest_value(number: Any) -> Any:
    """Of a symbolic integer, as far as torch.compile has found. It may be infinite."""
    return number.node.shape_env.bound_sympy(number.node.expr).upper


# Dynamo, which is imported only by whoever uses torch.compile.
def compile_context_class() -> Any:
    """torch.compile makes one of these for each function, and calls it to wrap the function."""
    from torch._dynamo.eval_frame import OptimizeContext

    return OptimizeContext


def around_each_call(context: Any, enter: Callable[[], Callable[[], None]]) -> None:
    """`enter` returns what to call at the end."""
    context.enter_exit_hooks.append(enter)


def context_of(function: Any) -> Any:
    """That of a function which torch.compile returned, or else None."""
    if not (inspect.isfunction(function) and function.__code__.co_name == "compile_wrapper"):
        return None
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))["self"].cell_contents


def backend_of(context: Any) -> Any:
    compiler = context.callback
    while hasattr(compiler, "_torchdynamo_orig_backend"):
        compiler = compiler._torchdynamo_orig_backend
    return getattr(compiler, "compiler_fn", compiler)


def frame_being_compiled() -> int | None:
    return getattr(torch._guards.CompileContext.current_compile_id(), "frame_id", None)


def is_static(node: torch.fx.Node) -> bool:
    """Whether a graph's input is a buffer, or a tensor that the user has marked as one."""
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))
