"""Reading a graph that torch.compile hands over: which arguments are what, and what its tape is."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from rlsched.errors import Error
from rlsched.frontend import internals
from rlsched.frontend.capture import Capture
from rlsched.frontend.internals import tree_leaves, tree_map_only
from rlsched.frontend.symbolic import Symbols
from rlsched.frontend.tape import Tape, is_plain
from rlsched.graph.variation import Call, Domain, Variation
from rlsched.ir.sizes import Undecided
from rlsched.runtime.weights import byte_range

_HINT = "; call the model under torch.no_grad()"
NEEDS_TANGENTS = "forward-mode derivatives or a torch.func transform are on; call the uncompiled model for those"
# The position of `storage_offset` among the arguments. It counts from the start of a storage, and not of the tensor.
_ABSOLUTE_OFFSETS = {"as_strided": 3, "as_strided_": 3, "as_strided_copy": 3, "as_strided_scatter": 4}


class _ToTheEnd(torch.fx.Interpreter):
    """It raises only after the last node, as some undo what others did: they leave autocast or inference mode."""

    def run(self, *args: Any, **options: Any) -> Any:
        self._errors: list[Exception] = []
        result = super().run(*args, **options)
        if self._errors:
            raise self._errors[0]
        return result

    def run_node(self, node: torch.fx.Node) -> Any:
        try:
            return super().run_node(node)
        except Exception as error:
            self._errors.append(error)
            return None


class Graph:
    """Its arguments are torch.compile's, and after those the tensors that any subclass among them wraps."""

    def __init__(self, module: torch.fx.GraphModule, examples: Sequence[Any]) -> None:
        self.module, self._arity = module, len(examples)
        self.packs_int4 = True  # until a weight has outgrown four bits
        nodes = module.graph.find_nodes(op="placeholder")
        # Where each wrapped tensor is: the position of its wrapper, and an attribute of that.
        self._wrappers, self._attributes = list[int](), list[str]()
        examples, values = list(examples), [own.meta.get("example_value") for own in nodes]
        is_constant = [
            isinstance(x, torch.nn.Parameter) or internals.is_static(own)
            for x, own in zip(examples, nodes, strict=True)
        ]
        for n, example in enumerate(examples):
            for name in example.__tensor_flatten__()[0] if internals.is_wrapper(example) else ():
                self._wrappers.append(n)
                self._attributes.append(name)
                examples.append(getattr(example, name))
                values.append(getattr(values[n], name, None))
                is_constant.append(is_constant[n])
        wrappers = set(self._wrappers)
        self._tensors = [n for n, x in enumerate(examples) if isinstance(x, torch.Tensor) and n not in wrappers]
        self.constants = {n for n in self._tensors if is_constant[n]}
        # A Python float that changes between calls arrives as a tensor.
        self.numbers = [
            n for n, own in enumerate(nodes) if n in self._tensors and {user.target for user in own.users} == {"item"}
        ]
        self.on_gpu = [n for n in self._tensors if examples[n].is_cuda]
        self._scalars = [n for n, example in enumerate(examples) if not isinstance(example, torch.Tensor)]
        self.weight_shapes = tuple(examples[n].shape for n in sorted(self.constants))
        self.refusal = self._refusal(examples, {user for n in self.numbers for user in nodes[n].users})
        values = [example if value is None else value for example, value in zip(examples, values, strict=True)]
        read = [] if self.refusal else [*self._tensors, *(n for n in self._scalars if nodes[n].users)]
        self.variation = Variation(module, {n: values[n] for n in read if free_symbols(values[n])})
        self._integers = [n for n in read if n in self._scalars and not free_symbols(values[n])]
        # Whether all its calls are alike.
        self.is_fixed = not (self.variation.reads_anything or self._integers or self.numbers)

    def unwrapped(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """From torch.compile's arguments."""
        if not self._wrappers:
            return arguments
        found = list(arguments)
        # The iterator is lazy, so it finds a wrapper that is itself wrapped, and has just been added.
        found.extend(map(getattr, map(found.__getitem__, self._wrappers), self._attributes))
        return found

    def in_pytorch(self, *arguments: Any) -> Any:
        return self.module.forward(*arguments[: self._arity])

    def call(self, arguments: Sequence[Any]) -> Call:
        numbers = [
            arguments[n].item().hex() if arguments[n].is_floating_point() else arguments[n].item() for n in self.numbers
        ]
        return self.variation.call(arguments, (*[arguments[n] for n in self._integers], *numbers))

    def tape(
        self, arguments: Sequence[Any], call: Call, earlier: Sequence[Domain], is_fixed: bool = False
    ) -> tuple[Domain, Tape | str]:
        """For ranges of sizes around the call's, or else the reason that it has none. Nothing is computed or changed.

        A size stays as it is if the traced code asks for its value. All do if the graph cannot be traced otherwise.
        A range goes no further at either end than the traced code allows.
        """
        fixed, ends = dict(enumerate(call.values)) if is_fixed else {}, dict[int, tuple[int, int]]()
        while sizes := (domain := self.variation.domain(call, fixed, ends, earlier)).bound(call):
            symbols = Symbols(sizes)
            try:
                tape = self._traced(arguments, symbols, self.variation.layouts(domain))
            except Undecided as error:
                tape = str(error)
            if narrowed := symbols.narrowed(conditions := symbols.conditions()):
                ends |= {symbol.number: own for symbol, own in narrowed.items()}
                continue
            if not (equal := symbols.equalities() or dict.fromkeys(sizes if isinstance(tape, str) else ())):
                return domain._replace(conditions=conditions), tape
            fixed |= {symbol.number: sizes[symbol] if size is None else size for symbol, size in equal.items()}
        return domain, self._traced(arguments, None, {})

    def _traced(self, arguments: Sequence[Any], symbols: Symbols | None, layouts: dict[int, Any]) -> Tape | str:
        capture = Capture(len(arguments), self.packs_int4, symbols)
        numbers = {n: arguments[n].item() for n in self.numbers}
        tape, given = capture.tape, list(arguments)
        wrapped = [n for n in self._tensors if n >= self._arity]
        if len({id(arguments[n]) for n in wrapped}) < len(wrapped):
            return "two tensor subclasses among its inputs wrap the same tensor"
        try:
            with capture.prepared(), symbols.fake_mode() if symbols else internals.FakeTensorMode():
                for n in self._tensors:
                    given[n] = capture.input(n, arguments[n], n in self.constants, layouts.get(n))
                for n in layouts.keys() & self._scalars if symbols else ():
                    given[n] = symbols and symbols.for_torch(layouts[n])
                capture.stand_ins |= {id(arguments[n]): given[n] for n in wrapped}
                capture.numbers |= {tape.inputs[n]: number for n, number in numbers.items()}
                with capture:
                    result = _ToTheEnd(self.module).run(*given[: self._arity])
                tape.outputs = capture.sized(tree_map_only(torch.Tensor, capture.ref, list(result)))
        except Error as error:
            return str(error).partition(";")[0]
        except Exception as error:
            return f"it cannot be traced with fake tensors ({type(error).__name__}: {error})".replace(";", ",")
        written, inputs = {op.reads[n].value for op in tape.ops for n in op.overwritten}, [*arguments, *tape.captured]
        tape.written = [position for position, value in tape.inputs.items() if value in written]
        spans = {value: byte_range(inputs[position]) for position, value in tape.inputs.items() if written}
        for start, end in map(spans.__getitem__, written):
            for value, (low, high) in spans.items():
                value.is_constant &= not (low < end and start < high)
        return tape

    def _refusal(self, examples: Sequence[Any], numbers: set[torch.fx.Node]) -> str | None:
        are_plain = all(is_plain(examples[n]) and not examples[n].is_meta for n in self._tensors)
        if not (are_plain and all(isinstance(examples[n], int | torch.SymInt) for n in self._scalars)):
            return "an input is not a plain strided tensor"
        given = {id(node.meta.get("example_value")) for node in self.module.graph.nodes if node.op == "placeholder"}
        for node in (node for node in self.module.graph.nodes if node.op.startswith("call") and node not in numbers):
            name = getattr(node.target, "__name__", str(node.target))
            made = [
                x
                for x in tree_leaves(node.meta.get("example_value"))
                if isinstance(x, torch.Tensor | torch.SymInt) and id(x) not in given
            ]
            if any(
                isinstance(x, torch.Tensor) and x.requires_grad and (x.grad_fn or internals.base_of(x) is None)
                for x in made
            ):
                return "gradients are needed" + _HINT
            if isinstance(node.target, internals.HigherOrderOperator) or "stream" in name or "event" in name:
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
