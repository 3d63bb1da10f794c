"""Linear layers in each narrow form of PyTorch's and torchao's, against eager and the hardware's limits. It resumes.

One row goes through copies of the layer that together are larger than the caches, beside a plain read of as many bytes.
More rows are timed beside a loop of the instruction that the kernel uses.
"""

import argparse
import copy
import json
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from timing import geometric_mean, own_core, side_by_side
from torchao import quantization as ao

import rlsched
from rlsched import backends
from rlsched.backends.artifact import Place
from rlsched.backends.cpu.peak import FmaLoop
from rlsched.backends.cpu.roofline import Roofline
from rlsched.runtime.kernel import Kernel
from rlsched.targets import CpuTarget, resolve
from rlsched.workloads.suites import NARROW_RACE

CONFIGS = {
    "int8 weights": ao.Int8WeightOnlyConfig(),
    "int8": ao.Int8DynamicActivationInt8WeightConfig(),
    "int4 weights": ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(32)),
    "int8 by int4": ao.Int8DynamicActivationIntxWeightConfig(
        weight_dtype=torch.int4, weight_granularity=ao.PerGroup(32)
    ),
}
BEYOND_CACHES, STEPS = 160 << 20, 200_000


def layer_of(form: str, n: int, k: int) -> tuple[torch.nn.Module, torch.dtype, int]:
    """With the dtype of its input, and the bytes of its weights when int4 takes four bits."""
    layer = torch.nn.Linear(k, n, bias=False)
    if form not in CONFIGS:
        return layer.to(dtype := getattr(torch, form)), dtype, 2 * n * k
    ao.quantize_(layer, CONFIGS[form])
    weight: Any = layer.weight
    parts = [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]
    return layer, torch.float32, sum(part.nbytes for part in parts) - n * k // 2 * ("int4" in form)


def chained(kernel: Kernel, x: torch.Tensor, count: int) -> Callable[[], object]:
    """Copies of the kernel with weights of their own, in one native call, as a compiled model runs its layers."""
    loaded, held, calls = backends.load(kernel._artifact, kernel.target), [], []
    outputs = [torch.empty(own.nbytes, dtype=torch.uint8) for own in kernel.schedule.workload.outputs]
    for _ in range(count):
        held.append(tensors := [x, *(own.detach().clone() for own in kernel._bound), *outputs])
        (executable := copy.copy(loaded)).setup(addresses := [own.data_ptr() for own in tensors])
        calls.append((executable, [Place(0, address) for address in addresses]))
    run, scratch = backends.chain(calls, kernel.target), torch.empty(kernel._artifact.scratch[0] + 1, dtype=torch.uint8)
    return lambda: (run([0, scratch.data_ptr()]), held)


def race(form: str, m: int, n: int, k: int, target: CpuTarget, trials: int) -> dict[str, Any]:
    layer, dtype, nbytes = layer_of(form, n, k)
    x = torch.randn(m, k).to(dtype)
    kernel = rlsched.tune(layer, (x,), target=str(target), trials=trials)
    intrinsic = next((nest.intrinsic for nest in kernel.schedule.nests.values() if nest.intrinsic), None)
    row = {"packed": sum(kernel._artifact.folded) / nbytes, "instruction": intrinsic.name if intrinsic else "fma"}
    calls: list[Callable[[], object]] = [lambda: kernel(x), lambda: layer(x)]
    if m == 1:
        count = -(-BEYOND_CACHES // nbytes)
        calls += [chained(kernel, x, count), Roofline(target, 1, count * nbytes).probes()[1]]
    else:
        loop = FmaLoop(target, intrinsic)
        calls += [lambda: loop.seconds(STEPS)]
    for call in calls:
        call()
    with own_core():
        ours, eager, *others = map(statistics.median, side_by_side(calls, 3 if m * n * k > 1e8 else 7))
    share = others[1] / others[0] if m == 1 else 2 * m * n * k / ours / (loop.operations(STEPS) / others[0])
    return row | {"seconds": ours, "eager": eager / ours, "share": share}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    forms = list(dict.fromkeys(form for form, *_ in NARROW_RACE))
    parser.add_argument("--forms", nargs="+", choices=forms, default=forms)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 8, 256])
    parser.add_argument("--outputs", nargs="+", type=int, default=[1536, 2048, 4096], help="picks among the weights")
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--out", type=Path, default=Path("runs/narrow"))
    options, target = parser.parse_args(), resolve("cpu")
    assert isinstance(target, CpuTarget)
    torch.set_grad_enabled(False)
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / f"trials-{options.trials}.json"
    rows = json.loads(path.read_text()) if path.exists() else {}
    for form, m in ((form, m) for form in options.forms for m in options.rows):
        cases = [case for case in NARROW_RACE if case[:2] == (form, m) and case[2] in options.outputs]
        for case in (case for case in cases if str(case) not in rows):
            with tempfile.TemporaryDirectory() as os.environ["RLSCHED_HOME"]:
                rows[str(case)] = race(*case, target, options.trials)
            path.write_text(json.dumps(rows))
        own = [rows[str(case)] for case in cases]
        shares, instructions = ", ".join(f"{row['share']:.0%}" for row in own), {row["instruction"] for row in own}
        print(
            f"{form}, {m} rows: {geometric_mean(row['eager'] for row in own):.1f}x eager; {shares} of "
            f"{'memory bandwidth' if m == 1 else 'the peak of ' + ' or '.join(sorted(instructions))}; "
            f"packed in {max(row['packed'] for row in own):.2f} of the weights' bytes",
            flush=True,
        )


if __name__ == "__main__":
    main()
