"""One kernel for a range of sizes, against a kernel tuned for each of twelve sizes in it. It resumes.

The sizes are drawn log-uniformly, a third of them primes, and none is one that the range's search times.
"""

import argparse
import json
import os
import random
import re
import statistics
import tempfile
from pathlib import Path

import torch
from timing import geometric_mean, own_core, side_by_side

import rlsched
from rlsched.workloads.specs import parse_spec
from rlsched.workloads.suites import RANGE_RACE


def sizes_in(spec: str, count: int) -> list[str]:
    """Specs of fixed sizes."""
    draw, found = random.Random(0), list[str]()
    timed = [list(sample.sizes.values()) for sample in parse_spec(spec).samples]

    def size(ends: re.Match[str]) -> str:
        lo, hi = int(ends[1]), int(ends[2])
        value = int(lo * ((hi + 1) / lo) ** draw.random())
        primes = (n for n in range(value, hi + 1) if n > 1 and all(n % d for d in range(2, n)))
        drawn.append(next(primes, value) if len(found) % 3 == 0 else value)
        return str(drawn[-1])

    while len(found) < count:
        drawn: list[int] = []
        if (fixed := re.sub(r"(\d+)\.\.(\d+)", size, spec)) not in found and sorted(drawn) not in map(sorted, timed):
            found.append(fixed)
    return found


def race(spec: str, trials: int, count: int) -> dict[str, float]:
    """By each fixed spec, the range's share of the speed of its own kernel."""
    shares, ranged, constants = {}, rlsched.tune(spec, trials=trials), dict[int, torch.Tensor]()
    for fixed in sizes_in(spec, count):
        own = rlsched.tune(fixed, trials=trials)
        workload = own.schedule.workload
        inputs = [torch.randn(buffer.shape) for buffer in workload.inputs]
        inputs = [constants.setdefault(n, x) if n in workload.constants else x for n, x in enumerate(inputs)]
        torch.testing.assert_close(ranged(*inputs), own(*inputs), rtol=1e-3, atol=1e-3)
        with own_core():
            times = side_by_side([lambda kernel=kernel, x=inputs: kernel(*x) for kernel in (ranged, own)], rounds=7)
        shares[fixed] = statistics.median(times[1]) / statistics.median(times[0])
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(RANGE_RACE), help=f"of {', '.join(RANGE_RACE)}, or specs")
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--sizes", type=int, default=12)
    parser.add_argument("--out", type=Path, default=Path("runs/ranges"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / f"trials-{options.trials}.json"
    rows = json.loads(path.read_text()) if path.exists() else {}
    for name in options.names:
        if name not in rows:
            with tempfile.TemporaryDirectory() as os.environ["RLSCHED_HOME"]:
                rows[name] = race(RANGE_RACE.get(name, name), options.trials, options.sizes)
            path.write_text(json.dumps(rows))
        worst = min(shares := rows[name], key=rows[name].get)
        print(
            f"{name}: {geometric_mean(shares.values()):.0%}; the worst is {shares[worst]:.0%}, at {worst}", flush=True
        )
    print(f"all: {geometric_mean(share for name in options.names for share in rows[name].values()):.0%}")


if __name__ == "__main__":
    main()
