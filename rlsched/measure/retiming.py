"""Which kernels are re-timed, and how their new times are made comparable with the stored ones."""

import math
import statistics
from collections.abc import Iterable, Sequence

from rlsched.measure.records import Record
from rlsched.measure.stalls import Stalled

# Limits on a kernel's time over the best time. A new kernel is re-timed within the first, and an earlier kernel can be
# a baseline or be shortlisted within the second.
_PROMISING, _CLOSE = 2.0, 1.5
_BASELINES = 3
# A kernel this quick is always re-timed: that costs little, and one stall can multiply its first, rough time.
_QUICK_SECONDS = 2e-3
# Two times of one kernel that differ by this ratio show a stalled thread and not drift, so the shorter is kept.
_STALL = 3.0


def _within(ratio: float, records: Iterable[Record], everyone: Iterable[Record], seconds: float = 0) -> list[Record]:
    best = min((record.latency for record in everyone if record.latency), default=0)
    return [record for record in records if record.latency and record.latency <= max(ratio * best, seconds)]


def promising(batch: Sequence[Record], earlier: Sequence[Record]) -> list[Record]:
    close = _within(_PROMISING, batch, [*earlier, *batch], _QUICK_SECONDS)
    return close + [record for record in stalled(batch) if record not in close]


def stalled(records: Iterable[Record]) -> list[Record]:
    return [record for record in records if isinstance(record.latency, Stalled)]


def baselines(earlier: Sequence[Record]) -> list[Record]:
    """The oldest good kernels, which show how far the machine's speed has drifted.

    The fastest kernels would be poor baselines: their times are biased low, and the bias would grow with each batch.
    """
    return _within(_CLOSE, earlier, earlier)[:_BASELINES]


def fastest(earlier: Sequence[Record], count: int) -> list[Record]:
    return sorted(_within(_CLOSE, earlier, earlier), key=lambda record: record.latency or 0)[:count]


def shortlist(own: Sequence[Record], others: Sequence[Record], count: int) -> list[Record]:
    """The kernels to re-time for the winner: a search's fastest `count`, two of other searches, and the last winner."""
    others = _within(_CLOSE, others, own, 0 if own else math.inf)
    close = fastest(own, count) + fastest(others, 2)
    return close + [record for record in (*own, *others) if record.retimed and record not in close]


def best(records: Sequence[Record]) -> Record | None:
    """The last winner, unless a far faster kernel has been found since. Without a winner, the fastest."""
    if (quickest := min(records, key=lambda record: record.latency or 0, default=None)) is None:
        return None
    limit = _CLOSE * (quickest.latency or 0)
    return next((r for r in records if r.retimed and min(r.retimed, r.latency or 0) <= limit), quickest)


def revised(
    batch: Sequence[Record], again: Sequence[Record], baselines: Sequence[Record], times: dict[str, float]
) -> list[Record]:
    """The records, updated with the re-timed `times` (by code) after scaling for the baselines' drift.

    The new times replace the rough ones of `batch`, and are averaged with those of `again`.
    """
    times = {code: seconds for code, seconds in times.items() if not isinstance(seconds, Stalled)}
    drifts = [(record.latency or 0) / times[record.code] for record in baselines if record.code in times]
    scale = statistics.geometric_mean([drift for drift in drifts if 1 / _STALL < drift < _STALL] or [1])

    def settled(record: Record, before: float, trust: float) -> Record:
        now = scale * times[record.code] if record.code in times else before
        if isinstance(record.latency, Stalled):
            return record._replace(latency=now) if record.code in times else record
        is_stall = not 1 / _STALL < now / before < _STALL
        return record._replace(latency=min(before, now) if is_stall else now * (before / now) ** trust)

    new = [settled(record, scale * record.latency, 0) for record in batch if record.latency]
    return new + [settled(record, record.latency, 0.5) for record in again if record.latency]
