"""`make demo`: train from random weights for two minutes, then tune a PyTorch function of an unseen shape."""

import itertools
import os
import statistics
import subprocess
import sys
import time

import torch
import torch.nn.functional as F

import rlsched


def layer(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return F.relu(F.linear(x, w, b))


def main(minutes: str = "2") -> None:
    run = next(name for n in itertools.count(1) if not os.path.exists(name := f"runs/demo-{n}"))
    print(f"Training for {minutes} minutes on real timings. To watch: .venv/bin/tensorboard --logdir runs")
    print("The greedy share is the policy's speed on shapes that it never trains on; the package's is 1.", flush=True)
    options = ["--start-from", "random", "--suite", "matmul", "--target", "cpu", "--minutes", minutes, "--out", run]
    subprocess.run([sys.executable, "-m", "rlsched", "train", *options], check=True)

    inputs = torch.randn(200, 300), torch.randn(720, 300), torch.randn(720)
    kernel = rlsched.tune(layer, inputs, policy=run, trials=32, constants=(1, 2))
    print(f"\nrelu(linear(x, w, b)), tuned in {kernel.report['tune_seconds']:.1f} s:\n\n{kernel.schedule}\n")
    torch.testing.assert_close(kernel(*inputs), layer(*inputs), rtol=1e-4, atol=1e-3)

    times: dict[str, list[float]] = {"rlsched": [], "PyTorch": []}
    for _ in range(200):
        for name, function in (("rlsched", kernel), ("PyTorch", layer)):
            function(*inputs)
            start = time.perf_counter()
            function(*inputs)
            times[name].append(time.perf_counter() - start)
    ours, theirs = map(statistics.median, times.values())
    print(f"rlsched {ours * 1e6:.0f} us, PyTorch {theirs * 1e6:.0f} us: {theirs / ours:.2f}x its speed, same result")


if __name__ == "__main__":
    main(*sys.argv[1:])
