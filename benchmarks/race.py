"""rlsched against PyTorch eager, Inductor, ONNX Runtime and TVM MetaSchedule, on this machine's CPU.

Each workload is tuned in a new process, from an empty store. Every contender is checked against float64, and then all
are timed in alternating rounds, as calls from Python that allocate their result. Rows already in the folder's
results.json are kept, so a rerun resumes. Delete that file to race again: TVM's winners stay, and are timed afresh.
"""

import argparse
import functools
import json
import os
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import peers
import torch
from eager import Function, eager, operations
from race_report import TVMS, chart, table
from timing import own_core, side_by_side

import rlsched
from rlsched.backends.cpu.roofline import Roofline
from rlsched.files import write_whole
from rlsched.ir.reference import evaluate
from rlsched.ir.workload import Workload
from rlsched.schedule.access import pattern
from rlsched.targets import CpuTarget, resolve
from rlsched.workloads.specs import parse_spec
from rlsched.workloads.suites import PAPER, RACE, WIDER

QUICK = ("matmul", "matmul_odd", "conv_relu", "softmax", "attention")
PEERS = ("eager", "inductor", "onnx", "tvm", "trained-tvm")
# Beside TVM, searches of these many trials also race, to show how soon one passes it.
SHORTER = (0, 2, 8, 32)
# Long enough for every contender's idle threads to stop spinning.
PAUSE = 0.12


def random_inputs(workload: Workload) -> list[torch.Tensor]:
    return [torch.randn(buffer.shape).to(getattr(torch, buffer.dtype)) for buffer in workload.inputs]


@functools.cache
def tvm_cost_model(home: Path) -> Path:
    """Trained on each of the race's workloads at three quarters of its large sizes."""
    import tvm_peer

    problems = []
    for name, spec in RACE.items():
        other = re.sub(r"=(\d+)", lambda size: f"={n * 3 // 4 if (n := int(size[1])) >= 32 else n}", spec)
        found = eager(other, random_inputs(workload := parse_spec(other)))
        assert found
        problems.append(tvm_peer.Problem(name, found[1], tuple(workload.constants)))
    return tvm_peer.trained_cost_model(problems, home)


def tuned(spec: str, target: CpuTarget, trials: int, seed: int) -> rlsched.Kernel:
    """In a new process, so that its seconds gain nothing from an earlier search's workers, reference and caches."""
    with tempfile.TemporaryDirectory() as home, ProcessPoolExecutor(1, get_context("spawn")) as process:
        os.environ["RLSCHED_HOME"] = home
        return process.submit(rlsched.tune, spec, target=str(target), trials=trials, seed=seed).result()


def peers_of(
    name: str, function: Function, inputs: list[torch.Tensor], constants: tuple[int, ...], options: argparse.Namespace
) -> tuple[dict[str, peers.Call], dict[str, float]]:
    """Each peer's call, and the seconds that it took to tune or compile."""
    calls, seconds = {}, {}
    for peer in options.peers:
        start = time.monotonic()
        if peer == "eager":
            calls[peer] = functools.partial(function, *inputs)
        elif peer in TVMS:
            import tvm_peer

            cost_model = tvm_cost_model(options.tvm) if peer == "trained-tvm" else None
            calls[peer], seconds[peer] = tvm_peer.tuned(
                tvm_peer.Problem(name, inputs, constants), options.tvm, cost_model
            )
        else:
            calls[peer] = {"inductor": peers.inductor, "onnx": peers.onnx_runtime}[peer](function, inputs, constants)
            seconds[peer] = time.monotonic() - start
    return calls, seconds


