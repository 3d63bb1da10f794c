"""NVIDIA GPUs: limits read from a device, or tabled for an architecture that is absent."""

import ctypes
import functools
from dataclasses import dataclass
from typing import ClassVar

from rlsched.errors import Error, suggest

# Capability: multiprocessors of a typical card, threads and blocks per multiprocessor, opt-in shared KiB per block.
ARCHITECTURES = {
    "sm_75": (40, 1024, 16, 64),
    "sm_80": (108, 2048, 32, 163),
    "sm_86": (84, 1536, 16, 99),
    "sm_89": (128, 1536, 24, 99),
    "sm_90": (132, 2048, 32, 227),
    "sm_100": (148, 2048, 32, 227),
    "sm_120": (170, 1536, 24, 99),
}
REGISTER_FILE = 65536  # of a multiprocessor
_COMPUTE_MODE, _EXCLUSIVE_PROCESS = 20, 3  # in the driver's CUdevice_attribute and CUcomputemode


@dataclass(frozen=True)
class CudaTarget:
    """A GPU. `device` is None for one that is only described. The `max_` fields are inclusive limits."""

    kind: ClassVar[str] = "cuda"
    lanes: ClassVar[int] = 4  # float32 values in the widest load
    most_lanes: ClassVar[int] = 16  # int8 values in it
    warp: ClassVar[int] = 32
    model: str
    arch: str
    device: int | None
    multiprocessors: int
    threads_per_multiprocessor: int
    blocks_per_multiprocessor: int
    max_shared_bytes: int
    max_threads: int = 1024
    max_block: tuple[int, int, int] = (1024, 1024, 64)
    max_grid: tuple[int, int, int] = (2**31 - 1, 65535, 65535)
    max_virtual_threads: int = 8
    max_vector_bytes: int = 16
    max_local_bytes: int = 16 << 10
    max_registers: int = 255
    max_unrolled: int = 4096
    max_kernels: int | None = None

    @property
    def runnable(self) -> bool:
        return self.device is not None

    @property
    def capability(self) -> int:
        return int(self.arch.removeprefix("sm_"))

    @property
    def copies_asynchronously(self) -> bool:
        return self.capability >= 80

    @property
    def key(self) -> str:
        """Timings are comparable only between targets with the same key."""
        return f"cuda:{self.arch}|{self.model}|{self.multiprocessors}"

    def __str__(self) -> str:
        return f"cuda:{self.arch if self.device is None else self.device}"


def cuda_target(option: str) -> CudaTarget:
    """The device of that number, or the architecture of that name."""
    if option in ARCHITECTURES:
        multiprocessors, threads, blocks, shared = ARCHITECTURES[option]
        return CudaTarget("absent", option, None, multiprocessors, threads, blocks, shared << 10)
    if option and not option.isdecimal():
        raise Error(
            f"unknown GPU {option!r}; give a device number or an architecture. {suggest(option, ARCHITECTURES)}"
        )
    number, count = int(option or 0), device_count()
    if count == 0:
        raise Error(
            'no CUDA device was found; use target="cpu", or target="cuda:sm_90" with trials=0 to generate source only'
        )
    if number >= count:
        raise Error(f"there is no CUDA device {number}; choose from 0 to {count - 1}")
    return _describe(number)


def _ask_driver(function: str, *arguments: int) -> int:
    """Asks the driver itself, so that finding no GPU needs neither CuPy nor torch. 0 if there is no answer."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    answer = ctypes.c_int()
    failed = driver.cuInit(0) or getattr(driver, function)(ctypes.byref(answer), *arguments)
    return 0 if failed else answer.value


@functools.cache
def device_count() -> int:
    return _ask_driver("cuDeviceGetCount")


def driver_version() -> tuple[int, int] | None:
    """The latest CUDA that the driver runs."""
    version = _ask_driver("cuDriverGetVersion")
    return (version // 1000, version % 1000 // 10) if version else None


def is_exclusive(number: int) -> bool:
    """Whether a device's compute mode admits only one process."""
    return _ask_driver("cuDeviceGetAttribute", _COMPUTE_MODE, number) == _EXCLUSIVE_PROCESS


def install_advice() -> str:
    if (version := driver_version()) is None:
        return "install rlsched[cuda12] or rlsched[cuda13], to match the driver"
    return f"install rlsched[cuda{12 if version[0] <= 12 else 13}]" + " and a newer driver" * (version[0] < 12)


@functools.cache
def _describe(number: int) -> CudaTarget:
    try:
        import cupy

        device, attributes = cupy.cuda.runtime.getDeviceProperties(number), cupy.cuda.Device(number).attributes
    except (ImportError, RuntimeError) as error:  # CuPy for a newer CUDA than the driver's imports, and fails here.
        cause = " ".join(str(error).split())[:300]
        raise Error(f'CuPy cannot open cuda:{number} ({cause}); {install_advice()}, or use target="cpu"') from error
    return CudaTarget(
        device["name"].decode(),
        f"sm_{device['major']}{device['minor']}",
        number,
        device["multiProcessorCount"],
        device["maxThreadsPerMultiProcessor"],
        attributes["MaxBlocksPerMultiprocessor"],
        device["sharedMemPerBlockOptin"],
        device["maxThreadsPerBlock"],
        tuple(device["maxThreadsDim"]),
        tuple(device["maxGridSize"]),
    )
