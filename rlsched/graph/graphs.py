"""Reading a graph that torch.compile hands over: which arguments are what, and whether it can be recorded at all."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from rlsched.graph.check import FirstCall
from rlsched.graph.recording import is_plain, record
from rlsched.graph.tape import Tape, tensor_leaves

_HINT = "; call the model under torch.no_grad()"
NEEDS_TANGENTS = "forward-mode derivatives or a torch.func transform are on; call the uncompiled model for those"
# The position of `storage_offset` among the arguments. It counts from the start of a storage, and not of the tensor.
_ABSOLUTE_OFFSETS = {"as_strided": 3, "as_strided_": 3, "as_strided_copy": 3, "as_strided_scatter": 4}


class Graph:
    def __init__(self, module: torch.fx.GraphModule, examples: Sequence[Any]) -> None:
        self.module = module
        nodes = module.graph.find_nodes(op="placeholder")
        tensors = [n for n, example in enumerate(examples) if isinstance(example, torch.Tensor)]
        self.constants = {n for n in tensors if isinstance(examples[n], torch.nn.Parameter) or _is_static(nodes[n])}
        # A Python float that changes between calls arrives as a tensor.
        self.numbers = [n for n in tensors if nodes[n].users and all(user.target == "item" for user in nodes[n].users)]
        self.on_gpu = [n for n in tensors if examples[n].is_cuda]
        self._scalars = [n for n in range(len(examples)) if n not in tensors]
        self._symbolic = [n for n in tensors if free_symbols(nodes[n].meta.get("example_value", examples[n]))]
        self.weight_shapes = tuple(examples[n].shape for n in sorted(self.constants))
        self.refusal = self._refusal(examples, {user for n in self.numbers for user in nodes[n].users})

    def key(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """All that may differ between two calls, other than the tensors' values and addresses."""
        shapes = [(arguments[n].shape, arguments[n].stride()) for n in self._symbolic]
        return *[arguments[n] for n in self._scalars], *[repr(arguments[n].item()) for n in self.numbers], *shapes

    def record(self, arguments: Sequence[Any], first: FirstCall) -> tuple[Any, Tape | str]:
        names = [str(node.target).split(".") for node in self.module.graph.nodes if node.op == "get_attr"]
        own = [functools.reduce(getattr, name, self.module) for name in names]
        attributes = [*tensor_leaves(own), *self.module.parameters(), *self.module.buffers()]
        return record(self.module.forward, arguments, attributes, self.constants, self.numbers, first)

    def _refusal(self, examples: Sequence[Any], numbers: set[torch.fx.Node]) -> str | None:
        if torch._C._is_any_autocast_enabled():
            return "autocast is on, and kernels compute in float32; turn it off"
        if not all(is_plain(x) if isinstance(x, torch.Tensor) else isinstance(x, int | torch.SymInt) for x in examples):
            return "an input is not a plain strided tensor"
        given = {id(node.meta.get("example_value")) for node in self.module.graph.nodes if node.op == "placeholder"}
        for node in (node for node in self.module.graph.nodes if node.op.startswith("call") and node not in numbers):
            name = getattr(node.target, "__name__", str(node.target))
            made = [
                x
                for x in tree_leaves(node.meta.get("example_value"))
                if isinstance(x, torch.Tensor | torch.SymInt) and id(x) not in given
            ]
            if any(isinstance(x, torch.Tensor) and x.requires_grad and (x.grad_fn or x._base is None) for x in made):
                return "gradients are needed" + _HINT
            if isinstance(node.target, torch._ops.HigherOrderOperator) or "stream" in name or "event" in name:
                return f"it uses {name}"
            if "_dual" in name or "_jvp_" in name:
                return NEEDS_TANGENTS
            place = _ABSOLUTE_OFFSETS.get(name.partition(".")[0], len(node.args))
            if any(own is not None for own in (*node.args[place : place + 1], node.kwargs.get("storage_offset"))):
                return (
                    f"{name} has a storage_offset, which depends on where its input lies; slice the input in its place"
                )
            if any(map(free_unbacked_symbols, made)):
                return f"a size in it depends on a tensor's values, at {name}"
        return None


def _is_static(node: torch.fx.Node) -> bool:
    """Buffers are, and tensors that the user has marked."""
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))
