"""Make the package's CPU or GPU policy from the records beside this file. The same command resumes.

With --measure, this machine first adds timings of its own, and the policy is learned afresh from them all.
"""

import argparse
import contextlib
import math
import shutil
import tarfile
import time
from pathlib import Path

import numpy as np
import torch
from collect_gpu import collect_into

import rlsched
from rlsched.agents.models.agent import Agent, one_thread
from rlsched.agents.models.inference import shipped_weights
from rlsched.agents.training.learner import Learner, Task
from rlsched.agents.training.runs import Run
from rlsched.targets import CpuTarget, resolve

FIT_EPOCHS, IMITATION_EPOCHS = 30, 12
PPO_UPDATES = {"cpu": 24, "cuda": 8}
OPERATORS_OF = {"depthwise": ["depthwise_conv2d"], "normalisation": ["layer_norm", "rms_norm", "group_norm"]}
# PPO also practises on these, against the cost model: (instruction set, L1, L2, threads).
DESCRIBED = [("avx512", 32, 1024, 2), ("avx512", 48, 1024, 1), ("avx512", 48, 2048, 8), ("avx2", 32, 512, 8)]


def records_of(kind: str) -> Path:
    return Path(__file__).with_name(f"{kind}-records.tar.xz")


def unpack(kind: str, out: Path, without: list[str]) -> None:
    with tarfile.open(records_of(kind)) as archive:
        archive.extractall(partial := out.with_name(f"{out.name}.partial"), filter="data")
    run, dropped = Run.open(partial), {name for family in without for name in OPERATORS_OF[family]}
    run.train = [workload for workload in run.train if workload.name.partition(":")[0] not in dropped]
    run.figures = {}
    run.save()
    partial.rename(out)


def measure_cpu(out: Path, minutes: float) -> None:
    """On one thread and on all, in the host's own instructions and in AVX2."""
    isas = dict.fromkeys([resolve("cpu").isa, "avx2"])  # type: ignore[union-attr]
    targets = [resolve(f"cpu:{isa}{threads}") for threads in ("", ",threads=1") for isa in isas]
    run = rlsched.train(out, suite="all", target=[t for t in targets if t.runnable], minutes=minutes, learning=0.1)
    run.figures.pop("ppo/updates", None)
    run.save()


def learn(run: Run) -> None:
    with contextlib.closing(run.records()) as records:
        data = {task: own for task, own in run.data(records).items() if len(own) > 1}
    done = int(run.figures.get("ppo/updates", -1))
    torch.manual_seed(done + 1)
    learner = Learner(agent := Agent("shipped") if done < 0 else run.agent(), np.random.default_rng(done + 1))

    def save(updates: int, figures: dict[str, float]) -> None:
        agent.save(run.weights)
        run.figures["ppo/updates"], run.rounds = updates, run.rounds + 1
        run.save()
        print(
            f"{updates} of {PPO_UPDATES[run.kind]}:", ", ".join(f"{k} {v:.3g}" for k, v in figures.items()), flush=True
        )

    if done < 0:
        figures = learner.fit(data, math.inf, FIT_EPOCHS) | learner.imitate(data, math.inf, IMITATION_EPOCHS)
        agent.save(run.weights_before_ppo)
        save(0, figures)
    described = [
        CpuTarget("described", isa, "", "", (l1 << 10, l2 << 10, 32 << 20), threads, runnable=False)
        for isa, l1, l2, threads in DESCRIBED
    ]
    practice = run.train if run.kind == "cpu" else []
    tasks = [*data, *(Task(workload, described[n % len(described)]) for n, workload in enumerate(practice))]
    for update in range(max(done, 0), PPO_UPDATES[run.kind]):
        save(update + 1, learner.reinforce(tasks, math.inf, updates=1))


def pack(run: Run) -> None:
    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(records_of(run.kind), "w:xz") as archive:
        for name in ("run.json", "records.sqlite"):
            archive.add(run.folder / name, name, filter=anonymous)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--out", type=Path, help="by default runs/policy, or runs/policy-cuda")
    parser.add_argument("--measure", type=float, metavar="MINUTES")
    parser.add_argument("--without", nargs="+", default=[], choices=OPERATORS_OF, help="families not to learn from")
    parser.add_argument("--ship", action="store_true", help="replace the package's weights, and the records")
    options = parser.parse_args()
    if options.ship and options.without:
        parser.error("the package's policy learns from every family; leave out --without or --ship")
    start = time.monotonic()
    options.out = options.out or Path("runs/policy" if options.kind == "cpu" else "runs/policy-cuda")
    if not Run.exists(options.out):
        unpack(options.kind, options.out, options.without)
    if (found := Run.open(options.out).kind) != options.kind:
        parser.error(f"{options.out} is a run for {found}; give --kind {found}, or another --out")
    if options.measure:
        (measure_cpu if options.kind == "cpu" else collect_into)(options.out, options.measure)
    with one_thread():
        learn(run := Run.open(options.out))
    if options.ship:
        shutil.copy(run.weights, shipped_weights(run.kind))
        pack(run)
    print(f"{options.out} is ready, after {(time.monotonic() - start) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
