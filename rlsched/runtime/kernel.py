"""A tuned kernel, as users call, copy and save it."""

import base64
import contextlib
import copy
import operator
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rlsched import backends
from rlsched.backends import cuda
from rlsched.backends.artifact import Artifact
from rlsched.errors import Error
from rlsched.files import write_versioned
from rlsched.frontend.structure import pack, raise_faults, result_and_flags
from rlsched.runtime import export, forks
from rlsched.runtime.arrays import Arrays, NumpyArrays, TorchArrays, arrays_for
from rlsched.runtime.fast_call import FastCall, by_size, fast_call
from rlsched.runtime.registry import KERNELS, register
from rlsched.runtime.signature import Signature
from rlsched.runtime.weights import Stamp, byte_range, stamp
from rlsched.schedule import Schedule
from rlsched.targets import Target

if TYPE_CHECKING:
    from rlsched.runtime.modules import SourceFunction

FORMAT = "rlsched kernel"
FORMAT_VERSION = 2
_MOST_SHAPES = 4096  # of a range, that a call is kept ready for
_NO_MEMORY = (
    "an input has no memory of its own, as under vmap, jvp, torch.export or a wrapper subclass; give plain tensors"
)


class Kernel:
    """Call it as the function that was tuned, with torch tensors, NumPy arrays or CuPy arrays. It is for inference.

    `latency` is the seconds of one call from a fresh timing, or None if it was never timed. Of a range, it is the mean
    of the timed calls. `schedule` prints as its loop nest, `source` is its LLVM IR or CUDA C++, and `report` says how
    it was found.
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
        promised: Collection[int] = (),
        function: Callable[..., Any] | None = None,
        strides: Sequence[Sequence[int]] = (),
    ) -> None:
        """`bound` are the tensors that `function` captured, and `strides` those of the examples that it was traced on.

        `promised` are the inputs named in `constants=`.
        """
        self.schedule, self.source, self.latency, self.report = schedule, artifact.source, latency, dict(report or {})
        self.target, self._artifact, self._structure, self._bound = target, artifact, structure, tuple(bound)
        self._result, self._flags = result_and_flags(structure)
        self._executable: backends.Executable | None = None
        self._kinds: dict[tuple[type, tuple[int, ...]], tuple[Arrays, Arrays]] = {}
        self._adopted: dict[type, tuple[Any, ...]] = {}
        self._signature = Signature(schedule.workload)
        self._arity, self._promised = len(schedule.workload.inputs) - len(self._bound), sorted(promised)
        self._on_gpu, self._updates = target.kind == "cuda", schedule.workload.updates
        self._watched = schedule.workload.constants if artifact.folded else ()
        self._stamps: dict[int, Stamp] = {}
        self._source: SourceFunction | None = None
        self._strides = strides or [[own.stride for own in b.layout] for b in schedule.workload.inputs[: self._arity]]
        if function is not None:
            from rlsched.runtime import modules  # It imports torch.

            self._source = modules.SourceFunction.just_traced(function, self._bound)
        self._lock = forks.lock()
        self._fast_call: FastCall = _no_fast_call
        self._sized_calls: dict[tuple[int, ...], FastCall] = {}
        self._handle = register(self, schedule.workload.key)

    def __call__(self, *inputs: Any) -> Any:
        if len(inputs) != self._arity:
            raise Error(f"the kernel takes {self._arity} inputs, not {len(inputs)}; pass those that it was tuned for")
        if "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from rlsched.runtime.torch_operator import call

            outputs: Sequence[Any] = call(inputs, self._bound, self._handle, bool(self._updates))
        else:
            outputs = self._fast_call(*inputs) or self._checked_call(inputs)
            if self._flags:
                raise_faults(self._flags, outputs)
        if self._structure is None:
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        return pack(self._result, outputs)

    def _outputs(self, inputs: tuple[Any, ...]) -> Sequence[Any]:
        outputs = self._fast_call(*inputs) or self._checked_call(inputs)
        raise_faults(self._flags, outputs)
        return outputs

    def _checked_call(self, given: tuple[Any, ...]) -> list[Any]:
        forks.follow_torch()
        bound = self._follow()
        example = given[0] if given else bound[0] if bound else np.empty(0)
        inputs = given + bound
        sizes = self._signature.sizes(inputs)
        arrays, captured = self._kinds.get((type(example), sizes)) or self._first_call(example, sizes)
        dense = [arrays.dense(position, value) for position, value in enumerate(given)]
        adopted = self._adopted.get(type(arrays)) or tuple(map(captured.adopt, bound))
        dense += [captured.dense(position, value) for position, value in enumerate(adopted, self._arity)]
        kinds = [arrays] * len(given) + [captured] * len(bound)
        if not self._updates:
            return self._run(arrays, kinds, inputs, dense, arrays.empty(), bound, sizes)
        originals = (*given, *adopted)
        _refuse_overlaps(self._updates.values(), originals)
        for position in self._updates.values():
            kinds[position].before_write(position, originals[position])
        outputs = self._run(arrays, kinds, inputs, dense, arrays.empty(self._updates), bound, sizes)
        for output, position in self._updates.items():
            if dense[position] is not originals[position]:
                originals[position][...] = dense[position]
            outputs[output] = originals[position]
        return outputs

    def _run(
        self,
        arrays: Arrays,
        kinds: list[Arrays],
        inputs: Any,
        dense: list[Any],
        outputs: list[Any],
        bound: Any,
        sizes: tuple[int, ...],
    ) -> list[Any]:
        """`inputs` end with `bound`. `dense` has them as the kernel takes them, and `kinds` how each is handled."""
        kinds = kinds + [kinds[self._updates[n]] if n in self._updates else arrays for n in range(len(outputs))]
        for output, position in self._updates.items():
            outputs[output] = dense[position]
        addresses, executable = [*_addresses(kinds, dense + outputs), *sizes], self._executable
        assert executable is not None
        with contextlib.ExitStack() as stack:
            if self._on_gpu:
                stack.enter_context(arrays.stream())
                if cuda.is_capturing():  # The graph folds the constants again at each replay.
                    executable.run(addresses)
                    return outputs
            if self._watched:
                stack.enter_context(self._lock)
                if not (self._stamps and all(own.holds(inputs[n]) for n, own in self._stamps.items())):
                    stamps = self._stamp(inputs)
                    addresses = [*_addresses(kinds, dense + outputs), *sizes]  # Stamping may move a weight.
                    if isinstance(executable, cuda.Executable) and not all(own.is_free for own in stamps.values()):
                        executable.run_unfolded(addresses)
                        return outputs
                    executable.setup(addresses)
                    self._stamps = stamps
            executable.run(addresses)
            is_plain = all(map(operator.is_, dense[: self._arity], inputs))
            if is_plain and not self._updates and isinstance(arrays, TorchArrays):
                self._make_fast_call(executable, arrays, dense, bound, sizes)
        return outputs

    def _stamp(self, inputs: Sequence[Any]) -> dict[int, Stamp]:
        self._stamps, self._sized_calls, self._fast_call = {}, {}, _no_fast_call
        # Captured NumPy arrays come from `load`, and nobody else has them.
        promised = [place for place, n in enumerate(self._watched) if n in self._promised or self._owns(n)]
        return dict(zip(self._watched, stamp([inputs[n] for n in self._watched], promised, inputs), strict=True))

    def _owns(self, position: int) -> bool:
        return position >= self._arity and isinstance(self._bound[position - self._arity], np.ndarray)

    def _make_fast_call(
        self,
        executable: backends.Executable,
        arrays: TorchArrays,
        dense: Sequence[Any],
        bound: tuple[Any, ...],
        sizes: tuple[int, ...],
    ) -> None:
        with self._lock:
            if bound is self._bound and all(
                map(operator.is_, dense[self._arity :], self._adopted.get(type(arrays), bound))
            ):
                tests = {n: own.holds for n, own in self._stamps.items() if not self._owns(n)}
                is_current = self._source.is_current if self._source else None
                constants = self.schedule.workload.constants
                call = fast_call(executable, arrays, dense, self._arity, constants, tests, is_current, sizes)
                if not sizes:
                    self._fast_call = call
                    return
                if self._fast_call is _no_fast_call or len(self._sized_calls) >= _MOST_SHAPES:
                    self._sized_calls = {}
                    self._fast_call = by_size(self._sized_calls, self._arity, self._signature.dims)
                self._sized_calls[self._signature.lengths(dense)] = call

    def _first_call(self, example: Any, sizes: tuple[int, ...]) -> tuple[Arrays, Arrays]:
        """How the arguments are handled, and how the captured tensors are."""
        with self._lock:
            self._executable = self._executable or backends.load(self._artifact, self.target)
        inputs, outputs = self._signature.buffers(sizes)
        arrays = captured = arrays_for(example, inputs, outputs, self.target)
        if all(isinstance(value, np.ndarray) for value in self._bound):
            if type(arrays) not in self._adopted:
                self._adopted[type(arrays)] = tuple(map(arrays.adopt, self._bound))
        elif isinstance(arrays, NumpyArrays):  # A NumPy view of a weight would hide writes to it.
            captured = TorchArrays(inputs, (), self.target, is_detached=True)
        if len(self._kinds) >= _MOST_SHAPES:
            self._kinds = {}
        self._kinds[type(example), sizes] = arrays, captured
        return arrays, captured

    def _follow(self) -> tuple[Any, ...]:
        """The captured tensors, after any change to the Modules that they came from."""
        if self._source:
            with self._lock:
                if not self._source.is_current():
                    self._fast_call = _no_fast_call
                    known = self.schedule.workload, self._structure, self._strides
                    self._bound = self._source.follow(self, *known, self._bound)
        return self._bound

    def repack(self) -> None:
        """Read the constants again at the next call.

        Call it after a write to memory that was named in `constants=` and is not torch's own, such as a NumPy array.
        """
        with self._lock:
            self._stamps, self._sized_calls, self._fast_call = {}, {}, _no_fast_call

    def _fetch_written(self) -> None:
        """A loaded kernel writes into its copies of the captured arrays on the GPU."""
        for adopted in self._adopted.values() if self._on_gpu else ():
            for n in (position - self._arity for position in self._updates.values() if position >= self._arity):
                self._bound[n][...] = _on_host(adopted[n])

    def _state(self) -> tuple[Any, ...]:
        self._fetch_written()
        with contextlib.suppress(Error):  # The copy raises it again when it is called.
            self._follow()
        fixed = self.schedule, self.target, self._artifact, self.latency, self._structure
        return *fixed, self._bound, self.report, self._promised

    def __getstate__(self) -> tuple[Any, ...]:
        function = self._source and self._source.picklable()
        if function is None:
            self._follow()
        return *self._state(), function, self._strides

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *arguments, function, strides = state
        Kernel.__init__(self, *arguments, strides=strides)  # type: ignore[misc]
        if function is not None:
            from rlsched.runtime.modules import SourceFunction

            self._source = SourceFunction(function)

    def __copy__(self) -> "Kernel":
        return self  # As for a function.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Kernel":
        memo[id(self)] = twin = object.__new__(type(self))
        state, function = self._state(), self._source and self._source.copied(memo)
        # The first five never change.
        twin.__setstate__((*state[:5], *copy.deepcopy(state[5:], memo), function, self._strides))
        return twin

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one JSON file for `rlsched.load`: the workload, the trace and any captured tensors, and no code."""
        fields = {
            "target": str(self.target),
            "workload": self.schedule.workload.to_json(),
            "trace": self.schedule.trace,
            "structure": self._structure,
            "bound": [base64.b64encode(values).decode() for values in self._captured_bytes()],
            "report": self.report,
            "promised": self._promised,
        }
        write_versioned(Path(path).expanduser(), FORMAT, FORMAT_VERSION, fields)

    def export(self, folder: str | os.PathLike[str], name: str = "kernel") -> list[Path]:
        """Write a C header with an object file or CUDA source, and each captured tensor's bytes. Returns the files."""
        workload = self.schedule.workload
        files = export.files(name, workload, self.target, self._artifact)
        for buffer, values in zip(workload.inputs[self._arity :], self._captured_bytes(), strict=True):
            files[f"{name}.{buffer.name}.bin"] = values
        return export.write(Path(folder).expanduser(), name, files)

    def _captured_bytes(self) -> list[bytes]:
        self._fetch_written()
        found = []
        for buffer, value in zip(self.schedule.workload.inputs[self._arity :], self._follow(), strict=True):
            shape, dtype = tuple(value.shape), str(value.dtype).removeprefix("torch.")
            if (shape, dtype) != (buffer.shape, buffer.dtype) or getattr(value, "is_meta", False):
                raise Error(
                    f"a captured tensor is now {dtype}{list(shape)} on {value.device}, but the kernel is for "
                    f"{buffer.dtype}{list(buffer.shape)}; convert it back, or call tune again"
                )
            found.append(_on_host(value).tobytes())
        return found

    def __repr__(self) -> str:
        timing = "never timed" if self.latency is None else f"{self.latency * 1e6:.1f} us"
        return f"<Kernel for {self.schedule.workload.name} on {self.target}, {timing}>"


