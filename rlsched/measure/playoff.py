"""Who takes part in a playoff, and how its times are made comparable with the stored ones."""

import math
import statistics
from collections.abc import Iterable, Sequence

from rlsched.measure.records import Record

# Of a kernel's time to the best: a new one plays within the first, and an earlier one is a yardstick within the second.
_CONTENDS, _CLOSE = 2.0, 1.5
_YARDSTICKS = 3
# A kernel as quick as this always plays: that costs little, and one stall can multiply its rough time.
_QUICK_SECONDS = 2e-3


def _within(ratio: float, records: Iterable[Record], everyone: Iterable[Record], seconds: float = 0) -> list[Record]:
    best = min((record.latency for record in everyone if record.latency), default=0)
    return [record for record in records if record.latency and record.latency <= max(ratio * best, seconds)]


def contenders(batch: Sequence[Record], earlier: Sequence[Record]) -> list[Record]:
    return _within(_CONTENDS, batch, [*earlier, *batch], _QUICK_SECONDS)


def yardsticks(earlier: Sequence[Record]) -> list[Record]:
    """The oldest good kernels, which show how far the machine's speed has drifted.

    The fastest will not do. Their times are lucky ones, and each batch would add its own luck to theirs.
    """
    return _within(_CLOSE, earlier, earlier)[:_YARDSTICKS]


def leaders(earlier: Sequence[Record], count: int) -> list[Record]:
    return sorted(_within(_CLOSE, earlier, earlier), key=lambda record: record.latency or 0)[:count]


def revised(
    batch: Sequence[Record], again: Sequence[Record], sticks: Sequence[Record], times: dict[str, float]
) -> list[Record]:
    """With the playoff's `times`, by code. They replace the batch's rough ones, and are averaged into the others."""
    scale = statistics.geometric_mean([(record.latency or 0) / times[record.code] for record in sticks] or [1])
    new = [r._replace(latency=scale * times.get(r.code, r.latency)) for r in batch if r.latency]
    return new + [r._replace(latency=math.sqrt((r.latency or 0) * scale * times[r.code])) for r in again]
