"""MiniLM on a stream of padded batches of any size, beside eager and ONNX Runtime.

The first eight requests are not timed. The contenders then take turns on each request. Peak memory comes from a process
for each, and rlsched's finds its kernels stored.
"""

import argparse
import io
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from models import load, ours, timed

import rlsched

WARM_UP, REQUESTS = 8, 200


def stream() -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Batches of 1 to 16 sentences, of 5 to 128 tokens."""
    draw, requests = random.Random(0), []
    for number in range(REQUESTS):
        longest = int(5 * (129 / 5) ** draw.random())
        lengths = torch.tensor([draw.randint(5, longest) for _ in range(1 if number == 4 else draw.randint(1, 16))])
        mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
        requests.append((torch.randint(1000, 20000, mask.shape) * mask, mask))
    return requests


def onnx_runtime(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> Callable[..., Any]:
    import onnxruntime

    axes = {name: {0: "batch", 1: "length"} for name in ("tokens", "mask")}
    exported, options = io.BytesIO(), onnxruntime.SessionOptions()
    torch.onnx.export(
        model, inputs, exported, input_names=list(axes), dynamic_axes=axes, opset_version=20, dynamo=False
    )
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(exported.getvalue(), options, ["CPUExecutionProvider"])
    return lambda tokens, mask: torch.from_numpy(session.run(None, {"tokens": tokens.numpy(), "mask": mask.numpy()})[0])


def race(trials: int, peers: list[str]) -> None:
    model, requests = load("minilm", 1)[0], stream()
    contenders = {"rlsched": ours(model, trials), "eager": model}
    warming = sum(timed(lambda own=own: contenders["rlsched"](*own)) for own in requests[:WARM_UP])
    if "onnx" in peers:
        contenders["onnx"] = onnx_runtime(load("minilm", 1)[0], requests[0])
    report = rlsched.report(contenders["rlsched"])
    served, times, error = report.served, {name: list[float]() for name in contenders}, 0.0
    for start in range(WARM_UP, REQUESTS, 16):
        results = {}
        for name, call in contenders.items():
            time.sleep(0.1)  # The last one's threads stop spinning.
            for inputs in requests[start : start + 16]:
                began, results[name] = time.perf_counter(), call(*inputs)
                times[name].append(time.perf_counter() - began)
        error = max(error, *(float((own - results["eager"]).abs().max()) for own in results.values()))
    print(report, file=sys.stderr)
    print(f"{len({own[0].shape for own in requests})} shapes; the first {WARM_UP} requests took {warming:.0f} s")
    print(f"{report.served - served} of {REQUESTS - WARM_UP} later calls ran in kernels; largest error {error:.1e}")
    for name, own in times.items():
        print(f"{name}: {sum(own):.2f} s, {sum(own) / sum(times['rlsched']):.2f}x ours; slowest call {max(own):.3f} s")


def alone(trials: int) -> None:
    """Negative trials stand for eager."""
    model = load("minilm", 1)[0]
    call = model if trials < 0 else ours(model, trials)
    for inputs in stream():
        call(*inputs)
    print(json.dumps(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--peers", nargs="*", default=["onnx"])
    parser.add_argument("--child", choices=["race", "alone"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    if options.child:
        return race(options.trials, options.peers) if options.child == "race" else alone(options.trials)
    with tempfile.TemporaryDirectory() as os.environ["RLSCHED_HOME"]:
        command = [sys.executable, __file__, "--peers", *options.peers, "--child"]
        subprocess.run([*command, "race", f"--trials={options.trials}"], check=True)
        peaks = [
            json.loads(subprocess.check_output([*command, "alone", f"--trials={n}"])) for n in (options.trials, -1)
        ]
    print(f"peak memory: {peaks[0]:.0f} MB, {peaks[0] / peaks[1]:.2f}x eager's")
    return None


if __name__ == "__main__":
    main()