def _on_host(array: Any) -> np.ndarray:
    if isinstance(array, np.ndarray) or hasattr(array, "get"):
        return array if isinstance(array, np.ndarray) else array.get()
    from rlsched.frontend.conversions import copy_to_numpy  # It imports torch.

    return copy_to_numpy(array)


def _addresses(kinds: Sequence[Arrays], arrays: Sequence[Any]) -> list[int]:
    try:
        addresses = [kind.address(array) for kind, array in zip(kinds, arrays, strict=True)]
    except RuntimeError as error:
        raise Error(_NO_MEMORY) from error
    if 0 in addresses:
        raise Error(_NO_MEMORY)
    return addresses


def _refuse_overlaps(written: Collection[int], inputs: Sequence[Any]) -> None:
    ranges = list(map(byte_range, inputs))
    for position in written:
        start, end = ranges[position]
        for other, (low, high) in enumerate(ranges):
            if other != position and low < end and start < high:
                raise Error(f"input {position} is written in place, and overlaps input {other}; clone() one of them")


def _no_fast_call(*_: Any) -> None:
    return None


def _forget_fast_calls() -> None:
    """So that a forked child's first call decides how many threads it has."""
    for kernel in list(KERNELS.values()):
        kernel._fast_call = _no_fast_call


os.register_at_fork(after_in_child=_forget_fast_calls)
