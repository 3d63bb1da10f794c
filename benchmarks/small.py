"""Small calls: a kernel against eager, and the back end against torch.compile's own backend="eager".

Both back ends pay for torch.compile's guards, which are not ours to cut.
"""

import os
import statistics
import tempfile

import torch
from timing import own_core, side_by_side

import rlsched

CASES = {
    "leaky_relu of 16x16384": (torch.nn.LeakyReLU(), (16, 16384)),
    "linear of 8x64 to 64": (torch.nn.Linear(64, 64), (8, 64)),
    "linear of 32x128 to 128": (torch.nn.Linear(128, 128), (32, 128)),
}


def main() -> None:
    torch.set_grad_enabled(False)
    for name, (module, shape) in CASES.items():
        torch.compiler.reset()
        x = torch.randn(shape)
        ways = [rlsched.tune(module, (x,), trials=16), module]
        ways += [torch.compile(module, backend=backend) for backend in ("rlsched", "eager")]
        calls = [lambda way=way, x=x: way(x) for way in ways]
        for call in calls * 3:
            call()
        with own_core():
            kernel, eager, ours, theirs = map(statistics.median, side_by_side(calls))
        served = "by a kernel" if rlsched.report(ways[2]).served else "by PyTorch"
        print(
            f"{name}: a kernel takes {kernel * 1e6:.1f} us, {eager / kernel:.2f}x eager; the back end takes "
            f"{ours * 1e6:.1f} us {served}, {theirs / ours:.2f}x backend='eager'",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["RLSCHED_HOME"]:
        main()
