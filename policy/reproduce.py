"""Make the package's CPU or GPU policy from the package's records. The same command resumes.

With --add, other training runs' timings join them first, and the policy is learned afresh from them all.
"""

import argparse
import contextlib
import dataclasses
import shutil
import tarfile
import tempfile
import time
from pathlib import Path

import rlsched
from rlsched.agents.models.inference import shipped_weights
from rlsched.agents.training.dataset import shipped_records, unpack
from rlsched.agents.training.runs import Run, open_for
from rlsched.agents.training.settings import Settings
from rlsched.errors import suggest
from rlsched.ir.collection import without_collection
from rlsched.ir.workload import Workload
from rlsched.measure.records import Record
from rlsched.targets import CpuTarget
from rlsched.workloads.specs import parse_spec
from rlsched.workloads.suites import larger

SETTINGS = Settings(
    updates=1500, cost_model_width=128, muon=1, first_fit_steps=500, fit_steps=10, replay=30000, policy_steps=20
)
OPERATORS_OF = {"depthwise": ["depthwise_conv2d"], "normalisation": ["layer_norm", "rms_norm", "group_norm"]}
# The CPU's policy also practises against the cost model on larger workloads, and on machines that nobody has timed.
LARGER = 160
DESCRIBED = [
    CpuTarget("described", isa, "", "", (l1 << 10, l2 << 10, 32 << 20), threads, runnable=False)
    for isa, l1, l2, threads in [
        ("avx512", 48, 2048, 2),
        ("avx512", 48, 1024, 4),
        ("avx512", 48, 2048, 16),
        ("avx2", 32, 512, 2),
        ("avx2", 32, 512, 8),
        ("neon", 64, 1024, 4),
    ]
]


@without_collection()
def gather(kind: str, out: Path, others: list[Path], without: list[str]) -> None:
    """A new run with the records, and no weights.

    A machine's speed differs from run to run, so a workload's timings on it all come from the run that has the most.
    """
    with tempfile.TemporaryDirectory() as folder:
        sources = [unpack(kind, Path(folder))] if shipped_records(kind).exists() else []
        if not (sources := sources + [open_for(other, kind) for other in others]):
            raise rlsched.Error(f"the package has no records for {kind}; train a run, and give it with --add")
        timed = list(dict.fromkeys(target for run in sources for target in run.targets + run.former_targets))
        workloads = [workload for run in sources for workload in run.train]
        workloads += map(parse_spec, larger()[:LARGER] if kind == "cpu" else ())
        cpus = {target.llvm_cpu for target in timed if isinstance(target, CpuTarget)}
        for name in {*without} - cpus - OPERATORS_OF.keys():
            raise rlsched.Error(f"the records have no family or CPU {name!r}; {suggest(name, [*OPERATORS_OF, *cpus])}")
        timed = [target for target in timed if getattr(target, "llvm_cpu", None) not in without]
        dropped = {name for family in without for name in OPERATORS_OF.get(family, ())}
        workloads = [own for own in dict.fromkeys(workloads) if own.name.partition(":")[0] not in dropped]
        targets, former = (DESCRIBED, timed) if kind == "cpu" else (timed, [])
        run = Run(out, list(targets), former, workloads, [], from_random=True, settings=SETTINGS)
        found: dict[tuple[Workload, str], list[Record]] = {}
        for source in sources:
            with contextlib.closing(source.records()) as theirs:
                for key in theirs.contents():
                    found[key] = max(found.get(key, []), theirs.find(*key), key=len)
    with contextlib.closing(run.records()) as records:
        for (workload, setting), own in found.items():
            records.add_all(workload, setting, own)
    run.save()


def pack(run: Run) -> None:
    """Only the workloads and targets that were timed."""

    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with contextlib.closing(run.records()) as records:
        workloads, targets = (list(dict.fromkeys(column)) for column in zip(*run.data(records), strict=True))
    with tempfile.TemporaryDirectory() as folder, tarfile.open(shipped_records(run.kind), "w:xz") as archive:
        dataclasses.replace(run, folder=Path(folder), targets=targets, former_targets=[], train=workloads).save()
        for path in (Path(folder, "run.json"), run.records_path):
            archive.add(path, path.name, filter=anonymous)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--out", type=Path, help="by default runs/policy, or runs/policy-cuda")
    parser.add_argument("--add", type=Path, nargs="+", default=[], metavar="RUN")
    parser.add_argument("--updates", type=int, default=SETTINGS.updates)
    parser.add_argument("--without", nargs="+", default=[], help="families, or CPUs such as znver3, not to learn from")
    parser.add_argument("--ship", action="store_true", help="replace the package's weights, and the records")
    options = parser.parse_args()
    if options.ship and options.without:
        parser.error("the package's policy learns from every timing; leave out --without or --ship")
    start, out = time.monotonic(), options.out or Path("runs/policy" if options.kind == "cpu" else "runs/policy-cuda")
    try:
        if not Run.exists(out):
            gather(options.kind, out, options.add, options.without)
        if (run := open_for(out, options.kind)).spent < options.updates:
            run = rlsched.train(out, learning=1, settings={"updates": options.updates})
    except rlsched.Error as error:
        parser.error(str(error))
    if options.ship:
        shutil.copy(run.weights, shipped_weights(run.kind))
        pack(run)
    print(f"{out} is ready, after {(time.monotonic() - start) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
