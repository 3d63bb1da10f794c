"""The wall clock of `tune` in a new process with an empty store, after import, on kernels of about a millisecond."""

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


def seconds(spec: str, trials: int) -> float:
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, "-c", CHILD, spec, str(trials)]
        return float(subprocess.check_output(command, env=os.environ | {"RLSCHED_HOME": home}))


if __name__ == "__main__":
    for trials in (0, 8, 32):
        times = [seconds(spec, trials) for spec in SPECS]
        each = ", ".join(f"{own:.2f}" for own in times)
        print(f"{trials} trials: {statistics.geometric_mean(times):.2f} s, from {each}", flush=True)
