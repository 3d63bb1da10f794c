"""`trace`: the workload that a PyTorch function computes."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rlsched.errors import Error
from rlsched.frontend.dims import shapes_of
from rlsched.frontend.state import Snapshot
from rlsched.frontend.structure import describe, pack
from rlsched.frontend.symbolic import Symbols
from rlsched.frontend.tape import dense_strides
from rlsched.frontend.tracer import Guard, Tracer
from rlsched.ir.expr import as_expr
from rlsched.ir.sizes import symbols_in, varies
from rlsched.ir.workload import Overwritten, Workload
from rlsched.ops.builder import View


@dataclass(frozen=True, eq=False)
class Traced:
    """A traced function. The workload's inputs are the examples, then `bound`: the live tensors that it captured."""

    workload: Workload
    bound: tuple[torch.Tensor, ...]
    structure: Any

    def pack(self, outputs: Sequence[Any]) -> Any:
        """Arrange the workload's outputs as the function returns them."""
        return pack(self.structure, outputs)


def trace(
    fn: Callable[..., Any],
    example_inputs: Sequence[torch.Tensor],
    constants: Iterable[int] = (),
    dynamic_shapes: Any = None,
) -> Traced:
    """The workload that `fn` computes for inputs with the examples' shapes and dtypes. No value is read.

    `dynamic_shapes` names the sizes that vary, as for torch.export.
    """
    examples = [example_inputs] if isinstance(example_inputs, torch.Tensor) else example_inputs
    if not callable(fn):
        raise Error(f"cannot trace a {type(fn).__name__}; give a function or a torch.nn.Module")
    if not isinstance(examples, Sequence):
        raise Error(f"the example inputs are a {type(examples).__name__}; give a tuple of tensors")
    chosen = list(constants)
    if any(type(position) is not int or not 0 <= position < len(examples) for position in chosen):
        raise Error(f"constants={chosen} must be positions of example inputs, from 0 to {len(examples) - 1}")
    return trace_at(fn, examples, chosen, () if dynamic_shapes is None else shapes_of(examples, dynamic_shapes))


def trace_at(
    fn: Callable[..., Any],
    examples: Sequence[torch.Tensor],
    constants: Sequence[int],
    shapes: Sequence[tuple[int, ...]],
) -> Traced:
    """Those of the `shapes` that vary take the place of the examples' own."""
    name = getattr(fn, "__name__", type(fn).__name__)
    varying = {n: shape for n, shape in enumerate(shapes) if varies(*shape)}
    for n in varying.keys() & constants:
        raise Error(f"input {n} has a size that varies, so it is no constant; leave it out of constants=")
    found = symbols_in(as_expr(size) for shape in varying.values() for size in shape)
    symbols = Symbols({own: max(2, (own.lo + own.hi) // 2) for own in found}) if found else None
    tracer, layouts = Tracer(len(examples), symbols), {n: (own, dense_strides(own)) for n, own in varying.items()}
    outputs: list[View] = []

    def position(result: object) -> int:
        if not isinstance(result, torch.Tensor):
            raise Error(f"{name} returns {type(result).__name__}; return tensors, alone or in tuples, lists or dicts")
        outputs.append(tracer.output(result))
        return len(outputs) - 1

    with (
        contextlib.closing(tracer),
        tracer.prepared(),
        _autocast_for(examples),
        symbols.fake_mode() if symbols else contextlib.nullcontext(),
    ):
        inputs = [tracer.input(n, example, n in constants, layouts.get(n)) for n, example in enumerate(examples)]
        try:
            with Snapshot(fn) as state:
                with Guard(tracer), tracer:
                    result = fn(*inputs)
                structure = describe(result, position)
                tracer.refuse_state(state)
        except Error:
            raise
        except Exception as error:
            listed = ", ".join(str(varying.get(n, tuple(example.shape))) for n, example in enumerate(examples))
            raise Error(
                f"{name} fails on inputs of shape {listed}: {type(error).__name__}: {error}; "
                "check that it runs on the example inputs"
            ) from error
        finally:
            if symbols:  # It may be the cause of any other error.
                symbols.require_whole_ranges()
    builder = tracer.builder
    if not (outputs or builder.updated):
        raise Error(f"{name} returns no tensor; return what it computes")
    if (flags := builder.flags()) or builder.updated:
        structure = {"result": structure, **{kind: len(outputs) + n for n, kind in enumerate(flags)}}
    try:
        return Traced(builder.workload([*outputs, *flags.values()], name), tuple(tracer.tape.captured), structure)
    except Overwritten as error:
        raise tracer.in_place(error.position) from None


def _autocast_for(examples: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """The stand-ins are on the CPU, where a GPU's autocast would not reach them."""
    if not any(getattr(example, "is_cuda", False) for example in examples):
        return contextlib.nullcontext()
    return torch.autocast("cpu", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda"))
