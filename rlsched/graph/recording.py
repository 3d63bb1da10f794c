"""Recording: run a graph once in PyTorch, on its real inputs, and write down the operators that it calls.

Below autograd they arrive whole, as `linear` and not its pieces, and no fake tensor has to guess a stride.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from rlsched.graph.check import FirstCall
from rlsched.graph.tape import Op, Ref, Tape, Value, span, tensor_leaves
from rlsched.runtime.weights import byte_range


def record(
    graph: Callable[..., Any],
    arguments: Sequence[Any],
    attributes: Sequence[torch.Tensor],
    constants: Collection[int],
    numbers: Collection[int],
    first: FirstCall,
) -> tuple[Any, Tape | str]:
    """The graph's result, and its tape or the reason that it has none.

    `attributes` are the graph's own tensors. `constants` and `numbers` are positions among the arguments: of
    weights, and of tensors that stand for a Python number, whose value the tape may depend on. `first` is given
    what the check of the whole graph needs.
    """
    recorder, given = _Recorder(arguments, first), list(arguments)
    for position, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor):
            # Arguments that share a storage now may not at the next call, so each gets one of its own on that memory.
            if StorageWeakRef(argument.untyped_storage()) in recorder.memories:
                with torch.cuda.device_of(argument):  # DLPack exports only from the current device.
                    given[position] = torch.from_dlpack(argument.detach())
            recorder.add_input(position, given[position], position in constants)
    for attribute in attributes:
        recorder.capture(attribute)
    recorder.numbers = {recorder.tape.inputs[position] for position in numbers}
    modes = _modes()
    with torch._C._AutoDispatchBelowADInplaceOrView(), recorder:
        result = graph(*given)
    tape = recorder.tape
    inputs = [*arguments, *tape.captured]
    tape.written = [position for position, value in tape.inputs.items() if value.escapes]
    spans = {value: byte_range(inputs[position]) for position, value in tape.inputs.items()}
    for position in tape.written:
        start, end = spans[tape.inputs[position]]
        for value, (low, high) in spans.items():
            value.is_constant &= not (low < end and start < high)
        if not inputs[position].is_inference():
            torch.autograd.graph.increment_version(inputs[position])  # Writes are not counted below autograd.
    tape.outputs = tree_map_only(torch.Tensor, recorder.ref, list(result))
    if modes != _modes():
        recorder.refuse("it turns gradients or autocast on or off")
    return result, recorder.refusal or tape


def _modes() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch._C._is_any_autocast_enabled()


@dataclass
class _Memory:
    """A storage, and the value that it now holds from element `start` on."""

    value: Value
    start: int
    input: torch.Tensor | None = None  # as the caller gave it


class _Recorder(TorchDispatchMode):
    """It never raises: after a refusal the graph goes on unrecorded, so that the call still has its result."""

    def __init__(self, arguments: Sequence[Any], first: FirstCall) -> None:
        super().__init__()
        self.tape, self.refusal, self._arguments, self._first = Tape(), "", arguments, first
        self.numbers: set[Value] = set()
        # A weak reference lets the data go, and keeps another storage from taking the address.
        self.memories: dict[StorageWeakRef, _Memory] = {}

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def add_input(self, position: int, tensor: torch.Tensor, is_constant: bool) -> None:
        value = Value(tensor.dtype, tensor.device, span(tensor.shape, tensor.stride()), is_constant)
        self.tape.inputs[position] = value
        given = self._arguments[position] if position < len(self._arguments) else tensor
        self.memories[StorageWeakRef(tensor.untyped_storage())] = _Memory(value, int(tensor.storage_offset()), given)

    def capture(self, tensor: torch.Tensor) -> None:
        if not self._memory(tensor):
            self.add_input(len(self._arguments) + len(self.tape.captured), tensor, True)
            self.tape.captured.append(tensor)

    def _memory(self, tensor: torch.Tensor) -> _Memory | None:
        return self.memories.get(StorageWeakRef(tensor.untyped_storage())) if is_plain(tensor) else None

    def ref(self, tensor: torch.Tensor) -> Ref | None:
        if memory := self._memory(tensor):
            offset = int(tensor.storage_offset()) - memory.start if tensor.numel() else 0
            ref = Ref(memory.value, tuple(tensor.shape), tensor.stride(), offset)
            if tensor.dtype == ref.value.dtype and 0 <= offset <= ref.value.size - span(ref.shape, ref.strides):
                return ref
        self.refuse("it uses a tensor that is not a plain strided view of an input or a result")
        return None

    def _output(self, tensor: torch.Tensor) -> Ref | None:
        if self._memory(tensor) or not is_plain(tensor):
            return None
        storage, start = tensor.untyped_storage(), int(tensor.storage_offset())
        value = Value(tensor.dtype, tensor.device, storage.nbytes() // tensor.element_size() - start)
        self.memories[StorageWeakRef(storage)] = _Memory(value, start)
        return self.ref(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.refusal:
            return func(*args, **kwargs)
        if func is torch.ops.aten.lift_fresh.default:  # A torch.tensor(...) in the graph.
            self.capture(literal := args[0].clone())
            func, args = torch.ops.aten.clone.default, (literal,)
        name = func.overloadpacket.__name__ if func.namespace == "aten" else func.name()
        op_args, op_kwargs = tree_map_only(torch.Tensor, self.ref, (list(args), kwargs))
        op = Op(name, func, op_args, op_kwargs, [])
        written = [(tensor, self._memory(tensor), self.ref(tensor)) for tensor in _written(func, args, kwargs)]
        for _, memory, _ in written:
            if memory and memory.input is not None:
                self._first.before_write(memory.input)
        op.is_pure = func.namespace == "aten" and not _is_random(op)
        result = func(*args, **kwargs) if op.is_pure or self.refusal else self._run_once(op, args, kwargs)
        if not self.refusal:
            self._add(op, written, result)
        return result

    def _run_once(self, op: Op, args: Any, kwargs: Any) -> Any:
        tensors, targets = (
            tensor_leaves((args, kwargs)),
            set(map(id, _written(op.function, args, kwargs))),
        )
        written = [n for n, tensor in enumerate(tensors) if id(tensor) in targets]
        inputs = set(self.tape.inputs.values())
        computed = [n for n, ref in enumerate(op.reads) if ref.value not in inputs and n not in written]
        return self._first.run_once(op, args, kwargs, computed, written)

    def _add(self, op: Op, written: list[tuple[Any, Any, Any]], result: Any) -> None:
        func = op.function
        if isinstance(result, int | float | complex):
            if not all(ref.value in self.numbers for ref in op.reads):
                self.refuse("it reads a tensor's values in Python")
            return
        if torch.Tag.inplace_view in func.tags:
            if op.name.startswith(("resize", "set_")) or any(memory.input is not None for _, memory, _ in written):
                self.refuse(f"it changes a tensor's shape or storage in place, with {op.name}")
            return
        if any(tuple(tensor.shape) != ref.shape for tensor, _, ref in written):
            return self.refuse(f"it resizes the result of {op.name}")
        tensors = tensor_leaves(result)
        op.outputs = [self._output(tensor) for tensor in tensors]
        match written:
            case [] if tensors and not op.results and func.namespace == "aten":
                viewed = {ref.value for ref in map(self.ref, tensors) if ref}
                if not op.name.endswith("_as") and any(r.value not in viewed and r.size == 1 for r in op.reads):
                    self.refuse(f"{op.name} takes a position from a tensor's values; pass a Python number")
                return  # Only views.
            case [(tensor, memory, ref)] if (
                result is tensor
                and op.args[:1] == [ref]
                and ref.is_whole
                and memory.input is None
                and not ref.value.escapes
            ):
                memory.value = replace(ref.value)
                op.in_place, op.outputs = True, [replace(ref, value=memory.value)]
            case [_, *_]:
                op.is_barrier, op.is_pure = True, False
                for _, _, ref in written:
                    ref.value.escapes, ref.value.is_constant = True, False
        self.tape.ops.append(op)


def is_plain(tensor: torch.Tensor) -> bool:
    odd = tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_neg() or tensor.is_conj()
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not odd


def _named(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs


def _written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    given = _named(func, args, kwargs)
    names = [own.name for own in func._schema.arguments if own.alias_info and own.alias_info.is_write]
    # The norms update their statistics without saying so in their schemas.
    if given.get("training") or given.get("use_input_stats") or "_stats" in func._schema.name:
        names += ["running_mean", "running_var"]
    return tensor_leaves([given.get(name) for name in dict.fromkeys(names)])


def _is_random(op: Op) -> bool:
    if op.name == "scaled_dot_product_attention":
        return bool(_named(op.function, op.args, op.kwargs).get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in op.function.tags
