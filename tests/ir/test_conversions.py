"""Casts between narrow types and wide ones, bit for bit, on each instruction set and in the CUDA emulator."""

import numpy as np
import pytest

from rlsched.ir.dtypes import holds
from rlsched.ir.expr import cast
from rlsched.ir.workload import Graph
from rlsched.space import Space
from rlsched.targets import resolve
from tests.backends.cpu.harness import ISAS, run
from tests.backends.cuda import emulator

FLOATS, INTEGERS = ("bfloat16", "float16"), ("int8", "uint8", "int16")


def cases():
    """Every narrow value widened. Back again go those, the ties between them, and the ties' neighbours."""
    for dtype in FLOATS:
        every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
        yield every, "float32"
        wide = every.astype(np.float32)
        ties = wide[:-1] / 2 + wide[1:] / 2
        near = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
        yield np.concatenate([wide, ties, *near, np.float32([65519.99, 65520, 1e38, -3.4e38, 1e-45])]), dtype
    for dtype in INTEGERS:
        yield np.arange(-300, 301).astype(dtype), "bfloat16"
        yield np.arange(-300, 301).astype(np.int32), dtype
        yield np.arange(0, 127, 0.3, dtype=np.float32), dtype


@pytest.mark.parametrize("where", [*ISAS, "cuda"])
def test_a_cast_gives_numpys_bits(where):
    with np.errstate(all="ignore"):
        inputs, dtypes = zip(*cases(), strict=True)
        expected = [x.astype(dtype) for x, dtype in zip(inputs, dtypes, strict=True)]
    g = Graph()
    buffers = [g.input(x.shape, x.dtype.name) for x in inputs]
    casts = [g.compute(x.shape, lambda i, x=x, to=to: cast(x[i], to)) for x, to in zip(buffers, dtypes, strict=True)]
    workload, target = g.workload(*casts), emulator.SM_90 if where == "cuda" else resolve(f"cpu:{where}")
    schedule = Space(workload, target).default.schedule
    if where == "cuda":
        outputs = emulator.emulate(emulator.backends.build(schedule, target), workload, inputs)[0]
    else:
        outputs = run(schedule, target, inputs, poison_shows=False)
    for ours, theirs in zip(outputs, expected, strict=True):
        is_nan = theirs != theirs
        assert (ours[is_nan] != ours[is_nan]).all() and ours[~is_nan].tobytes() == theirs[~is_nan].tobytes()


def test_only_a_cast_that_loses_nothing_is_skipped():
    g = Graph()
    small, short = g.input((1,), "int8")[0], g.input((1,), "int16")[0]
    assert cast(cast(small, "bfloat16"), "float32") is cast(small, "float32")
    assert cast(cast(short, "bfloat16"), "float32") is not cast(short, "float32")
    assert [holds("uint8", "int8"), holds("float16", "bfloat16"), holds("int8", "uint4")] == [False, False, True]
