"""How the time to trace, to mask one step and to lower grows from a chain of 10 stages to one of 100."""

import time
from collections.abc import Callable
from typing import Any

import torch

from rlsched.envs.observation import TABLE
from rlsched.envs.state import State
from rlsched.lower import lower
from rlsched.targets import resolve
from rlsched.workloads.tracing import trace

# One layer, and the stages that it takes. The products stay at the root, and the row operators nest in one another.
LAYERS: dict[str, tuple[Callable[..., torch.Tensor], int]] = {
    "products": (lambda x, w: torch.relu(x @ w), 2),
    "rows": (lambda x, w: torch.softmax(x * w[0], -1), 5),
}


def seconds(chain: str, stages: int, rows: int) -> dict[str, float]:
    layer, length = LAYERS[chain]
    target, times = resolve("cpu"), {}

    def timed(name: str, function: Callable, *arguments: object) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        times[name] = time.perf_counter() - start
        return result

    def layers(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        for _ in range(stages // length):
            x = layer(x, w)
        return x

    workload = timed("trace", trace, layers, (torch.empty(rows, 64), torch.empty(64, 64))).workload
    start = timed("default schedule", State.start, workload, target)
    timed("mask of a decision", start.page, 0, TABLE)
    finished = start._replace(path=start.candidate)
    # A short chain has too few mutations to fill a page.
    mutations, _ = timed("mask of one mutation", finished.page, 0, TABLE)
    times["mask of one mutation"] /= len(mutations) - 1
    timed("mask in free mode", State.start(workload, target, free=True).page, 0, TABLE)
    timed("lower", lower, start.candidate.schedule, target)
    return times


def main() -> None:
    for chain in LAYERS:
        seconds(chain, 5, 16)
        # Each repeat has another size, so that no cache helps. The two lengths alternate, so that drift affects both.
        runs = [(seconds(chain, 10, 96 * n + 768), seconds(chain, 100, 96 * n + 1536)) for n in range(1, 6)]
        for name in runs[0][0]:
            few, many = (min(run[name] for run in side) for side in zip(*runs, strict=True))
            print(
                f"{chain}, {name}: {few * 1e3:.1f} ms at 10 stages, {many * 1e3:.1f} ms at 100: {many / few:.1f} times"
            )


if __name__ == "__main__":
    main()