def race(name: str, spec: str, target: CpuTarget, options: argparse.Namespace) -> dict[str, Any]:
    budgets = {f"rlsched at {n}": n for n in SHORTER if n < options.trials and TVMS & {*options.peers}}
    kernels = {own: tuned(spec, target, n, options.seed) for own, n in (budgets | {"rlsched": options.trials}).items()}
    inputs = random_inputs(workload := kernels["rlsched"].schedule.workload)
    calls = {own: functools.partial(kernel, *inputs) for own, kernel in kernels.items()}
    tuning = {own: kernel.report["tune_seconds"] for own, kernel in kernels.items()}
    # Peers get copies. A weight that a peer keeps a view of cannot be watched, and would be compared at each call.
    if found := eager(spec.removesuffix(f",dtype={options.dtype}"), [x.clone() for x in inputs]):
        function, operands = found
        others, seconds = peers_of(name, function, operands, tuple(workload.constants), options)
        calls, tuning = calls | others, tuning | seconds
        expected, flops = function(*(x.double() for x in operands)), operations(function, operands)
    else:
        expected = torch.from_numpy(evaluate(workload, [x.numpy() for x in inputs])[0])
        flops = 2 * max(stage.points for stage in workload.stages)
    # A polynomial such as exp's takes about as many multiply-adds as a stage's pattern counts for it.
    flops += sum(2 * cost * stage.points for stage in workload.stages if (cost := pattern(stage).cost) > 10)
    errors = {
        contender: (torch.as_tensor(call()).reshape(expected.shape) - expected).abs().max() / expected.abs().max()
        for contender, call in calls.items()
    }
    for contender, error in errors.items():
        if not error <= (1e-4 if options.dtype == "float32" else 2 * errors["eager"]):
            raise SystemExit(f"{contender} is wrong on {name}: its error is {error:.1e} of the largest output")

    roofline = Roofline(target, flops, sum(buffer.nbytes for buffer in workload.inputs + workload.outputs))
    timed = [*calls.values(), *roofline.probes()]
    for call in timed:
        call()  # Every pool's threads must exist before they are placed.
    with own_core():
        *times, fma, read = side_by_side(timed, options.rounds, 0.03, PAUSE)
    limit, bound = roofline.limit([statistics.median(fma), statistics.median(read)])
    row = {"spec": spec, "seconds": dict(zip(calls, times, strict=True)), "tuning": tuning}
    return row | {"limit": limit, "bound": bound, "moves": kernels["rlsched"].report["moves"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, help="runs/race by default, or runs/race-quick")
    parser.add_argument("--tvm", type=Path, default=Path("runs/race/tvm"), help="where TVM's winners are kept")
    parser.add_argument("--paper", action="store_true", help="the 52 shapes of the Ansor and MetaSchedule papers")
    parser.add_argument("--wider", action="store_true", help="those that Winograd and blocked attention apply to")
    parser.add_argument("--quick", action="store_true", help=f"only {', '.join(QUICK)}, against eager and onnx")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="names from the suite, or spec strings of your own")
    parser.add_argument("--peers", nargs="+", choices=PEERS)
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--trials", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.peers = options.peers or (["eager"] if options.paper else ["eager", "onnx"] if options.quick else PEERS)
    options.out = options.out or Path("runs/race-quick" if options.quick else "runs/race")
    suite = PAPER if options.paper else WIDER if options.wider else RACE
    names = options.only or (QUICK if options.quick else list(suite))
    if options.dtype != "float32":
        options.peers = ["eager", *(peer for peer in options.peers if peer == "inductor")]  # The others lack it.
        names = options.only or [name for name in names if name not in ("softmax", "layer_norm", "norm")]
    if TVMS & {*options.peers} and not set(names) <= set(RACE):
        parser.error("TVM has definitions for the race suite only; leave it out of --peers")

    target = resolve(options.target)
    assert isinstance(target, CpuTarget)
    torch.set_num_threads(target.threads)
    torch.set_grad_enabled(False)
    setting = f"{target.model}, {target}, PyTorch {torch.__version__} on {torch.backends.cpu.get_cpu_capability()}"
    setting += f", {options.trials} trials, against {', '.join(options.peers)}"
    suffix = f",dtype={options.dtype}" * (options.dtype != "float32")
    setting += suffix.replace(",dtype=", ", in ")
    path = options.out / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {"setting": setting, "rows": {}}
    if results["setting"] != setting:
        parser.error(f"{path} is from {results['setting']}; give another --out")
    options.out.mkdir(parents=True, exist_ok=True)
    for name in names:
        if name not in results["rows"]:
            results["rows"][name] = race(name, suite.get(name, name) + suffix, target, options)
            write_whole(path, json.dumps(results).encode())
            print(table({name: results["rows"][name]}).splitlines()[2], flush=True)
    report = f"{setting}\n\n{table(results['rows'])}\n"
    (options.out / "report.md").write_text(report)
    chart(results["rows"], options.out / "chart.svg")
    print(f"\n{report}\nThe table and a chart are in {options.out}.")


if __name__ == "__main__":
    main()
