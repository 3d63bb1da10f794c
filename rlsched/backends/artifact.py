"""What a build produces."""

import functools
import hashlib
from dataclasses import dataclass
from typing import NamedTuple

# Part of every record's key. Increment a version with any change that alters the speed of an unchanged schedule.
CODEGEN_VERSIONS = {"cpu": 1, "cuda": 3}


class Launch(NamedTuple):
    """One CUDA kernel. `arguments` are positions among the inputs, outputs, sizes, folded buffers and scratch."""

    name: str
    is_setup: bool
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    arguments: tuple[int, ...]
    sizes: tuple[int, ...] = ()  # those of the arguments that are sizes


class Place(NamedTuple):
    """An address in a chain of kernels: `offset` bytes past one of the bases that each call of the chain gives.

    Base 0 is the null address. Base 1 begins with a scratch area large enough for any of the kernels.
    """

    base: int
    offset: int

    def read(self) -> "Place":
        """On a CPU, stands for the int64 that is at this address when the kernel starts."""
        return Place(~self.base, self.offset)


@dataclass(frozen=True)
class Artifact:
    """Source and machine code: an object file for a CPU, a cubin for a GPU. The sizes are in bytes."""

    source: str
    binary: bytes
    folded: tuple[int, ...]
    scratch: tuple[int, ...]
    launches: tuple[Launch, ...] = ()
    log: str = ""

    @functools.cached_property
    def digest(self) -> str:
        """Equal for schedules that give the same code."""
        return hashlib.sha256(self.source.encode()).hexdigest()[:24]
