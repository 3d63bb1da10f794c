"""NEON kernels, linked by a cross compiler and run under qemu-user."""

import dataclasses
import shutil
import subprocess

import numpy as np
import pytest

from rlsched import backends
from rlsched.measure.check import answers_for
from rlsched.measure.comparison import mismatch
from rlsched.space import Space
from rlsched.targets import resolve
from rlsched.workloads.specs import parse_spec
from tests.backends.cpu.harness import random_inputs

COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
pytestmark = pytest.mark.skipif(not all(map(shutil.which, (COMPILER, QEMU))), reason=f"needs {COMPILER} and {QEMU}")

# Each argument is a buffer's size. All of them are filled from stdin, and written to stdout after the call.
DRIVER = """
#include <stdio.h>
#include <stdlib.h>
void rlsched_setup(void **), rlsched_run(void **);
int main(int count, char **sizes) {
  void *frame[count];
  for (int n = 1; n < count; n++) {
    size_t size = atol(sizes[n]);
    frame[n - 1] = aligned_alloc(64, size / 64 * 64 + 64);
    if (fread(frame[n - 1], 1, size, stdin) != size) return 1;
  }
  rlsched_setup(frame);
  rlsched_run(frame);
  for (int n = 1; n < count; n++) fwrite(frame[n - 1], 1, atol(sizes[n]), stdout);
}
"""


@pytest.mark.parametrize(
    "spec",
    [
        "linear:m=37,n=53,k=71,bias=1,activation=gelu",
        "conv2d:n=1,h=13,w=11,ci=5,co=19,kernel=3,stride=2,padding=1,bias=1,activation=relu",
        "depthwise_conv2d:n=1,h=9,w=23,c=7,kernel=3,padding=1",
        "layer_norm:m=11,n=101",
        "attention:b=3,seq=37,dim=18",
        "linear:m=37,n=53,k=71,dtype=bfloat16",
        "linear:m=37,n=53,k=71,dtype=float16",
        "matmul:m=37,n=53,k=71,dtype=int8",
        "quantized_linear:m=5,n=21,k=96,bits=4,group=32,dynamic=1",
    ],
)
def test_neon_kernels_give_the_reference(spec, tmp_path, monkeypatch):
    monkeypatch.setattr("rlsched.space.rules.cpu_instructions.works", lambda *_: True)
    target = dataclasses.replace(resolve("cpu:neon"), llvm_features="+dotprod,+bf16")
    workload, random = parse_spec(spec), np.random.default_rng(0)
    space, inputs = Space(workload, target), random_inputs(workload)
    drawn = [space.draw(lambda options: options[random.integers(len(options))]) for _ in range(8)]
    expected, slack, _ = answers_for(workload, inputs)[0]
    assert ("by neon." in str(space.default.schedule)) == any(own in spec for own in ("bfloat16", "int8", "dynamic"))
    (tmp_path / "driver.c").write_text(DRIVER)
    for candidate in [space.default, *[c for c in drawn if not c.reason][:2]]:
        artifact = backends.build(candidate.schedule, target)
        (tmp_path / "kernel.o").write_bytes(artifact.binary)
        link = [COMPILER, "-static", "-fopenmp", "driver.c", "kernel.o", "-lm", "-o", "kernel"]
        subprocess.run(link, cwd=tmp_path, check=True)
        poisoned = (*(own.nbytes for own in workload.outputs), *artifact.folded, *artifact.scratch)
        buffers = [array.tobytes() for array in inputs] + [b"\xff" * size for size in poisoned]
        command = [QEMU, tmp_path / "kernel", *(str(len(buffer)) for buffer in buffers)]
        after = subprocess.run(command, input=b"".join(buffers), stdout=subprocess.PIPE, check=True).stdout
        actual = np.frombuffer(after, expected.dtype, expected.size, sum(array.nbytes for array in inputs))
        assert not mismatch(actual, expected.ravel(), None, slack)
