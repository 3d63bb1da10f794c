"""The CUDA back end: C++ compiled by NVRTC, and loaded and launched by CuPy."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rlsched.backends.artifact import Artifact
from rlsched.backends.cuda.codegen import generate
from rlsched.backends.cuda.nvrtc import compile_source
from rlsched.lower.program import Program
from rlsched.targets import CudaTarget

ALIGNMENT = 16
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # in the driver's CUfunction_attribute

# Given a size in bytes, returns an address and the object that owns that memory.
Allocator = Callable[[int], tuple[int, Any]]
# A caller's own allocator, to be used in place of CuPy's pool. It must keep a captured graph's memory for that graph.
CALLERS_ALLOCATOR = contextvars.ContextVar[Allocator | None]("allocator", default=None)
# Code and memory used by captured graphs are kept for good: a graph holds raw addresses, and gives no notice when it is
# destroyed.
_CAPTURED: dict[Any, dict[int, list[tuple[int, Any]]]] = {}


def build(program: Program, target: CudaTarget) -> Artifact:
    """For a device that is absent, source only."""
    source, launches = generate(program, target)
    binary, log = compile_source(source, target.arch) if target.runnable else (b"", "")
    folded, scratch = (tuple(b.nbytes for b in buffers) for buffers in (program.folded, program.temporaries))
    return Artifact(source, binary, folded, scratch, launches, log)


def is_capturing() -> bool:
    """Whether work on CuPy's current stream is being recorded into a CUDA graph, in place of being run."""
    import cupy

    return cupy.cuda.get_current_stream().is_capturing()


class _Handle(NamedTuple):
    """A raw stream pointer, wrapped in the `__cuda_stream__` protocol of CUDA's Python libraries."""

    pointer: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


class Loaded(NamedTuple):
    """A `Launch`, with CuPy's function in place of its name."""

    function: Any
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    arguments: tuple[int, ...]


class Executable:
    """A loaded artifact. Both methods take the addresses of the inputs and the outputs, and then the sizes.

    They launch on CuPy's current device and stream, and do not wait. A captured `run` folds the constants anew at
    each replay, since no Python runs then that could notice a change to them.
    """

    def __init__(self, artifact: Artifact, target: CudaTarget) -> None:
        import cupy

        self._cupy, self.artifact = cupy, artifact
        # Unlike RawModule, this is not cached anywhere, and is unloaded when it is collected.
        self._module = cupy.cuda.Module()
        self._setups: list[Loaded] = []
        self.launches: list[Loaded] = []
        with cupy.cuda.Device(target.device):
            self._module.load(artifact.binary)
            for name, is_setup, grid, block, shared_bytes, arguments, _ in artifact.launches:
                function = self._module.get_function(name)
                if shared_bytes:
                    cupy.cuda.driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
                launch = Loaded(function, grid, block, shared_bytes, arguments)
                (self._setups if is_setup else self.launches).append(launch)
        self._folded: list[tuple[int, Any]] = []
        self.poisons = False

    @property
    def folded_addresses(self) -> list[int]:
        return [address for address, _ in self._folded]

    def _allocate(self, sizes: Sequence[int]) -> list[tuple[int, Any]]:
        """Allocate device memory.

        Both allocators reuse freed memory only on the same stream, so the caller may drop it once the launches are
        queued.
        """
        if allocate := CALLERS_ALLOCATOR.get():
            return list(map(allocate, sizes))
        blocks = list(map(self._cupy.cuda.alloc, sizes))
        for block, nbytes in zip(blocks, sizes, strict=True) if self.poisons else ():
            block.memset_async(0xFF, nbytes, self._cupy.cuda.get_current_stream())
        return [(block.ptr, block) for block in blocks]

    def _launch(
        self, is_setup: bool, addresses: Sequence[int], memory: list[tuple[int, Any]], stream: Any = None
    ) -> None:
        """`memory` is the folded buffers and then the scratch."""
        pointers = [*addresses, *[address for address, _ in memory]]
        for function, grid, block, shared_bytes, arguments in self._setups if is_setup else self.launches:
            # CuPy passes an int as 64 bits, which suits addresses and sizes alike.
            function(grid, block, tuple([pointers[n] for n in arguments]), shared_bytes, stream)

    def setup(self, addresses: Sequence[int]) -> None:
        if self.artifact.folded and not is_capturing():
            folded = self._allocate(self.artifact.folded)
            self._launch(True, addresses, folded + self._allocate(self.artifact.scratch))
            # Other streams may still be reading the old buffers, and may be the next to read the new.
            self._cupy.cuda.runtime.deviceSynchronize()
            self._folded = folded

    def run(self, addresses: Sequence[int]) -> None:
        stream = self._cupy.cuda.get_current_stream()
        if not stream.is_capturing():
            return self._launch(False, addresses, self._folded + self._allocate(self.artifact.scratch))
        sizes, kept = self.artifact.folded + self.artifact.scratch, _CAPTURED.setdefault(self._module, {})
        if CALLERS_ALLOCATOR.get():
            memory = self._allocate(sizes)
        else:
            memory = kept[stream.ptr] = kept.get(stream.ptr) or self._allocate(sizes)
        self._launch(True, addresses, memory)
        self._launch(False, addresses, memory)

    def run_unfolded(self, addresses: Sequence[int]) -> None:
        """Run with the constants folded again into scratch, for constants whose changes cannot be detected."""
        if is_capturing():
            return self.run(addresses)
        memory = self._allocate(self.artifact.folded + self.artifact.scratch)
        self._launch(True, addresses, memory)
        self._launch(False, addresses, memory)

    def launcher(self, allocate: Allocator) -> Callable[[int, Sequence[int]], None]:
        """A quicker `run`, which takes a stream's handle first and keeps the present folded buffers.

        The executable's device must be the current one, and the stream must not be capturing.
        """
        folded, sizes = self._folded, self.artifact.scratch

        @functools.lru_cache(maxsize=64)
        def stream_of(handle: int) -> Any:
            return self._cupy.cuda.Stream.from_external(_Handle(handle))

        def launch(handle: int, addresses: Sequence[int]) -> None:
            self._launch(False, addresses, [*folded, *map(allocate, sizes)], stream_of(handle))

        return launch

    def for_timing(self) -> Callable[[Sequence[int]], None]:
        """A call that launches the kernels without refolding the constants, even under capture.

        It owns the scratch memory, so it must outlive any graph that captures it.
        """
        return functools.partial(self._launch, False, memory=self._folded + self._allocate(self.artifact.scratch))
