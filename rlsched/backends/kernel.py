"""A tuned kernel, as users call and save it."""

import base64
import contextlib
import itertools
import json
import operator
import os
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlsched import backends
from rlsched.backends import cpu, cuda, export
from rlsched.backends.arrays import Arrays, NumpyArrays, TorchArrays, arrays_for
from rlsched.backends.artifact import Artifact
from rlsched.backends.folding import Folder
from rlsched.backends.shortcut import Shortcut, shortcut
from rlsched.errors import Error
from rlsched.files import make_folder, write_whole
from rlsched.schedule import Schedule
from rlsched.targets import Target
from rlsched.workloads.structure import pack

FORMAT = "rlsched kernel"
FORMAT_VERSION = 1
# What the torch operator finds a kernel by.
LIVE: "weakref.WeakValueDictionary[str, Kernel]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()
_NO_MEMORY = "an input has no memory of its own, as under vmap, torch.export or a wrapper subclass; give plain tensors"


class Kernel:
    """Call it as the function that was tuned, with torch tensors, NumPy arrays or CuPy arrays. It is for inference.

    `latency` is the seconds of one call from a fresh timing, or None if it was never timed. `schedule` prints as its
    loop nest, `source` is its LLVM IR or CUDA C++, and `report` says how it was found.
    """

    def __init__(
        self,
        schedule: Schedule,
        target: Target,
        artifact: Artifact,
        latency: float | None,
        structure: Any = None,
        bound: Sequence[Any] = (),
        report: Mapping[str, Any] | None = None,
    ) -> None:
        self.schedule, self.source, self.latency, self.report = schedule, artifact.source, latency, dict(report or {})
        self.target, self._artifact, self._structure, self._bound = target, artifact, structure, tuple(bound)
        self._executable: backends.Executable | None = None
        self._kinds: dict[type, tuple[Arrays, tuple[Any, ...] | None]] = {}
        self._arity = len(schedule.workload.inputs) - len(self._bound)
        self._on_gpu = target.kind == "cuda"
        captured = dict(enumerate(self._bound, self._arity))
        self._folder = Folder(schedule.workload.constants if artifact.folded else (), captured)
        self._lock = threading.Lock()
        self._shortcut: Shortcut = _no_shortcut
        # With the workload's key, as a compiler may cache the outputs' shapes under it for later processes.
        self._handle = f"{schedule.workload.key}-{next(_NUMBERS)}"
        LIVE[self._handle] = self

    def __call__(self, *inputs: Any) -> Any:
        if len(inputs) != self._arity:
            raise Error(f"the kernel takes {self._arity} inputs, not {len(inputs)}; pass those that it was tuned for")
        if "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from rlsched.backends.torch_operator import call

            outputs: Sequence[Any] = call(inputs, self._bound, self._handle)
        else:
            outputs = self._shortcut(*inputs) or self._checked_call(inputs)
        if self._structure is None:
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        return pack(self._structure, outputs)

    def _outputs(self, inputs: tuple[Any, ...]) -> Sequence[Any]:
        return self._shortcut(*inputs) or self._checked_call(inputs)

    def _checked_call(self, inputs: tuple[Any, ...]) -> list[Any]:
        example = inputs[0] if inputs else self._bound[0] if self._bound else np.empty(0)
        arrays, bound = self._kinds.get(type(example)) or self._first_call(example)
        inputs += tuple(map(arrays.adopt, self._bound)) if bound is None else bound
        dense = [arrays.dense(position, value) for position, value in enumerate(inputs)]
        outputs = arrays.empty()
        try:
            addresses = list(map(arrays.address, dense + outputs))
        except RuntimeError as error:
            raise Error(_NO_MEMORY) from error
        if 0 in addresses:
            raise Error(_NO_MEMORY)
        assert self._executable is not None
        with contextlib.ExitStack() as stack:
            if self._on_gpu:
                stack.enter_context(arrays.stream())
            if self._folder.positions and not (self._on_gpu and cuda.is_capturing()):
                stack.enter_context(self._lock)
                self._folder.refresh(self._executable, inputs, arrays, addresses)
            self._executable.run(addresses)
            is_plain = all(map(operator.is_, dense, inputs))
            if is_plain and isinstance(arrays, TorchArrays) and isinstance(self._executable, cpu.Executable):
                self._shortcut = shortcut(self._executable, self._folder, arrays, inputs, self._arity)
        return outputs

    def _first_call(self, example: Any) -> tuple[Arrays, tuple[Any, ...] | None]:
        with self._lock:
            self._executable = self._executable or backends.load(self._artifact, self.target)
        workload = self.schedule.workload
        arrays = arrays_for(example, workload.inputs, workload.outputs, self.target)
        # A captured tensor can be given other memory, so another kind of array's view of it lasts for one call only.
        lasts = isinstance(arrays, TorchArrays) or all(isinstance(value, np.ndarray) for value in self._bound)
        self._kinds[type(example)] = arrays, tuple(map(arrays.adopt, self._bound)) if lasts else None
        return self._kinds[type(example)]

    def repack(self) -> None:
        """Read the constants again at the next call. Needed after writes that torch does not count.

        Those are writes to NumPy and CuPy arrays, through `tensor.data`, and to tensors made in inference mode.
        """
        with self._lock:
            self._folder.marks, self._shortcut = {}, _no_shortcut

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one JSON file for `rlsched.load`: the workload, the trace and any captured tensors, and no code."""
        workload = self.schedule.workload
        data = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "target": str(self.target),
            "workload": workload.to_json(),
            "trace": self.schedule.trace,
            "structure": self._structure,
            "bound": [base64.b64encode(values).decode() for values in self._captured_bytes()],
            "report": self.report,
        }
        write_whole(Path(path).expanduser(), json.dumps(data).encode())

    def export(self, folder: str | os.PathLike[str], name: str = "kernel") -> list[Path]:
        """Write a C header with an object file or CUDA source, and each captured tensor's bytes. Returns the files."""
        workload, folder = self.schedule.workload, Path(folder).expanduser()
        files = export.files(name, workload, self.target, self._artifact)
        for buffer, values in zip(workload.inputs[self._arity :], self._captured_bytes(), strict=True):
            files[f"{name}.{buffer.name}.bin"] = values
        make_folder(folder)
        for file, content in files.items():
            write_whole(folder / file, content)
        return [folder / file for file in files]

    def _captured_bytes(self) -> list[bytes]:
        return [NumpyArrays((), (), self.target).adopt(value).tobytes() for value in self._bound]

    def __repr__(self) -> str:
        timing = "never timed" if self.latency is None else f"{self.latency * 1e6:.1f} us"
        return f"<Kernel for {self.schedule.workload.name} on {self.target}, {timing}>"


def _no_shortcut(*_: Any) -> None:
    return None
