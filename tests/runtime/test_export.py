"""Kernels outside the tuner: in C programs, and inside torch.compile."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import rlsched
from rlsched.cli import main
from tests.backends.cuda import emulator

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs gcc and g++")

# Reads x from its input, and writes both results to its output.
PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include "layer.h"
#include "other.h"

int main(void) {
    float *x = (float *)malloc(40 * 24 * 4), *w = (float *)malloc(48 * 24 * 4), *y = (float *)malloc(41 * 48 * 4);
    void *packed = aligned_alloc(64, LAYER_PACKED_BYTES), *scratch = aligned_alloc(64, LAYER_SCRATCH_BYTES);
    if (!fread(x, 40 * 24 * 4, 1, stdin) || !fread(w, 48 * 24 * 4, 1, fopen("layer.in1.bin", "rb"))) return 1;
    layer_pack(w, packed, scratch STREAM);
    layer_run(x, w, y, y + 40 * 48, packed, scratch STREAM);
    fwrite(y, 40 * 48 * 4 + 40 * 4, 1, stdout);
    fflush(stdout);
    _Exit(0);
}
"""
WEIGHT = torch.randn(48, 24, generator=torch.Generator().manual_seed(0))


def layer(x):
    y = torch.relu(x @ WEIGHT.T)
    return y, y.sum(1)


def check_program(folder, *command):
    x = torch.randn(40, 24)
    subprocess.run([*command, "-o", "program"], cwd=folder, check=True)
    written = subprocess.check_output(folder / "program", input=x.numpy().tobytes(), cwd=folder)
    np.testing.assert_allclose(
        np.frombuffer(written, np.float32), torch.cat([y.flatten() for y in layer(x)]), atol=1e-3
    )


@needs_compiler
def test_a_c_program_links_two_kernels_and_gets_the_result(tmp_path):
    kernel = rlsched.tune(layer, [torch.empty(40, 24)], target="cpu", trials=0)
    kernel.save(tmp_path / "saved.json")
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(tmp_path / "saved.json"), "--out", str(tmp_path), "--name", "layer"])
    assert [path.name for path in kernel.export(tmp_path, "other")] == ["other.h", "other.o", "other.in1.bin"]
    (tmp_path / "main.c").write_text(PROGRAM.replace(" STREAM", ""))
    check_program(tmp_path, "gcc", "-std=c11", "-Wall", "-Werror", "main.c", "layer.o", "other.o", "-fopenmp", "-lm")
    if kernel.target.isa.startswith("avx"):
        older = "-D__builtin_cpu_supports(name)=0"
        subprocess.run(["gcc", older, "main.c", "layer.o", "-fopenmp", "-lm"], cwd=tmp_path, check=True)
        ended = subprocess.run("./a.out", input=bytes(4000), cwd=tmp_path, capture_output=True)
        assert ended.returncode and b"whose instructions this CPU lacks" in ended.stderr


@needs_compiler
def test_the_cuda_launch_function_gets_the_result_in_the_emulator(tmp_path):
    kernel, here = rlsched.tune(layer, [torch.empty(40, 24)], target="cuda:sm_90", trials=0), Path(emulator.__file__)
    source = kernel.export(tmp_path, "layer")[1]
    kernel.export(tmp_path, "other")
    source.write_text(emulator._for_host(source.read_text()))
    main_source = PROGRAM.replace(" STREAM", ", 0").replace("int main", "void emulator::run_launches() {}\nint main")
    (tmp_path / "main.cpp").write_text(main_source.replace("int main", 'extern "C" int __wrap_main'))
    flags = ["-w", "-I", here.parent / "fake", "-include", here.with_suffix(".h"), "-Wl,--wrap=main"]
    check_program(tmp_path, "g++", *flags, emulator.runtime(), "main.cpp", "-x", "c++", source)


@pytest.mark.parametrize("name", ["", "2x", "a b", 'a"*/', "../up", "行"])
def test_a_name_must_be_one_that_c_takes(tmp_path, name):
    kernel = rlsched.tune("row_sum:m=4,n=4", target="cuda:sm_90", trials=0)
    with pytest.raises(rlsched.Error, match="cannot name a C function"):
        kernel.export(tmp_path / "out", name)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("backend", ["aot_eager", "rlsched"])
def test_a_kernel_stays_inside_a_compiled_graph(backend):
    torch.compiler.reset()
    kernel, x = rlsched.tune(layer, [torch.empty(40, 24)], target="cpu", trials=0), torch.randn(24, 40)

    def function(inner, x):
        y, sums = inner(x.T.sin())
        return y + sums[:, None]

    options = {"options": {"trials": 0}} if backend == "rlsched" else {}
    fast = torch.compile(lambda x: function(kernel, x), backend=backend, fullgraph=True, **options)
    for scale in (1, 2):
        torch.testing.assert_close(fast(x * scale), function(layer, x * scale), atol=1e-3, rtol=0)
    with pytest.raises(rlsched.Error, match="needs a gradient"):
        torch.compile(lambda x: kernel(x), backend="aot_eager")(torch.randn(40, 24, requires_grad=True))
