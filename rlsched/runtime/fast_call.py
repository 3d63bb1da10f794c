"""A quick way to call a kernel on torch tensors like those of a call that has just passed every check.

Loops and lists over the arguments would cost as much as all the rest, so the function is written out for their number.
"""

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any, cast

from rlsched.backends import Executable, cpu, cuda
from rlsched.runtime.arrays import TorchArrays, torch_allocator

# Takes a call's arguments. Gives the outputs, or None if the arguments need the full checks.
FastCall = Callable[..., Sequence[Any] | None]


def by_size(calls: Mapping[tuple[int, ...], FastCall], arity: int, dims: Sequence[tuple[int, int]]) -> FastCall:
    """Picks among the fast calls of a range, by the lengths of `dims`, each an argument and one of its dimensions."""
    arguments, lengths = "".join(f"x{n}, " for n in range(arity)), "".join(f"x{n}.shape[{dim}], " for n, dim in dims)
    lines = [
        f"def call({arguments}):",
        "    try:",
        f"        own = calls[{lengths}]",
        "    except (AttributeError, LookupError, TypeError):",
        "        return None",
        f"    return own({arguments})",
    ]
    exec("\n".join(lines), names := {"calls": calls})
    return cast(FastCall, names.pop("call"))


def fast_call(
    executable: Executable,
    arrays: TorchArrays,
    inputs: Sequence[Any],
    arity: int,
    constants: tuple[int, ...],
    unchanged: Mapping[int, Callable[[Any], bool]],
    is_current: Callable[[], bool] | None,
    sizes: Sequence[int],
) -> FastCall:
    """It keeps the present folded buffers, which nothing writes to again, so that calls need no lock.

    `unchanged` has a test for each input that they were made from, and `is_current` one for the Modules.
    """
    folded: Sequence[int] | None = None
    names: dict[str, Any] = {
        "alike": arrays.likeness(inputs),
        "has_tangents": arrays.internals.has_tangents,
        "dispatch_modes": arrays.internals.dispatch_modes,
        "is_current": is_current,
        "address": arrays.address,
    }
    if isinstance(executable, cpu.Executable):
        buffers, folded = executable.folded
        pack = struct.Struct(f"{len(inputs) + len(arrays.makers) + len(sizes) + len(folded) + 1}Q").pack
        names |= {"run": executable.entry, "scratch": executable.scratch, "pack": pack, "alive": (executable, buffers)}
        names |= {f"folded{n}": address for n, address in enumerate(folded)}
    elif isinstance(executable, cuda.Executable):
        names |= zip(("current_device", "current_stream", "is_capturing"), arrays.internals.cuda_state(), strict=True)
        names |= {
            "launch": executable.launcher(torch_allocator(arrays.device)),
            "device": arrays.device.index,
        }
    names |= {f"x{n}": inputs[n] for n in range(arity, len(inputs))}
    names |= {f"make{n}": make for n, make in enumerate(arrays.makers)}
    names |= {f"unchanged{n}": test for n, test in unchanged.items()}
    names |= {f"at{n}": arrays.address(inputs[n]) for n in unchanged}
    names |= {f"size{n}": size for n, size in enumerate(sizes)}
    counts = arity, len(inputs), len(arrays.makers), len(sizes), None if folded is None else len(folded)
    exec(_code(*counts, constants, tuple(unchanged), is_current is not None), names)
    return names.pop("call")


@functools.cache
def _code(
    arity: int,
    inputs: int,
    outputs: int,
    sizes: int,
    folded: int | None,
    constants: tuple[int, ...],
    watched: tuple[int, ...],
    has_modules: bool,
) -> CodeType:
    """`folded` is the number of a CPU kernel's folded buffers, and None on a GPU."""

    def each(form: str, count: int) -> str:
        return "".join(form.format(n=n) for n in range(count))

    tests = ["not has_tangents()", "not dispatch_modes()"]
    tests += [*["is_current()"] * has_modules, f"alike({each('x{n}, ', inputs)})"]
    for n in range(inputs):
        # data_ptr() is quicker, but would clear the mark by which another kernel watches a constant.
        address = f"address(x{n})" if n in constants else f"x{n}.data_ptr()"
        tests.append(f"unchanged{n}(x{n})" if n in watched else f"(at{n} := {address})")
    frame = each("at{n}, ", inputs) + each("(y{n} := make{n}()).data_ptr(), ", outputs) + each("size{n}, ", sizes)
    if folded is None:
        tests += [f"not ({each('at{n} | ', inputs)}0) % {cuda.ALIGNMENT}"]
        tests += ["current_device() == device", "not is_capturing()"]
        run = f"launch(current_stream(device), ({frame}))"
    else:
        run = f"run(pack({frame}{each('folded{n}, ', folded)}scratch()))"
    lines = [
        f"def call({each('x{n}, ', arity)}):",
        f"    if {' and '.join(tests)}:",
        f"        {run}",
        f"        return {each('y{n}, ', outputs)}",
    ]
    return compile("\n".join(lines), "<rlsched shortcut>", "exec")
