"""Time new shapes of every family on this machine, in a training run for `reproduce.py --add`. It resumes.

With --small, each core times its own one-thread kernels. That gives more timings, with less noise, but they teach
nothing of threads and little of caches.
"""

import argparse
import itertools
from pathlib import Path

import rlsched
from rlsched.workloads.families import CPU_FAMILIES, REWRITE_SCALE, Scale
from rlsched.workloads.specs import read_specs
from rlsched.workloads.suites import new_shapes

FAMILIES = (*CPU_FAMILIES, "ranges")
SMALL = Scale(25_000_000, 3 << 20, (1,))
_FIRST_SAMPLE = 1000  # Those below are left for `learning.py cliffs`.
_WORKLOADS_A_MINUTE = 30  # A third of them get a second visit. New workloads teach more than third visits do.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--sample", type=int, default=0, help="another number draws other shapes")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES, metavar="FAMILY")
    parser.add_argument("--file", type=Path, help="further spec strings, such as cliffs")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--start-from", help="a training run, in place of the package's policy")
    options = parser.parse_args()
    families = itertools.islice(itertools.cycle(options.families), round(_WORKLOADS_A_MINUTE * options.minutes) + 1)
    held_out, *specs = new_shapes(_FIRST_SAMPLE + options.sample, families, SMALL if options.small else REWRITE_SCALE)
    run = rlsched.train(
        options.out,
        specs + (read_specs(options.file) if options.file else []),
        held_out=[held_out],
        target="cpu:threads=1" if options.small else "cpu",
        start_from=options.start_from,
        minutes=options.minutes,
        learning=0.04,
        settings={"visit_kernels": 64, "visit_seconds": 3, "explore": 0.08},
    )
    print(f"{run.folder} has {run.figures['records']:.0f} timings of {len(run.train)} workloads")


if __name__ == "__main__":
    main()
