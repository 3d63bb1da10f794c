"""Writing a kernel as files that need no rlsched: a C header, and an object file or CUDA source."""

import itertools
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from rlsched.backends.artifact import Artifact, Launch
from rlsched.backends.cpu.codegen import ALIGNMENT, aligned
from rlsched.backends.cpu.llvm import compile_module
from rlsched.backends.cuda.nvrtc import variant_for
from rlsched.errors import Error
from rlsched.files import check_overwrite, make_folder, starts_with, write_whole
from rlsched.ir.buffer import Buffer
from rlsched.ir.expr import Symbol
from rlsched.ir.workload import Workload
from rlsched.targets import CpuTarget, Target

_C_TYPES = {
    "float32": "float", "float64": "double", "float16": "uint16_t", "bool": "uint8_t", "int32": "int32_t",
    "int64": "int64_t", "bfloat16": "uint16_t", "int16": "int16_t", "int8": "int8_t", "uint8": "uint8_t",
    "uint4": "uint8_t",
}  # fmt: skip
_IN_C = '#ifdef __cplusplus\nextern "C" {{\n#endif\n\n{}\n\n#ifdef __cplusplus\n}}\n#endif'
# The x86 extensions that generated code may use, as LLVM and __builtin_cpu_supports both name them.
_EXTENSIONS = {
    "sse": (),
    "avx2": ("avx2", "fma", "bmi2"),
    "avx512": ("avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512cd"),
}
_HOST_EXTENSIONS = (
    "sse3", "ssse3", "sse4.1", "sse4.2", "sse4a", "popcnt", "avx", "gfni", "avx512vbmi", "avx512vbmi2", "avx512vnni",
    "avx512ifma", "avx512bitalg", "avx512vpopcntdq",
)  # fmt: skip


def files(name: str, workload: Workload, target: Target, artifact: Artifact) -> dict[str, bytes]:
    """By their names. `name` starts each symbol, and is the only text of the user's in them."""
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise Error(f"{name!r} cannot name a C function; give a letter, then up to 99 letters, digits and underscores")
    api = _Interface(name, workload, artifact)
    if isinstance(target, CpuTarget):
        source = re.sub(r"@rlsched_(setup|run)\(", rf"@{name}_\1_frame(", artifact.source)
        return {f"{name}.h": api.cpu_header(target).encode(), f"{name}.o": compile_module(source, target)}
    return {
        f"{name}.h": api.cuda_header(variant_for(artifact.source, target.arch)).encode(),
        f"{name}.cu": api.cuda_source().encode(),
    }


def write(folder: Path, name: str, contents: Mapping[str, bytes]) -> list[Path]:
    """Nothing is written if any file of these names is not from an earlier export."""
    header, is_header = folder / f"{name}.h", starts_with(r"/\* A kernel from rlsched")
    tests = {
        ".h": is_header,
        ".o": lambda path: f"{name}_run_frame".encode() in path.read_bytes(),
        ".cu": lambda path: f"cudaError_t {name}_pack(".encode() in path.read_bytes(),
        ".bin": lambda _: header.is_file() and is_header(header),
    }
    paths = [folder / file for file in contents]
    for path in paths:
        check_overwrite(path, "rlsched export", tests[path.suffix])
    make_folder(folder)
    for path, content in zip(paths, contents.values(), strict=True):
        write_whole(path, content)
    return paths


