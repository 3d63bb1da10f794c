"""Running a schedule so that any stray read or write shows, and comparing it with the reference."""

import ctypes
import mmap
from unittest import mock

import numpy as np

from rlsched import backends
from rlsched.backends import cpu
from rlsched.ir.buffer import Buffer
from rlsched.ir.dtypes import is_integer, is_narrow, whole_numbers
from rlsched.ir.expr import FALSE, TRUE, ZERO, Load, Var, const
from rlsched.ir.ranges import buffer_at
from rlsched.ir.rewrite import loads, substitute
from rlsched.lower.program import For, Instruction, Store, map_statements, when
from rlsched.measure.check import answers_for
from rlsched.measure.comparison import mismatch
from rlsched.runtime.signature import Signature
from rlsched.schedule.state import SERIAL
from rlsched.targets import resolve

HOST = resolve("cpu")
ISAS = [isa for isa in ("avx512", "avx2", "sse", "neon") if resolve(f"cpu:{isa}").runnable]
TARGETS = [resolve(f"cpu:{isa},threads={n}") for isa in ISAS for n in range(1, min(2, HOST.threads) + 1)]

_POISON = 0xFF  # NaN as a float, and -1 as an integer
_FENCE = 16 * mmap.PAGESIZE
_FAULT = Buffer.dense("fault", (1,))
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Fenced:
    """Poisoned memory between unreadable pages. It touches the pages on one side, and has guard bytes on the other."""

    def __init__(self, at_end):
        self.at_end, self.guards = at_end, []

    def allocate(self, nbytes, alignment=64):
        room = nbytes + mmap.PAGESIZE + -nbytes % mmap.PAGESIZE
        whole = np.frombuffer(mmap.mmap(-1, room + 2 * _FENCE, mmap.MAP_PRIVATE), np.uint8)
        for offset in (0, _FENCE + room):
            assert _mprotect(whole.ctypes.data + offset, _FENCE, 0) == 0
        usable = whole[_FENCE : _FENCE + room]
        usable[:] = _POISON
        start = (room - nbytes) // alignment * alignment if self.at_end else 0
        self.guards += [usable[:start], usable[start + nbytes :]]
        return usable[start : start + nbytes]

    def array(self, buffer):
        return self.allocate(buffer.nbytes, 1).view(buffer.dtype).reshape(buffer.shape)

    def is_intact(self):
        return all((guard == _POISON).all() for guard in self.guards)


def check_bounds(program):
    """A last pass that sets a flag on any access outside its buffer, for the buffers that no fence can surround."""

    def checked(statement):
        if isinstance(statement, Instruction):
            pairs = zip((statement.place, *statement.operands), statement.lanes, strict=True)
            return (*(own for value, lane in pairs for own in tests([value], lane)), statement)
        return (*tests(statement[:2], statement.lane), statement) if isinstance(statement, Store) else (statement,)

    def tests(values, lane):
        stray = FALSE
        for load in loads(values):
            stray |= load.mask & ((load.indices[0] < 0) | (load.indices[0] >= load.buffer.elements))
        flag = (Store(Load(_FAULT, (ZERO,), TRUE), const(1, "float32")),)
        if lane is None or stray is FALSE:
            return when(stray, flag)
        each = Var("checked", lane.extent)
        return (For(each, const(each.extent), SERIAL, when(substitute(stray, {lane: each}), flag)),)

    return program.mapped(lambda body: map_statements(body, checked))._replace(outputs=(*program.outputs, _FAULT))


def sizes_of(workload, inputs):
    return dict(zip(workload.symbols, Signature(workload).sizes(inputs), strict=True))


def run(schedule, target, inputs, passes=(), at_end=True, instrumented=False, apart=False, poison_shows=True):
    """The outputs. A stray access fails an assertion, or faults.

    Whole intermediates share one fenced scratch area, or with `apart` each has fences of its own.
    """
    sizes = sizes_of(schedule.workload, inputs)
    apart = apart and not (schedule.rewritten.flags or schedule.smaller)  # Their versions share one frame.
    workload, memory, intermediates = schedule.workload.at(sizes), Fenced(at_end), []

    def as_outputs(program):
        intermediates.extend(memory.allocate(buffer_at(buffer, sizes).nbytes) for buffer in program.temporaries)
        return program._replace(outputs=program.outputs + program.temporaries, temporaries=())

    passes = [*passes, *[(3, as_outputs)] * apart, *[(3, check_bounds)] * instrumented]
    artifact = backends.build(schedule, target, passes)
    copies, outputs = [memory.array(b) for b in workload.inputs], [memory.array(b) for b in workload.outputs]
    for copy, array in zip(copies, inputs, strict=True):
        copy[...] = array
    for output, position in workload.updates.items():
        outputs[output][...] = copies[position]
    before, fault = [copy.tobytes() for copy in copies], np.zeros(1, np.float32)
    addresses = [array.ctypes.data for array in copies + outputs + intermediates + [fault] * instrumented]
    addresses += sizes.values()
    with mock.patch.object(cpu, "allocate", memory.allocate):
        executable = backends.load(artifact, target)
        executable.setup(addresses)
        executable.run(addresses)
    assert not fault[0], "an access fell outside its buffer"
    assert memory.is_intact(), "a guard value was overwritten"
    assert [copy.tobytes() for copy in copies] == before, "an input changed"
    floats = [output for output in outputs if output.dtype == np.float32 and poison_shows]
    assert all((output.view(np.int32) != -1).all() for output in floats), "an output still holds poison"
    return [output.copy() for output in outputs]


def random_sizes(workload, generator):
    """Often the ends of the ranges."""
    return {
        own: int(generator.choice([own.lo, own.hi, *generator.integers(own.lo, own.hi, 3)])) for own in workload.symbols
    }


def random_inputs(workload, seed=0):
    generator = np.random.default_rng(seed)
    workload = workload.at(random_sizes(workload, generator))

    def draw(buffer):
        if is_narrow(buffer.dtype) and is_integer(buffer.dtype):
            return generator.integers(*whole_numbers(buffer.dtype), buffer.shape, endpoint=True)
        return generator.standard_normal(buffer.shape)

    return [np.asarray(draw(buffer)).astype(buffer.dtype) for buffer in workload.inputs]


def check(schedule, target=HOST, inputs=None, **options):
    """Assert that the kernel agrees with the reference, NaN and infinities included."""
    inputs = random_inputs(schedule.workload) if inputs is None else inputs
    outputs = run(schedule, target, inputs, **options)
    for actual, (expected, slack, _) in zip(
        outputs, answers_for(schedule.workload.at(sizes_of(schedule.workload, inputs)), inputs), strict=True
    ):
        wrong = mismatch(actual, expected, None, slack)
        assert not wrong, wrong
    return outputs
