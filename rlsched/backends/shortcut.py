"""A quick way to call a CPU kernel on torch tensors like those of a call that has just passed every check.

Loops and lists over the arguments would cost as much as all the rest, so the function is written out for their number.
"""

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

from rlsched.backends import cpu
from rlsched.backends.arrays import TorchArrays

# Takes a call's arguments. Gives the outputs, or None if the arguments need the full checks.
Shortcut = Callable[..., Sequence[Any] | None]


def shortcut(
    executable: cpu.Executable,
    arrays: TorchArrays,
    inputs: Sequence[Any],
    arity: int,
    constants: tuple[int, ...],
    unchanged: Mapping[int, Callable[[Any], bool]],
    is_current: Callable[[], bool] | None,
) -> Shortcut:
    """It keeps the present folded buffers, which nothing writes to again, so that calls need no lock.

    `unchanged` has a test for each input that they were made from, and `is_current` one for the Modules.
    """
    buffers, folded = executable.folded
    names: dict[str, Any] = {
        "alike": arrays.likeness(inputs),
        "forward_ad": arrays.torch.autograd.forward_ad,
        "is_current": is_current,
        "address": arrays.address,
        "run": executable.entry,
        "scratch": executable.scratch,
        "pack": struct.Struct(f"{len(inputs) + len(arrays.makers) + len(folded) + 1}Q").pack,
        "alive": (executable, buffers),
    }
    names |= {f"x{n}": inputs[n] for n in range(arity, len(inputs))}
    names |= {f"make{n}": make for n, make in enumerate(arrays.makers)}
    names |= {f"folded{n}": address for n, address in enumerate(folded)}
    names |= {f"unchanged{n}": test for n, test in unchanged.items()}
    counts = arity, len(inputs), len(arrays.makers), len(folded)
    exec(_code(*counts, constants, tuple(unchanged), is_current is not None), names)
    return names.pop("call")


@functools.cache
def _code(
    arity: int,
    inputs: int,
    outputs: int,
    folded: int,
    constants: tuple[int, ...],
    watched: tuple[int, ...],
    has_modules: bool,
) -> CodeType:
    def each(form: str, count: int) -> str:
        return "".join(form.format(n=n) for n in range(count))

    tests = ["forward_ad._current_level < 0", *["is_current()"] * has_modules, f"alike({each('x{n}, ', inputs)})"]
    # data_ptr() is quicker, but would clear the mark by which this kernel or another watches a constant.
    tests += [f"(at{n} := {f'address(x{n})' if n in constants else f'x{n}.data_ptr()'})" for n in range(inputs)]
    tests += [f"unchanged{n}(x{n})" for n in watched]
    frame = each("at{n}, ", inputs) + each("(y{n} := make{n}()).data_ptr(), ", outputs) + each("folded{n}, ", folded)
    lines = [
        f"def call({each('x{n}, ', arity)}):",
        f"    if {' and '.join(tests)}:",
        f"        run(pack({frame}scratch()))",
        f"        return {each('y{n}, ', outputs)}",
    ]
    return compile("\n".join(lines), "<rlsched shortcut>", "exec")
