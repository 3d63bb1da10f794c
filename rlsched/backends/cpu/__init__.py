"""The CPU back end: LLVM IR with explicit vectors, and OpenMP threads."""

import array
import threading
from collections.abc import Callable, Sequence

import numpy as np

from rlsched.backends.artifact import Artifact
from rlsched.backends.cpu.codegen import ALIGNMENT, generate
from rlsched.backends.cpu.llvm import Library, compile_module
from rlsched.errors import Error
from rlsched.lower.program import Program
from rlsched.targets import CpuTarget
from rlsched.targets.cpu import cpu_target

_MOST_POISONED = 128 << 20  # bytes. Scratch for the top of a wide range is huge, and few calls touch much of it.


def build(program: Program, target: CpuTarget) -> Artifact:
    source, scratch = generate(program, target)
    folded = tuple(buffer.nbytes for own in program.versions() for buffer in own.folded)
    return Artifact(source, compile_module(source, target), folded, (scratch,))


def require_instructions(target: CpuTarget) -> None:
    """Raise if this CPU cannot run the target's code, as when a kernel was pickled on another machine."""
    host = cpu_target("")
    missing = {own for own in target.llvm_features.split(",") if own.startswith("+")} - {*host.llvm_features.split(",")}
    if missing or target.triple != host.triple or target.lanes > host.lanes:
        raise Error(
            f"the kernel was built for {target.llvm_cpu}, whose instructions this CPU lacks; "
            "move it with kernel.save and rlsched.load, which builds it again"
        )


def allocate(nbytes: int) -> np.ndarray:
    """Bytes that start on a cache line, as torch's tensors do."""
    block = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + nbytes]


class Executable:
    """A loaded artifact. Both methods take the addresses of the inputs and the outputs, and then the sizes."""

    def __init__(self, artifact: Artifact, target: CpuTarget) -> None:
        require_instructions(target)
        self._artifact = artifact
        self._library = Library(artifact.binary, ("rlsched_setup", "rlsched_run"), target)
        self._setup, self.entry = self._library.functions
        self._threads = threading.local()
        self.folded: tuple[list[np.ndarray], list[int]] = ([], [])
        self.poisons = False

    def _allocate(self, nbytes: int, is_cleared: bool = False) -> np.ndarray:
        block = allocate(nbytes)
        if self.poisons:
            block[:_MOST_POISONED].fill(0xFF)
        elif is_cleared:
            block.fill(0)
        return block

    def scratch(self) -> int:
        """The address of the calling thread's scratch area."""
        own = self._threads.__dict__
        if not own:
            block = self._allocate(self._artifact.scratch[0])
            own.update(block=block, address=block.ctypes.data)
        return own["address"]

    def _frame(self, addresses: Sequence[int], folded: list[int]) -> bytes:
        return array.array("Q", [*addresses, *folded, self.scratch()]).tobytes()

    def setup(self, addresses: Sequence[int]) -> None:
        """Fold the constants, into new memory since another thread may be reading the old."""
        # The padding is cleared, so that equal constants give equal bytes.
        blocks = [self._allocate(nbytes, is_cleared=True) for nbytes in self._artifact.folded]
        folded = [block.ctypes.data for block in blocks]
        self._setup(self._frame(addresses, folded))
        self.folded = (blocks, folded)

    def replace_folded(self, equal: Callable[[np.ndarray], np.ndarray]) -> None:
        blocks = list(map(equal, self.folded[0]))
        self.folded = (blocks, [block.ctypes.data for block in blocks])

    def run(self, addresses: Sequence[int]) -> None:
        folded = self.folded  # Holds the blocks until the call returns.
        self.entry(self._frame(addresses, folded[1]))
