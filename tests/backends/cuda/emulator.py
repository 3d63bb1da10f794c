"""Runs generated CUDA source on the CPU, under sanitizers. It checks results, and says nothing about speed."""

import atexit
import functools
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from rlsched import backends
from rlsched.backends.cuda.helpers import definitions
from rlsched.measure.check import answers_for
from rlsched.measure.comparison import mismatch, scale_of
from rlsched.space.postprocs.verify import verify_cuda
from rlsched.targets import resolve
from tests.backends.cpu.harness import random_sizes, sizes_of

SM_90 = resolve("cuda:sm_90")
ORDERS = ("forward", "reverse")

_HERE = Path(__file__).parent
_FLAGS = [
    "-std=c++17",
    "-pipe",
    "-w",
    "-fno-exceptions",
    "-fsanitize=address,alignment,bounds,signed-integer-overflow",
    "-fno-sanitize-recover=all",
    "-fno-sanitize-address-use-after-scope",  # It triples the time to compile.
    "-ftrivial-auto-var-init=pattern",  # A register read before it is written holds -1.7e38.
]
# Fibers have stacks of their own, which the sanitizer's use-after-return check would replace.
_ENVIRONMENT = {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:symbolize=0"}
# The helpers that emulator.h has in place of PTX. A product's types are read from its instruction.
_EMULATED = (
    "to_float16", "from_float16", "copy_async", "commit_copies", "await_copies", "load_matrices", "begin_products",
    "commit_products", "await_products", "publish_shared", "pin",
)  # fmt: skip
_MMA = r"emulator::multiply(emulator::\1, emulator::\2, d, a, b);\n"


def _wgmma(found):
    columns, a, b, operands = found.groups()
    tiles = [f"{{{own}, {own[-2]}_across}}" for own in re.findall(r"described<.*?>\(.\)", operands)]
    first = "{}, a" if len(tiles) == 1 else f"{tiles[0]}, nullptr"
    return f"emulator::start_product(emulator::{a}, emulator::{b}, {columns}, d, {first}, {tiles[-1]});\n"


class EmulationError(AssertionError):
    """The source does not compile, faults, diverges, or gives a wrong result."""


def _execute(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | _ENVIRONMENT)
    if done.returncode:
        raise EmulationError(f"{Path(command[0]).name} ended with {done.returncode}: {done.stderr[:1500]}")


@functools.cache
def runtime():
    folder = tempfile.mkdtemp(prefix="rlsched-emulator-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    _execute("g++", "-std=c++17", "-O1", "-fPIC", "-w", "-c", _HERE / "emulator.cpp", "-o", f"{folder}/runtime.o")
    return f"{folder}/runtime.o"


def _for_host(source):
    """Only the inline PTX and declarations of shared memory are touched, as no macro can reach them."""
    for definition in definitions(_EMULATED):
        source = source.replace(definition, "")
    source = re.sub(r'asm\("mma\.sync.*?m16n8k\d+.row.col.\w+.(\w+).(\w+).*?\);\n', _MMA, source, flags=re.DOTALL)
    source = re.sub(r'asm volatile\("wgmma.*?m64n(\d+)k\d+.\w+.(\w+).(\w+)(.*?)\);\n', _wgmma, source, flags=re.DOTALL)
    source = re.sub(r"extern __shared__ .* (\w+)\[\];", r"char* \1 = emulator::dynamic_shared();", source)
    return re.sub(r"__shared__ .* (\w+)\[\d+\];", r"\g<0> emulator::poison_shared(\1, sizeof \1);", source)


def _program(artifact):
    lines = [_for_host(artifact.source), "void emulator::run_launches() {"]
    for launch in artifact.launches:
        grid, block = (", ".join(map(str, shape)) for shape in (launch.grid, launch.block))
        call = f"{launch.name}({', '.join(f'Argument{{{n}}}' for n in launch.arguments)})"
        lines.append(f"launch({{{grid}}}, {{{block}}}, {launch.shared_bytes}, [] {{ {call}; }});")
    return "\n".join([*lines, "}", ""])


def as_library(artifact, runtime_object):
    """With a library that the fake CuPy can load in place of the cubin. Its launches take their shapes as given."""
    lines = [_for_host(artifact.source), "using namespace emulator;", "void emulator::run_launches() {}"]
    for name, parameters in re.findall(r"^(\w+)\((.*)\) \{$", artifact.source, re.MULTILINE):
        kinds = ["Argument{{{}}}" if "*" in own else "(long long)buffers[{}]" for own in parameters.split(",") if own]
        arguments = ", ".join(kind.format(n) for n, kind in enumerate(kinds))
        lines.append(f'extern "C" void launch_{name}(Triple* grid, Triple* block, int bytes, void** pointers) {{')
        lines.append(f"buffers = pointers; launch(*grid, *block, bytes, [] {{ {name}({arguments}); }}); }}")
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "kernel.cpp"), Path(folder, "kernel.so")
        source.write_text("\n".join(lines))
        _execute(
            "g++", "-w", "-shared", "-fPIC", "-include", _HERE / "emulator.h", source, runtime_object, "-o", library
        )
        return replace(artifact, binary=library.read_bytes())


def emulate(artifact, workload, inputs):
    """The outputs for each of `ORDERS`. Whatever the kernels should write starts as NaN, or -1."""
    values = sizes_of(workload, inputs)
    workload = workload.at(values)
    given = [np.asarray(x, buffer.dtype).tobytes() for buffer, x in zip(workload.inputs, inputs, strict=True)]
    contents = given + [b"\xff" * buffer.nbytes for buffer in workload.outputs]
    contents += [np.int64(value).tobytes() for value in values.values()]
    contents += [b"\xff" * size for size in (*artifact.folded, *artifact.scratch)]
    for output, position in workload.updates.items():
        contents[len(given) + output] = given[position]
    with tempfile.TemporaryDirectory() as name:
        source, program = Path(name, "kernel.cpp"), Path(name, "kernel")
        source.write_text(_program(artifact))
        _execute("g++", *_FLAGS, "-include", _HERE / "emulator.h", source, runtime(), "-o", program)
        files, results = [Path(name, str(n)) for n in range(len(contents))], []
        for order in ORDERS:
            for file, content in zip(files, contents, strict=True):
                file.write_bytes(content)
            _execute(program, order, *files)
            if [file.read_bytes() for file in files[: len(given)]] != given:
                raise EmulationError("a kernel changed an input")
            outputs = zip(workload.outputs, files[len(given) :], strict=False)
            results.append([np.fromfile(file, buffer.dtype).reshape(buffer.shape) for buffer, file in outputs])
    return results


def random_inputs(workload, seed=0):
    generator = np.random.default_rng(seed)
    workload = workload.at(random_sizes(workload, generator))
    return [np.asarray(generator.standard_normal(buffer.shape), buffer.dtype) for buffer in workload.inputs]


def check_artifact(artifact, workload, inputs=None):
    """Raises unless both orders give the reference's outputs, and the same bits. Returns the outputs."""
    inputs = random_inputs(workload) if inputs is None else inputs
    expected, results = (
        answers_for(workload.at(sizes_of(workload, inputs)), inputs),
        emulate(artifact, workload, inputs),
    )
    for order, outputs in zip(ORDERS, results, strict=True):
        for actual, (wanted, slack, _) in zip(outputs, expected, strict=True):
            # Inputs are of order one, so a lone output that cancels to nearly zero is not held to its own size.
            if wrong := mismatch(actual, wanted, max(0.1, scale_of(wanted)), slack):
                raise EmulationError(f"wrong result in {order} order: {wrong}")
    if any(a.tobytes() != b.tobytes() for a, b in zip(*results, strict=True)):
        raise EmulationError("the result depends on the order of the threads")
    return results[0]


def check(schedule, inputs=None, target=SM_90):
    """Verifies, builds and emulates a schedule."""
    return check_artifact(backends.build(verify_cuda(schedule, target), target), schedule.workload, inputs)
