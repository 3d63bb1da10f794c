"""The front end: run a PyTorch function on stand-ins, and write down its functional graph of ATen operators as a tape.

PyTorch's functionalisation follows views and writes, so a write to an intermediate makes a new value. Only writes to
the inputs stay writes, in their order. An operator that has a rule stays whole, as `linear` and not its pieces. Any
other is decomposed, if that ends in operators with rules.

The stand-ins may be fake tensors, and their sizes symbolic. A tensor subclass runs its own code, on stand-ins for the
tensors that it wraps.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rlsched.errors import Error
from rlsched.frontend import aten, internals
from rlsched.frontend.decompositions import decomposition_of
from rlsched.frontend.effects import is_pure, written_positions
from rlsched.frontend.internals import tree_flatten, tree_map_only
from rlsched.frontend.symbolic import Symbols
from rlsched.frontend.tape import (
    PLAIN_TYPES,
    VIEW_SCATTERS,
    Op,
    Ref,
    Tape,
    Value,
    fits_int4,
    is_plain,
    name_of,
    span,
    tensor_leaves,
)
from rlsched.ir.sizes import Undecided, varies

_ATEN = torch.ops.aten
# These are views, though their schemas do not say so.
_VIEWS = {
    _ATEN._unsafe_view.default: _ATEN.view.default,
    _ATEN.unsafe_split.Tensor: _ATEN.split.Tensor,
    _ATEN.unsafe_split_with_sizes.default: _ATEN.split_with_sizes.default,
}
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Layout = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides
_STATELESS = ("aten", "torchao")  # libraries of operators
_REF = "_rlsched_ref"  # an attribute of each plain stand-in
READS_VALUES = (
    "the function reads a tensor's values in Python ({}), so its control flow or sizes depend on the data; "
    "use torch.where, or pass a Python number"
)


class _IsAView(Error):
    """An operator has returned a view of an argument, though its schema does not say so."""


class Capture(internals.DispatchMode):
    """Make the inputs and read the results inside `prepared()`, and call the function inside the mode itself too.

    The tensors that the function captures become the inputs after the first `arity`. If it `is_strict`, an operator
    that cannot be expressed by rules is an error. `numbers` has the 0-d inputs whose values Python may read. With
    `symbols`, the stand-ins are that object's fake tensors.
    """

    is_strict = False

    def __init__(self, arity: int, finds_int4: bool = True, symbols: Symbols | None = None) -> None:
        super().__init__()
        self._finds_int4, self.symbols = finds_int4, symbols
        self.tape, self.numbers, self._arity = Tape(), dict[Value, Any](), arity
        self.stand_ins: dict[int, Tensor] = {}  # by the ids of real tensors
        self._inputs: set[Value] = set()
        self._decomposing: list[Any] = []
        self._below, self._has_written = _Below(self._record), False

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), internals.below_autograd(), internals.functionalizing(False):
            yield

    def input(self, position: int, tensor: Tensor, is_constant: bool, layout: Layout | None = None) -> Tensor:
        """A functional stand-in. `layout` has its shape and strides, if those vary."""
        if layout and self.symbols:
            shape, strides = ([self.symbols.for_torch(size) for size in own] for own in layout)
            plain = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=self._device_for(tensor))
        else:
            layout = tuple((plain := self._like(tensor)).shape), plain.stride()
        is_constant = is_constant and not varies(*layout[0], *layout[1])
        value = Value(plain.dtype, plain.device, span(*layout), is_constant)
        if self._finds_int4 and is_constant and plain.dtype == torch.int8 and plain.dim() > 1 and plain.numel():
            with internals.outside_modes(), internals.without_function_modes():
                value.is_int4 = not (tensor.is_meta or isinstance(tensor, internals.FakeTensor)) and fits_int4(tensor)
                value.is_int4 = value.is_int4 and bool(tensor.any())  # Zeros may stand for values that are yet to come.
        setattr(plain, _REF, Ref(value, *layout))
        self.tape.inputs[position] = value
        self._inputs.add(value)
        return self._given_out(internals.functional(plain))

    def ref(self, tensor: Tensor) -> Ref:
        """What a stand-in, or a tensor that the function captured, holds now."""
        return getattr(self._plain(self._functional(tensor)), _REF)

    def _like(self, tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    def _device_for(self, tensor: Tensor) -> Any:
        return tensor.device

    def sized(self, tree: Any) -> Any:
        """With the IR's sizes in place of PyTorch's symbolic numbers."""
        return tree_map_only(_SYMBOLIC, self.symbols.from_torch, tree) if self.symbols else tree

    def _layout(self, tensor: Tensor) -> Layout:
        if not self.symbols:
            return tuple(tensor.shape), tensor.stride()
        return tuple(map(self.symbols.from_torch, tensor.shape)), tuple(map(self.symbols.from_torch, tensor.stride()))

    def _whole(self, tensor: Tensor) -> Ref:
        shape, strides = self._layout(tensor)
        return Ref(Value(tensor.dtype, tensor.device, math.prod(shape)), shape, strides)

    def _new_value(self, tensor: Tensor) -> Ref:
        setattr(tensor, _REF, ref := self._whole(tensor))
        return ref

    def _given_out(self, tensor: Tensor) -> Tensor:
        """Each stand-in passes through here on its way to the function."""
        return tensor

    def _functional(self, tensor: Tensor) -> Tensor:
        if internals.is_functional(tensor):
            return tensor
        if id(tensor) not in self.stand_ins:
            if not (self.is_strict or is_plain(tensor)):
                raise Error("a tensor is sparse, nested or of a subclass that cannot be traced; give a dense tensor")
            self.stand_ins[id(tensor)] = self.input(self._arity + len(self.tape.captured), tensor, True)
            self.tape.captured.append(tensor)
        return self.stand_ins[id(tensor)]

    def _plain(self, tensor: Tensor) -> Tensor:
        if self._has_written:
            with self._below:
                internals.brought_up_to_date(tensor)
        return internals.unwrapped(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim":  # A fake tensor is asked for its device.
            return func(*args)
        if any(kind not in PLAIN_TYPES for kind in types):
            return NotImplemented
        if func is _ATEN.lift_fresh.default and not internals.is_functional(args[0]):
            return self._literal(args[0])
        args, kwargs = tree_map_only(Tensor, self._functional, (args, kwargs or {}))
        is_whole = func.is_view or (aten.has_rule(func) and func is not _ATEN.einsum.default)
        if not is_whole and (composite := internals.composite(func)) and func.namespace == "aten":
            with torch.overrides.enable_reentrant_dispatch():  # Autocast is off inside a dispatch mode.
                if internals.autocasts_inside(func):
                    return self._inside(composite, args, kwargs)
        return self._apply(_VIEWS.get(func, func), args, kwargs)

    def _literal(self, tensor: Tensor) -> Tensor:
        """A `torch.tensor(...)` in the function. One number goes into the graph, and more are captured."""
        if _is_borrowed(tensor):
            return self._functional(tensor)
        if tensor.dim():
            return self._call(_ATEN.clone.default, [self._functional(tensor)], {})
        with internals.outside_modes():
            number = tensor.item()
        return self._call(_ATEN.full.default, [[], number], {"dtype": tensor.dtype, "device": tensor.device})

    def _apply(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func.namespace == "prims":  # Decompositions end in these, which ATen's operators define again.
            return self._inside(func.impl_aten, args, kwargs)
        if torch.Tag.data_dependent_output in func.tags or func is _ATEN.item.default:
            if len(args) > 1 or (value := self.ref(args[0]).value) not in self.numbers:
                raise Error(READS_VALUES.format("an if, a while or item()"))
            return self.numbers[value]
        if func.is_view or torch.Tag.inplace_view in func.tags or (func is _ATEN.einsum.default and len(args[1]) == 1):
            composite = internals.composite(func)
            return self._inside(composite, args, kwargs) if composite else self._view(func, args, kwargs)
        is_strict = self.is_strict or bool(self._decomposing)
        # A user's own operator may have state, so it is looked into only where there is no other way.
        if not aten.has_rule(func) and (is_strict or func.namespace in _STATELESS):
            recorded, decomposition = len(self.tape.ops), decomposition_of(func)
            # A write cannot be taken back, so it is not tried. `x &= y` is sure to be one plain operator.
            if (
                not decomposition
                and (is_strict or name_of(func).startswith("__"))
                and (own := internals.composite(func))
            ):
                return self._inside(own, args, kwargs)
            try:
                return self._decomposed(func, decomposition, args, kwargs)
            except Exception:
                if is_strict:
                    raise
                del self.tape.ops[recorded:]
        for tensor in tensor_leaves((args, kwargs)) if is_strict else ():
            aten.dtype_name(tensor.dtype)
        try:
            return self._call(func, args, kwargs)
        except _IsAView:
            if not (composite := internals.composite(func)):
                raise
            return self._inside(composite, args, kwargs)

    def _inside(self, definition: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self:
            return definition(*args, **kwargs)

    def _decomposed(self, func: Any, definition: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if definition and func not in self._decomposing:
            self._decomposing.append(func)
            try:
                if (result := self._inside(definition, args, kwargs)) is not NotImplemented:
                    return result
            finally:
                self._decomposing.pop()
        raise aten.unsupported(name_of(func))

    def _view(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is _ATEN.detach_.default:
            return args[0]
        if (name := name_of(func)).startswith(("resize", "set_")):
            raise aten.unsupported(name)
        if not func.is_view and self.ref(args[0]).value in self._inputs:
            raise Error(f"the function changes an input's shape in place, with {name}; use the out-of-place form")
        with internals.functionalizing(True), self._below:
            return tree_map_only(Tensor, self._given_out, func(*args, **kwargs))

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is _ATEN.cat.default:  # An empty cache is joined to the first keys.
            dtypes = {part.dtype for part in args[0] if part.numel()}
            args = [[part for part in args[0] if part.numel() or part.dtype not in dtypes], *args[1:]]
        given = tensor_leaves((args, kwargs))
        op, result, written = self._run(func, *tree_map_only(Tensor, self._plain, (list(args), kwargs)))
        for n in op.written:
            self._has_written = True
            with self._below:
                internals.overwrite(given[n], written[n])
        targets = {id(plain): given[n] for n, plain in written.items()}

        def returned(plain: Tensor) -> Tensor:
            return targets[id(plain)] if id(plain) in targets else self._given_out(internals.functional(plain))

        return tree_map_only(Tensor, returned, result)

    def _record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """What functionalisation asks for: a view, or the operator that puts a view's new values back."""
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if name_of(func) in VIEW_SCATTERS:
            return self._run(func, list(args), kwargs)[1]
        if not func.is_view:  # PyTorch's inverses of these views are not exact.
            raise Error("the function writes through a view from expand, unfold or as_strided; clone() the view first")
        base, result = getattr(args[0], _REF), func(*args, **kwargs)
        for view in tensor_leaves(result):
            shape, strides = self._layout(view)
            start, origin = self.sized((view.storage_offset(), args[0].storage_offset()))
            ref = Ref(base.value, shape, strides, base.offset + start - origin if all(shape) else 0)
            if not (
                is_plain(view) and view.dtype == base.value.dtype and _is_inside(ref, "strided" not in name_of(func))
            ):
                raise aten.unsupported(f"{name_of(func)} ({func})")
            setattr(view, _REF, ref)
        return result

    def _run(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> tuple[Op, Any, dict[int, Tensor]]:
        """On plain stand-ins. Also returns those that were written, by their positions among the tensors."""
        refs, named = self.sized(tree_map_only(Tensor, lambda plain: getattr(plain, _REF), (args, kwargs)))
        op = Op(name_of(func), func, refs, named, [])
        op.is_pure, positions = is_pure(func, args, kwargs), written_positions(func, args, kwargs)
        op.overwritten = [n for n in positions if op.reads[n].value in self._inputs]
        op.written = [n for n in positions if n not in op.overwritten]
        leaves, spec = tree_flatten((args, kwargs))
        places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        for n in op.written:
            leaves[places[n]] = leaves[places[n]].clone()
        written = {n: leaves[places[n]] for n in positions}
        args, kwargs = spec.unflatten(leaves)
        result = self._execute(op, args, kwargs, written)
        for n in op.overwritten:
            op.reads[n].value.is_constant = False
        self.tape.ops.append(op)
        return op, result, written

    def _execute(self, op: Op, args: list[Any], kwargs: dict[str, Any], written: dict[int, Tensor]) -> Any:
        """Run the operator, and give it its outputs."""
        result, given = op.function(*args, **kwargs), tensor_leaves((args, kwargs))
        if any(self._layout(written[n])[0] != op.reads[n].shape for n in op.overwritten):
            raise Error(f"{op.name} resizes an input; use the out-of-place form")
        if op.name == "batch_norm" and result.is_cpu:  # On fake tensors it keeps any strides, and on real ones not.
            result = result.contiguous(memory_format=internals.suggest_memory_format(given[0]))
        op.outputs = [self._new_value(written[n]) for n in op.written]

        def output(tensor: Tensor) -> Tensor:
            if any(tensor is own for own in written.values()):
                op.outputs.append(None)
                return tensor
            if not is_plain(tensor):
                raise aten.unsupported(op.name)
            if tensor.numel() and any(internals.shares_memory(tensor, own) for own in given):
                raise _IsAView(f"{op.name} returns a view that its schema does not declare; clone() it")
            tensor = tensor if self._whole(tensor).is_whole else tensor.clone()
            op.outputs.append(self._new_value(tensor))
            return tensor

        return tree_map_only(Tensor, output, result)


def _is_borrowed(tensor: Tensor) -> bool:
    """As from NumPy, where a write to it would last."""
    with internals.without_function_modes():
        return not tensor.untyped_storage().resizable()


def _is_inside(ref: Ref, is_trusted: bool) -> bool:
    """Only as_strided can leave its value, so any other view `is_trusted` where sizes that vary prevent a proof."""
    try:
        return 0 <= ref.offset <= ref.value.size - span(ref.shape, ref.strides)
    except Undecided:
        return is_trusted


class _Below(internals.DispatchMode):
    def __init__(self, record: Callable[..., Any]) -> None:
        super().__init__()
        self._record = record

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._record(func, args, kwargs or {})
