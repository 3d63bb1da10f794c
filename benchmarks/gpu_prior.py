"""How well the GPU's analytic prior ranks configurations that other compilers have timed on real devices.

A share is the best configuration's time over that of the fastest among the prior's first one or eight. Random choice
takes as many. A configuration that rlsched's space lacks is never chosen, but may be the best. No GPU is needed.
"""

import argparse
import collections
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gpu_timings import KERNEL_TUNER, TRITON, Configuration, Problem, problems_in

from rlsched.cost.analysis import analysis_of
from rlsched.space import Space


class Shares(NamedTuple):
    first: float
    eight: float
    random_first: float
    random_eight: float
    ranked: float  # the share of the configurations that the space has


def predicted(space: Space, configuration: Configuration) -> float | None:
    """The logarithm of its seconds, if the space has it."""
    if configuration.choices is None:
        return None
    choices = {f"out0.{key}": value for key, value in configuration.choices.items()}
    wishes = {f"out0.{key}": value for key, value in configuration.wishes.items()}
    candidate = space.complete({"out0.epilogue": 1, "out0.slices": 1, **wishes, **choices})
    if candidate.reason or any(candidate.choices.get(key, value) != value for key, value in choices.items()):
        return None
    analysis = analysis_of(candidate, space.target)
    launches = {own.launch for own in analysis.counts}
    return analysis.log_seconds if [own.threads for own in launches] == [configuration.threads] else None


def expected_best(shares: Sequence[float], count: int) -> float:
    """Of so many, drawn at random and each once."""
    count = min(count, len(shares))
    weights = [math.comb(below, count - 1) for below in range(len(shares))]
    return float(np.average(sorted(shares), weights=np.array(weights, float)))


def judge(problem: Problem) -> Shares | None:
    """None if the space has no configuration. Of those with equal predictions, the slower rank first."""
    space, best = Space(problem.workload, problem.target), min(own.time for own in problem.configurations)
    pairs = [(predicted(space, own), best / own.time) for own in problem.configurations]
    if not (shares := [share for _, share in sorted(pair for pair in pairs if pair[0] is not None)]):
        return None
    chance = expected_best(shares, 1), expected_best(shares, 8)
    return Shares(shares[0], max(shares[:8]), *chance, len(shares) / len(pairs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="that holds the files, at any depth")
    parser.add_argument("--shapes", type=int, default=150, help="of each of Triton's tables")
    options = parser.parse_args()
    results: dict[str, list[Shares | None]] = collections.defaultdict(list)
    for problem in problems_in(options.folder, options.shapes):
        results[problem.source].append(judge(problem))
    if not results:
        parser.error(f"{options.folder} has none of {', '.join(KERNEL_TUNER | TRITON)}; see docs/gpu.md")
    print("| Timings | Shapes | In the space | Top 1 | Its worst tenth | Top 8 | Random 1 | Random 8 |")
    print("|---" * 8 + "|")
    for source, judged in results.items():
        # A shape for which the prior has no choice counts as a share of nothing.
        rows = [own or Shares(0, 0, 0, 0, 0) for own in judged]
        median = Shares(*map(statistics.median, zip(*rows, strict=True)))
        figures = median.ranked, median.first, np.quantile([own.first for own in rows], 0.1), *median[1:4]
        print(f"| {source} | {len(rows)} | {' | '.join(f'{own:.0%}' for own in figures)} |")


if __name__ == "__main__":
    main()
