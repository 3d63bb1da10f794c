"""Writing a kernel as files that need no rlsched: a C header, and an object file or CUDA source."""

import itertools
import re
import textwrap
from collections.abc import Sequence

from rlsched.backends.artifact import Artifact, Launch
from rlsched.backends.cpu.codegen import ALIGNMENT, aligned
from rlsched.backends.cpu.llvm import compile_module
from rlsched.errors import Error
from rlsched.ir.buffer import Buffer
from rlsched.ir.workload import Workload
from rlsched.targets import CpuTarget, Target

_C_TYPES = {
    "float32": "float", "float64": "double", "float16": "uint16_t", "bool": "uint8_t", "int32": "int32_t",
    "int64": "int64_t",
}  # fmt: skip
_IN_C = '#ifdef __cplusplus\nextern "C" {{\n#endif\n\n{}\n\n#ifdef __cplusplus\n}}\n#endif'


def files(name: str, workload: Workload, target: Target, artifact: Artifact) -> dict[str, bytes]:
    """By their names. `name` starts each symbol, and is the only text of the user's in them."""
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise Error(f"{name!r} cannot name a C function; give a letter, then up to 99 letters, digits and underscores")
    api = _Interface(name, workload, artifact)
    if isinstance(target, CpuTarget):
        source = re.sub(r"@rlsched_(setup|run)\(", rf"@{name}_\1_frame(", artifact.source)
        return {f"{name}.h": api.cpu_header(target).encode(), f"{name}.o": compile_module(source, target)}
    return {f"{name}.h": api.cuda_header(target.arch).encode(), f"{name}.cu": api.cuda_source().encode()}


class _Interface:
    def __init__(self, name: str, workload: Workload, artifact: Artifact) -> None:
        self.name, self.workload, self.artifact = name, workload, artifact
        self.constants = [workload.inputs[n] for n in workload.constants]

    def _signature(self, is_setup: bool, *more: str) -> str:
        inputs, outputs = (self.constants, ()) if is_setup else (self.workload.inputs, self.workload.outputs)
        arrays = [f"{'const ' * (b in inputs)}{_C_TYPES[b.dtype]} *{b.name}" for b in (*inputs, *outputs)]
        parameters = ", ".join([*arrays, f"{'const ' * (not is_setup)}void *packed", "void *scratch", *more])
        return f"{self.name}_{'pack' if is_setup else 'run'}({parameters})"

    def _addresses(self, is_setup: bool) -> str:
        """The array that the generated code takes its arguments from."""
        buffers = self.workload.inputs + self.workload.outputs
        items = [f"(void *){b.name}" if not is_setup or b in self.constants else "0" for b in buffers]
        for base, sizes in (("packed", self.artifact.folded), ("scratch", self.artifact.scratch)):
            items += [f"(char *){base} + {offset}" for offset in _offsets(sizes)[:-1]]
        return f"    void *at[] = {{{', '.join(items)}}};\n    (void)packed, (void)scratch;"

    def _header(self, needs: str, include: str, declarations: str) -> str:
        def described(buffer: Buffer) -> str:
            role = ", a constant" * (buffer in self.constants)
            return f" *   {buffer.name}: {buffer.dtype}{list(buffer.shape)}{role}"

        name, macro = self.name, self.name.upper()
        usage = (
            f"Call {name}_pack once, and again whenever a constant changes; then {name}_run. `packed` and `scratch` "
            f"have the sizes below, and are aligned to {ALIGNMENT} bytes. Calls that run at the same time may share "
            f"`packed`, and each needs its own `scratch`. {needs} Arrays are dense and row-major, and no output may "
            "overlap another array:"
        )
        return "\n".join([
            "/* A kernel from rlsched.",
            *(f" * {line}" for line in textwrap.wrap(usage, 110)),
            *map(described, self.workload.inputs + self.workload.outputs),
            f" */\n#ifndef {macro}_RLSCHED_H\n#define {macro}_RLSCHED_H\n\n#include <stdint.h>\n{include}",
            f"#define {macro}_PACKED_BYTES {max(ALIGNMENT, _offsets(self.artifact.folded)[-1])}",
            f"#define {macro}_SCRATCH_BYTES {max(ALIGNMENT, _offsets(self.artifact.scratch)[-1])}\n",
            _IN_C.format(declarations),
            "\n#endif\n",
        ])  # fmt: skip

    def cpu_header(self, target: CpuTarget) -> str:
        parts = []
        for is_setup, entry in ((True, f"{self.name}_setup_frame"), (False, f"{self.name}_run_frame")):
            body = f"{self._addresses(is_setup)}\n    {entry}(at);"
            parts.append(f"void {entry}(void **);\nstatic inline void {self._signature(is_setup)} {{\n{body}\n}}")
        needs = (
            f"It was compiled for {target.llvm_cpu} ({target.isa}) and {target.threads} threads. "
            f"Link {self.name}.o with -fopenmp -lm."
        )
        return self._header(needs, "", "\n\n".join(parts))

    def _cuda_signature(self, is_setup: bool) -> str:
        return f"cudaError_t {self._signature(is_setup, 'cudaStream_t stream')}"

    def cuda_header(self, arch: str) -> str:
        needs = f"Compile {self.name}.cu with nvcc -arch={arch}. Pointers are to device memory, aligned to 16 bytes."
        declarations = "\n".join(f"{self._cuda_signature(is_setup)};" for is_setup in (True, False))
        return self._header(needs, "#include <cuda_runtime_api.h>\n", declarations)

    def cuda_source(self) -> str:
        kernels = self.artifact.source.replace('extern "C" __global__', "static __global__")
        parts = [f'#include "{self.name}.h"', kernels]
        for is_setup in (True, False):
            launches = "".join(_launch(own) for own in self.artifact.launches if own.is_setup == is_setup)
            body = f"{self._addresses(is_setup)}\n{launches}" if launches else ""
            parts.append(f"{self._cuda_signature(is_setup)} {{\n{body}    return cudaSuccess;\n}}")
        return "\n\n".join(parts) + "\n"


def _launch(launch: Launch) -> str:
    grid, block = (f"dim3({', '.join(map(str, sizes))})" for sizes in (launch.grid, launch.block))
    arguments, size = f"{launch.name}_arguments", launch.shared_bytes
    calls = [f"cudaFuncSetAttribute({launch.name}, cudaFuncAttributeMaxDynamicSharedMemorySize, {size})"] * bool(size)
    calls.append(f"cudaLaunchKernel({launch.name}, {grid}, {block}, {arguments}, {size}, stream)")
    lines = [f"void *{arguments}[] = {{{', '.join(f'&at[{n}]' for n in launch.arguments)}}};"]
    lines += [f"if (cudaError_t error = {call}) return error;" for call in calls]
    return "".join(f"    {line}\n" for line in lines)


def _offsets(sizes: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(map(aligned, sizes), initial=0))
