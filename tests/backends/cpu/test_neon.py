"""NEON kernels, linked by a cross compiler and run under qemu-user."""

import shutil
import subprocess

import numpy as np
import pytest

from rlsched import backends
from rlsched.ir.reference import evaluate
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
    ],
)
def test_neon_kernels_give_the_reference(spec, tmp_path):
    workload, target, random = parse_spec(spec), resolve("cpu:neon"), np.random.default_rng(0)
    space, inputs = Space(workload, target), random_inputs(workload)
    drawn = [space.draw(lambda options: options[random.integers(len(options))]) for _ in range(8)]
    (expected,) = evaluate(workload, inputs)
    (tmp_path / "driver.c").write_text(DRIVER)
    for candidate in [space.default, *[c for c in drawn if not c.reason][:2]]:
        artifact = backends.build(candidate.schedule, target)
        (tmp_path / "kernel.o").write_bytes(artifact.binary)
        link = [COMPILER, "-static", "-fopenmp", "driver.c", "kernel.o", "-lm", "-o", "kernel"]
        subprocess.run(link, cwd=tmp_path, check=True)
        poisoned = (workload.outputs[0].nbytes, *artifact.folded, *artifact.scratch)
        buffers = [array.tobytes() for array in inputs] + [b"\xff" * size for size in poisoned]
        command = [QEMU, tmp_path / "kernel", *(str(len(buffer)) for buffer in buffers)]
        after = subprocess.run(command, input=b"".join(buffers), stdout=subprocess.PIPE, check=True).stdout
        actual = np.frombuffer(after, np.float32, expected.size, sum(array.nbytes for array in inputs))
        np.testing.assert_allclose(actual, expected.ravel(), rtol=0, atol=1e-4 * np.abs(expected).max())
