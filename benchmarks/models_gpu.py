"""Whole models on a GPU through torch.compile, beside eager PyTorch with and without a CUDA graph.

The models have their published shapes and random weights, so this needs no network. Calls are timed by the wall clock
in alternating rounds, and include Python. PyTorch's flags stay at their defaults, so float32 convolutions use TF32 on
both sides. Rows already in the output file are kept, so a rerun resumes.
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
import transformers
from race_gpu import called_from_python

import rlsched
from rlsched.graph.backend import backend

CASES = ("bert:bfloat16:1", "resnet-50:bfloat16:1", "bert:float32:1", "resnet-50:float32:1")
CASES += ("bert:bfloat16:32", "resnet-50:bfloat16:32")
_TOKENS = 128


def load(case: str) -> tuple[Callable[[torch.Tensor], torch.Tensor], torch.Tensor]:
    """Each call gives the same weights."""
    name, dtype, batch = case.split(":")
    torch.manual_seed(0)
    with torch.device("cuda"):
        if name == "bert":
            model, x = transformers.BertModel(transformers.BertConfig()), torch.randint(30000, (int(batch), _TOKENS))
        else:
            model = transformers.ResNetModel(transformers.ResNetConfig())
            x = torch.randn(int(batch), 3, 224, 224, dtype=getattr(torch, dtype))
    model = model.to(getattr(torch, dtype)).eval()
    return lambda x: model(x).last_hidden_state, x


@torch.no_grad()
def race(case: str, trials: int, policy: Path | None) -> dict[str, Any]:
    (ours, x), (function, _), began = load(case), load(case), time.monotonic()
    torch.compiler.reset()
    # By reference, as a checkout that is not installed has no entry point.
    fast = torch.compile(ours, backend=backend, options={"trials": trials, "policy": policy}, dynamic=False)
    fast(x)
    seconds, want = time.monotonic() - began, function(x).float()
    error = max(float((fast(x) - want).norm() / want.norm()) for _ in range(3))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function(x)
    sides = {"rlsched": functools.partial(fast, x), "eager": functools.partial(function, x), "graph": graph.replay}
    rounds = [{side: called_from_python(call, 10) for side, call in sides.items()} for _ in range(7)]
    times = {f"{side}_ms": 1e3 * statistics.median(own[side] for own in rounds) for side in sides}
    report = rlsched.report(fast)
    return {**times, "error": error, "compile_seconds": seconds, "served": report.served, "report": str(report)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a JSON file")
    parser.add_argument("--policy", type=Path, help="a training run's folder; by default, what the package has")
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--minutes", type=float, default=6, help="start no model after this")
    parser.add_argument("--only", nargs="+", default=CASES, metavar="MODEL:DTYPE:BATCH")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device")
    torch.backends.cudnn.benchmark = True
    setting = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.trials} trials"
    rows = json.loads(options.out.read_text()) if options.out.exists() else {"setting": setting}
    if rows.get("setting") != setting:
        parser.error(f"{options.out} holds a race on {rows.get('setting')}; give another file")
    deadline = time.monotonic() + options.minutes * 60
    print(setting)
    for case in options.only:
        if case not in rows and time.monotonic() < deadline:
            rows[case] = race(case, options.trials, options.policy)
            options.out.write_text(json.dumps(rows, indent=1))
        if row := rows.get(case):
            print(
                f"{case:22} {row['rlsched_ms']:6.2f} ms; eager {row['eager_ms']:6.2f}, and {row['graph_ms']:6.2f} as a "
                f"CUDA graph; differs by {row['error']:.1e}; compiled in {row['compile_seconds']:.0f} s"
            )
    return int(any(not row["served"] for case, row in rows.items() if case != "setting"))


if __name__ == "__main__":
    sys.exit(main())