class _Interface:
    def __init__(self, name: str, workload: Workload, artifact: Artifact) -> None:
        self.name, self.workload, self.artifact = name, workload, artifact
        self.constants = [workload.inputs[n] for n in workload.constants]

    def _signature(self, is_setup: bool, *more: str) -> str:
        inputs, outputs = (self.constants, ()) if is_setup else (self.workload.inputs, self.workload.outputs)
        arrays = [f"{'const ' * (b in inputs)}{_C_TYPES[b.dtype]} *{b.name}" for b in (*inputs, *outputs)]
        arrays += [f"int64_t {symbol.name}" for symbol in self.workload.symbols if not is_setup]
        parameters = ", ".join([*arrays, f"{'const ' * (not is_setup)}void *packed", "void *scratch", *more])
        return f"{self.name}_{'pack' if is_setup else 'run'}({parameters})"

    def _addresses(self, is_setup: bool) -> str:
        """The array that the generated code takes its arguments from."""
        buffers = self.workload.inputs + self.workload.outputs
        items = [f"(void *){b.name}" if not is_setup or b in self.constants else "0" for b in buffers]
        items += ["0" if is_setup else f"(void *)(intptr_t){symbol.name}" for symbol in self.workload.symbols]
        for base, sizes in (("packed", self.artifact.folded), ("scratch", self.artifact.scratch)):
            items += [f"(char *){base} + {offset}" for offset in _offsets(sizes)[:-1]]
        return f"    void *at[] = {{{', '.join(items)}}};\n    (void)packed, (void)scratch;"

    def _outside(self, is_setup: bool, action: Callable[[Symbol], str]) -> str:
        symbols = () if is_setup else self.workload.symbols
        return "".join(f"    if ({own.name} < {own.lo} || {own.name} > {own.hi}) {action(own)};\n" for own in symbols)

    def _header(self, needs: str, include: str, declarations: str) -> str:
        inputs, outputs = self.workload.inputs, self.workload.outputs
        roles = {
            outputs[n]: f", written in place: pass {inputs[at].name} again" for n, at in self.workload.updates.items()
        }

        def described(buffer: Buffer) -> str:
            role = ", a constant" * (buffer in self.constants) + roles.get(buffer, "")
            return f" *   {buffer.name}: {buffer.dtype}{list(buffer.dims)}{role}"

        name, macro = self.name, self.name.upper()
        usage = (
            f"Call {name}_pack once, and again whenever a constant changes; then {name}_run. `packed` and `scratch` "
            f"have the sizes below, and are aligned to {ALIGNMENT} bytes. Calls that run at the same time may share "
            f"`packed`, and each needs its own `scratch`. {needs} Arrays are dense and row-major, and no output may "
            "overlap another array, unless it says so here:"
        )
        return "\n".join([
            "/* A kernel from rlsched.",
            *(f" * {line}" for line in textwrap.wrap(usage, 110)),
            *map(described, self.workload.inputs + self.workload.outputs),
            *(f" *   {own.name}: from {own.lo} to {own.hi}" for own in self.workload.symbols),
            f" */\n#ifndef {macro}_RLSCHED_H\n#define {macro}_RLSCHED_H\n\n#include <stdint.h>\n{include}",
            f"#define {macro}_PACKED_BYTES {max(ALIGNMENT, _offsets(self.artifact.folded)[-1])}",
            f"#define {macro}_SCRATCH_BYTES {max(ALIGNMENT, _offsets(self.artifact.scratch)[-1])}\n",
            _IN_C.format(declarations),
            "\n#endif\n",
        ])  # fmt: skip

    def cpu_header(self, target: CpuTarget) -> str:
        name, features = self.name, target.llvm_features.split(",")
        needed = [*_EXTENSIONS.get(target.isa, ()), *(own for own in _HOST_EXTENSIONS if f"+{own}" in features)]
        needed += re.findall("^; needs (.+)", self.artifact.source, re.MULTILINE) if target.isa != "neon" else []
        tests = " &&\n           ".join(f'__builtin_cpu_supports("{own}")' for own in needed) or "1"
        message = f"{name} was built for {target.llvm_cpu}, whose instructions this CPU lacks; export it for this one"
        refusal = f'    if (!{name}_supported()) fputs("{message}\\n", stderr), abort();'

        def complaint(size: Symbol) -> str:
            return f'fputs("{name} takes a {size.name} from {size.lo} to {size.hi}\\n", stderr), abort()'

        parts = [f"static inline int {name}_supported(void) {{\n    return {tests};\n}}"]
        for is_setup, entry in ((True, f"{self.name}_setup_frame"), (False, f"{self.name}_run_frame")):
            body = f"{self._addresses(is_setup)}\n{refusal}\n{self._outside(is_setup, complaint)}    {entry}(at);"
            parts.append(f"void {entry}(void **);\nstatic inline void {self._signature(is_setup)} {{\n{body}\n}}")
        needs = (
            f"It was compiled for {target.llvm_cpu} ({target.isa}) and {target.threads} threads. "
            f"Both functions abort on a CPU where {name}_supported() is 0. Link {name}.o with -fopenmp -lm."
        )
        return self._header(needs, "#include <stdio.h>\n#include <stdlib.h>\n", "\n\n".join(parts))

    def _cuda_signature(self, is_setup: bool) -> str:
        return f"cudaError_t {self._signature(is_setup, 'cudaStream_t stream')}"

    def cuda_header(self, arch: str) -> str:
        # With -arch, nvcc would also compile for the plain architecture, which lacks its variant's instructions.
        option = f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}" if arch[-1] == "a" else f"-arch={arch}"
        needs = f"Compile {self.name}.cu with nvcc {option}. Pointers are to device memory, aligned to 16 bytes."
        declarations = "\n".join(f"{self._cuda_signature(is_setup)};" for is_setup in (True, False))
        return self._header(needs, "#include <cuda_runtime_api.h>\n", declarations)

    def cuda_source(self) -> str:
        kernels = self.artifact.source.replace('extern "C" __global__', "static __global__")
        parts = [f'#include "{self.name}.h"', kernels]
        for is_setup in (True, False):
            launches = "".join(_launch(own) for own in self.artifact.launches if own.is_setup == is_setup)
            body = f"{self._addresses(is_setup)}\n{launches}" if launches else ""
            body = self._outside(is_setup, lambda _: "return cudaErrorInvalidValue") + body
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
