"""The race suite on a GPU against PyTorch eager, and its fused and row operators against Inductor.

It runs in float32 with TF32 off, and the larger sizes also in bfloat16, as is long causal attention.
Each workload runs at its own size, and with sixteen times the batch or rows (square matmuls at 4096). Both sides
are captured in CUDA graphs and timed by events in alternating rounds, so neither pays for Python. Results are
checked against PyTorch in float64 first. The policy's first choice, with no trials, runs in the same
rounds. Rows already in the output file are kept, so a rerun resumes.
"""

import argparse
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from eager import Function, eager

import rlsched
from rlsched import backends
from rlsched.backends import cuda
from rlsched.runtime.arrays import torch_allocator
from rlsched.runtime.marks import address
from rlsched.workloads.suites import RACE, WIDER

# Inductor writes kernels of its own for these, and mostly calls eager's libraries for the rest.
FUSED = ("softmax", "layer_norm", "norm", "linear_gelu", "attention")


def cases() -> dict[str, str]:
    """Each label's spec."""
    found = {}
    for name in sorted(RACE, key=lambda name: FUSED.index(name) if name in FUSED else len(FUSED)):
        operator, first, rest = RACE[name].replace(":", ",").split(",", 2)
        key, size = first.split("=")
        found[name] = RACE[name]
        if name == "matmul_large":
            found["matmul_4096"] = "matmul:m=4096,n=4096,k=4096"
        elif name != "matmul":
            found[f"{name} x16"] = f"{operator}:{key}={16 * int(size)},{rest}"
    large = [label for label in found if label.endswith(("x16", "_large", "_4096"))]
    narrow = {f"{label} bf16": f"{found[label]},dtype=bfloat16" for label in large}
    return found | narrow | {"long_attention bf16": f"{WIDER['long_attention']},dtype=bfloat16"}


def timer(call: Callable[[], object], calls: int) -> Callable[[], float]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()  # The inputs were made on another stream.
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(calls):
            call()

    def seconds() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls

    return seconds


def without_folds(kernel: rlsched.Kernel, inputs: list[torch.Tensor]) -> Callable[[], object]:
    """A captured call would repack its constants at each replay, and the suite leaves that out of the timing."""
    tensors = [*inputs, kernel(*inputs)]
    executable = backends.load(kernel._artifact, kernel.target)
    assert isinstance(executable, cuda.Executable)
    executable.setup(list(map(address, tensors)))
    launch = executable.launcher(torch_allocator(inputs[0].device))
    return lambda: launch(torch.cuda.current_stream().cuda_stream, list(map(address, tensors)))


def inductor(function: Function) -> Function:
    torch.compiler.reset()
    return torch.compile(function, mode="max-autotune-no-cudagraphs", dynamic=False, fullgraph=True)


