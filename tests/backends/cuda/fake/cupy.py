"""As much of CuPy as rlsched uses, on host memory, with a simulated clock and errors that stick.

Kernels are the Python functions in `KERNELS`, or those of a library from `emulator.as_library`. As on a device, a fault
surfaces at a later call, and at every one after. FAKE_CUPY in the environment is "taken" for a device that another
process holds alone, or "stalls" for a host that is held up once between an event and a launch.
"""

import contextlib
import ctypes
import math
import os
import tempfile
import time
import types
import weakref

import numpy as np

__version__ = "0.fake"
SIZE = 1024
LAUNCH_MILLISECONDS, FILL_MILLISECONDS = 0.02, 1.0
_state = types.SimpleNamespace(is_broken=False, clock=0.0, capture=None, is_relaxed=True, pool={})
_state.stall = 50.0 * (os.environ.get("FAKE_CUPY") == "stalls")


class CUDARuntimeError(RuntimeError):
    status = 700


def _check():
    if _state.is_broken:
        raise CUDARuntimeError("cudaErrorIllegalAddress: an illegal memory access was encountered")


def _enqueue(work):
    _check()
    work() if _state.capture is None else _state.capture.append(work)


class ndarray(np.ndarray):
    device = types.SimpleNamespace(id=0)

    @property
    def data(self):
        return types.SimpleNamespace(ptr=self.ctypes.data)

    def get(self):
        return np.array(self)

    def fill(self, value):
        _check()
        _state.clock += FILL_MILLISECONDS
        super().fill(value)


def empty(shape, dtype):
    _check()
    return np.empty(shape, dtype).view(ndarray)


def asarray(values):
    _check()
    return np.array(values).view(ndarray)


def array_equal(a, b):
    _check()
    return np.array_equal(a, b)


def _floats(pointer):
    return np.ctypeslib.as_array((ctypes.c_float * SIZE).from_address(int(pointer)))


KERNELS = {
    "add": lambda a, b, out: np.add(a, b, out=out),
    "copy": lambda source, out: np.copyto(out, source),
    "fault": lambda *_: setattr(_state, "is_broken", True),
    "hang": lambda *_: time.sleep(3600),
}


class Function:
    def __init__(self, module, library, name):
        self._module = weakref.ref(module)
        self._library, self._name, self._most_shared, self.ptr = library, name, 48 << 10, self

    def allow_shared(self, attribute, nbytes):
        assert attribute == 8, "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"
        self._most_shared = nbytes

    def __call__(self, grid, block, args, shared_mem=0, stream=None):
        assert type(grid) is type(block) is tuple
        assert all(type(own) is int for own in args), "CuPy passes anything else by its own type"
        if shared_mem > self._most_shared or math.prod(block) > 1024:
            raise CUDARuntimeError("CUDA_ERROR_INVALID_VALUE: invalid argument")
        is_checked = _state.capture is None or not self._library  # Emulating what is only timed would be slow.

        def work():
            _state.clock += LAUNCH_MILLISECONDS * math.prod(grid) ** 0.25
            _state.is_broken |= self._module() is None  # Its code has been unloaded.
            _state.is_broken |= any(own % 16 for own in args if own >= 1 << 32)  # Smaller ones are sizes.
            if not self._library:
                KERNELS[self._name](*map(_floats, args))
            elif is_checked:
                shapes, pointers = [(ctypes.c_uint * 3)(*shape) for shape in (grid, block)], np.array(args, np.uint64)
                self._library[f"launch_{self._name}"](*shapes, shared_mem, pointers.ctypes)

        _enqueue(work)


class Module:
    def load(self, binary):
        _check()
        self._library = None
        if binary:
            with tempfile.NamedTemporaryFile(suffix=".so") as file:
                file.write(binary)
                file.flush()
                self._library = ctypes.CDLL(file.name)

    def get_function(self, name):
        return Function(self, self._library, name)


class Memory:
    """Comes from the current stream's pool, with whatever its last user left in it."""

    def __init__(self, nbytes):
        _check()
        self._free = _state.pool.setdefault((_state.stream.ptr, nbytes), [])
        if not (self._free or _state.is_relaxed):
            raise CUDARuntimeError("cudaErrorStreamCaptureUnsupported: operation not permitted when capturing")
        self._block = self._free.pop() if self._free else np.zeros(nbytes, np.uint8)
        self.ptr = self._block.ctypes.data

    def memset_async(self, value, size, stream=None):
        _enqueue(lambda: self._block[:size].fill(value))

    def __del__(self):
        self._free.append(self._block)


class Device(contextlib.nullcontext):
    attributes = types.MappingProxyType({"L2CacheSize": 1 << 16, "MaxBlocksPerMultiprocessor": 24})

    def use(self):
        if os.environ.get("FAKE_CUPY") == "taken":
            error = CUDARuntimeError("cudaErrorDevicesUnavailable: CUDA-capable device(s) is/are busy or unavailable")
            error.status = 46
            raise error
        return self


class Stream:
    def __init__(self, non_blocking=False):
        self._can_capture, self.ptr = non_blocking, id(self)

    @staticmethod
    def from_external(other):
        stream = Stream()
        _, stream.ptr = other.__cuda_stream__()
        return stream

    def use(self):
        _state.stream = self
        return self

    def synchronize(self):
        _check()
        assert _state.capture is None, "a capture cannot wait"

    def begin_capture(self, is_relaxed=True):
        """PyTorch's captures are not relaxed, and so forbid cudaMalloc."""
        assert self._can_capture, "the default stream cannot be captured"
        _state.capture, _state.is_relaxed = [], is_relaxed

    def is_capturing(self):
        return _state.capture is not None

    def end_capture(self):
        captured, _state.capture, _state.is_relaxed = _state.capture, None, True
        return types.SimpleNamespace(launch=lambda stream: [_enqueue(work) for work in captured])


class Event:
    def record(self, stream):
        self.time = _state.clock
        _state.clock, _state.stall = _state.clock + _state.stall, 0.0


def get_default_memory_pool():
    return types.SimpleNamespace(free_all_blocks=_state.pool.clear)


def _properties(number):
    return {
        "name": b"Fake GPU %d" % number,
        "major": 8,
        "minor": 9,
        "multiProcessorCount": 20 + number,
        "maxThreadsPerMultiProcessor": 1536,
        "sharedMemPerBlockOptin": 99 << 10,
        "maxThreadsPerBlock": 1024,
        "maxThreadsDim": (1024, 1024, 64),
        "maxGridSize": (2**31 - 1, 65535, 65535),
    }


Stream().use()
cuda = types.SimpleNamespace(
    Device=Device,
    Event=Event,
    Module=Module,
    Stream=Stream,
    alloc=Memory,
    driver=types.SimpleNamespace(funcSetAttribute=Function.allow_shared),
    runtime=types.SimpleNamespace(getDeviceProperties=_properties, deviceSynchronize=_state.stream.synchronize),
    get_current_stream=lambda: _state.stream,
    get_elapsed_time=lambda start, end: end.time - start.time,
)
