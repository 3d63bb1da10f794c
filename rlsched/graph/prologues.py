"""Prologues: the ops that convert, dequantise or repeat a product's operand. They run inside the product's own kernel.

Folded or run by themselves, they would store the operand at its full width.
"""

from collections import Counter
from collections.abc import Collection, Iterator

from rlsched.frontend import aten
from rlsched.frontend.tape import Op, Tape, Value
from rlsched.ir.sizes import most


def prologues(tape: Tape, constants: Collection[Value]) -> Iterator[tuple[Op, list[Op]]]:
    """Each op that has one, once for each such operand."""
    uses = Counter(ref.value for op in tape.ops for ref in op.reads)
    makers: dict[Value, Op] = {}  # of the values that one elementwise op makes for one reader
    for op in tape.ops:
        if op.name in (*aten.PRODUCTS, "embedding") and op.results and op.results[0].value not in constants:
            for ref in op.reads:
                if ref.value in makers and (chain := _chain(ref.value, makers, constants)):
                    yield op, chain
        is_elementwise = op.name == "copy" or op.name.removesuffix("_") in aten.ELEMENTWISE
        if op.overwritten:  # Nothing moves across it.
            makers.clear()
        elif is_elementwise and op.reads:
            makers |= {ref.value: op for ref in op.results if uses[ref.value] == 1 and not ref.value.escapes}


def _chain(operand: Value, makers: dict[Value, Op], constants: Collection[Value]) -> list[Op]:
    """The ops from the narrow integers, or from the weight in another dtype, that the operand comes from."""
    if makers[operand].repeats and operand not in constants:
        return [makers[operand]]
    chain, source = list[Op](), operand
    while source in makers and not _is_quantised(source):
        chain.append(op := makers[source])
        source, *parameters = sorted((ref.value for ref in op.reads), key=lambda value: -most(value.size))
        chain += [makers[own] for own in parameters if own in makers and makers[own].name == "copy"]
    is_converted = operand in constants and source.dtype.is_floating_point and source.dtype != operand.dtype
    return chain if source.size == operand.size and (_is_quantised(source) or is_converted) else []


def _is_quantised(value: Value) -> bool:
    return aten.is_quantised(value.dtype)
