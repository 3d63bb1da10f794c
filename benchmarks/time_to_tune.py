"""The wall clock of `tune` in a new process with an empty store, after import.

It is taken on kernels of about a millisecond, and with no trials on PyTorch's operators over a tensor of 256 MiB.
"""

import os
import statistics
import subprocess
import sys
import tempfile

SPECS = (
    "matmul:m=448,n=480,k=416",
    "linear:m=96,n=1280,k=720,bias=1,activation=gelu",
    "conv2d:n=1,h=40,w=40,ci=72,co=88,kernel=3,padding=1,bias=1,activation=relu",
    "softmax:b=12,m=400,n=400",
    "attention:b=8,seq=256,dim=64",
)
CHILD = """
import sys, time
from rlsched import tune
start = time.monotonic()
tune(sys.argv[1], target="cpu", trials=int(sys.argv[2]))
print(time.monotonic() - start)
"""


LARGE = ("torch.nn.functional.gelu(x)", "x.softmax(-1)", "x.sum(0)")
LARGE_CHILD = """
import sys, time, torch
from rlsched import tune
x, function = torch.randn(8192, 8192), eval("lambda x: " + sys.argv[1])
start = time.monotonic()
tune(function, (x,), trials=0)
print(time.monotonic() - start)
"""


def seconds(child: str, *arguments: object) -> float:
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, "-c", child, *map(str, arguments)]
        return float(subprocess.check_output(command, env=os.environ | {"RLSCHED_HOME": home}))


def show(label: str, times: list[float]) -> None:
    each = ", ".join(f"{own:.2f}" for own in times)
    print(f"{label}: {statistics.geometric_mean(times):.2f} s, from {each}", flush=True)


if __name__ == "__main__":
    for trials in (0, 8, 32):
        show(f"{trials} trials", [seconds(CHILD, spec, trials) for spec in SPECS])
    show("256 MiB", [seconds(LARGE_CHILD, own) for own in LARGE])