def called_from_python(call: Callable[[], object], calls: int) -> float:
    """Seconds for each of many calls with no graph, which is at least what Python takes to launch them."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


@torch.no_grad()
def race(spec: str, peer: str, trials: int, policy: Path | None) -> dict[str, Any]:
    """A second race finds its trials in the records, and measures none."""
    sides: dict[str, Callable[..., Any]] = {}
    if peer == "eager":
        sides["untimed"] = rlsched.tune(spec, target="cuda", trials=0, policy=policy)
    kernel = sides["rlsched"] = rlsched.tune(spec, target="cuda", trials=trials, policy=policy)
    inputs = [
        torch.randn(b.shape, dtype=getattr(torch, b.dtype), device="cuda") for b in kernel.schedule.workload.inputs
    ]
    function, _ = eager(spec, inputs)  # The suite is in PyTorch's layouts, so both sides take the same inputs.
    sides["peer"] = function if peer == "eager" else inductor(function)
    want = function(*(x.double() for x in inputs))
    given = {side: [x.clone() for x in inputs] for side in sides}
    tolerance = max(1e-4, 2 * torch.finfo(inputs[0].dtype).eps)
    for side, call in sides.items():
        if not (error := float((call(*given[side]) - want).abs().max() / want.abs().max())) < tolerance:
            raise ValueError(f"the result of {side} is wrong, by {error:.1e} of the largest output")
    calls = max(1, min(100, round(1e-3 / (kernel.latency or 1))))
    bound = {side: functools.partial(call, *given[side]) for side, call in sides.items()}
    timed = {side: without_folds(own, given[side]) for side, own in sides.items() if isinstance(own, rlsched.Kernel)}
    timers = {side: timer(call, calls) for side, call in (bound | timed).items()}
    rounds = [{side: seconds() for side, seconds in timers.items()} for _ in range(9)]
    times = {f"{side}_us": 1e6 * statistics.median(own[side] for own in rounds) for side in sides}
    for side in ("rlsched", "peer"):
        times[f"{side}_python_us"] = 1e6 * statistics.median(called_from_python(bound[side], calls) for _ in range(5))
    ratios = [own["peer"] / own["rlsched"] for own in rounds]
    spread = {"ratio": times["peer_us"] / times["rlsched_us"], "low": min(ratios), "high": max(ratios)}
    return {**kernel.report, **times, **spread}


def describe(row: dict[str, Any]) -> str:
    if "error" in row:
        return f"failed: {row['error']}"
    return (
        f"{row['rlsched_us']:8.1f} us against {row['peer_us']:8.1f} us: {row['ratio']:.2f}x ({row['low']:.2f} to "
        f"{row['high']:.2f}); {row['trials']} trials, {row['failed']} failed, in {row['tune_seconds']:.1f} s"
    )


def summarise(rows: list[dict[str, Any]], peer: str) -> None:
    print(f"{len(rows)} workloads were raced against {peer}. Geometric means of their speed to its:")
    titles = {"rlsched": "tuned", "untimed": "with no trials"}
    for side, title in titles.items():
        if ratios := [row["peer_us"] / row[f"{side}_us"] for row in rows if f"{side}_us" in row]:
            print(f"    {title}: {statistics.geometric_mean(ratios):.2f}x")
    if ratios := [row["peer_python_us"] / row["rlsched_python_us"] for row in rows]:
        print(f"    tuned, and both called from Python with no graph: {statistics.geometric_mean(ratios):.2f}x")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a JSON file")
    parser.add_argument("--policy", type=Path, help="a training run's folder; by default, what the package has")
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--minutes", type=float, default=6, help="start no workload after this")
    parser.add_argument("--only", nargs="+", choices=cases(), default=cases(), metavar="LABEL")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    setting = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.trials} trials"
    setting += f", policy from {options.policy}" if options.policy else ""
    results = json.loads(options.out.read_text()) if options.out.exists() else {"setting": setting}
    if results.get("setting") != setting:
        parser.error(f"{options.out} holds a race on {results.get('setting')}; give another file")
    deadline, failures = time.monotonic() + options.minutes * 60, 0
    print(setting)
    for peer in ("eager", "inductor"):
        rows = results.setdefault(peer, {})
        for label in (own for own in options.only if peer == "eager" or own.split()[0] in FUSED):
            if "ratio" not in rows.get(label, ()) and time.monotonic() < deadline:
                try:
                    rows[label] = race(cases()[label], peer, options.trials, options.policy)
                except Exception as error:  # Device time is scarce, so the other workloads still get their turn.
                    rows[label], failures = {"error": f"{type(error).__name__}: {error}"[:1000]}, failures + 1
                options.out.write_text(json.dumps(results, indent=1))
            if row := rows.get(label):
                print(f"{label:23} {peer:8} {describe(row)}")
        for dtype in ("float32", "bfloat16"):
            own = [row for label, row in rows.items() if "ratio" in row and ("bf16" in label) == (dtype == "bfloat16")]
            summarise(own, f"{peer} in {dtype}")
    if tuned := [row for row in results["eager"].values() if row.get("measured")]:
        rate = sum(row["measured"] for row in tuned) / sum(row["tune_seconds"] for row in tuned)
        print(f"{rate:.1f} measured candidates a second, guided by {tuned[0]['guide']}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
