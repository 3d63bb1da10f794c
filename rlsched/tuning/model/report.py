"""What the back end did with a model."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rlsched.tuning.model.fusion import Group
from rlsched.tuning.model.kernels import Entry
from rlsched.tuning.progress import duration


class Row(NamedTuple):
    """A distinct workload. The times are seconds for one of its `calls`, in PyTorch and as a kernel; None if untimed.

    `reason` says why PyTorch runs it, and is empty if the kernel does.
    """

    workload: str
    calls: int
    before: float | None
    after: float | None
    reason: str


@dataclass
class Report:
    """It prints as a table. `left` counts what is not a workload, by (operator, why PyTorch runs it).

    `measured` is the kernels that this process timed for the model, and `seconds` the time that compiling took.
    """

    rows: list[Row] = field(default_factory=list)
    left: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)
    measured: int = 0
    seconds: float = 0.0

    def _add(self, groups: Sequence[Group], entries: Sequence[Entry]) -> None:
        for entry in entries:
            verdict = entry.verdict
            self.rows.append(Row(entry.workload.name, len(entry.groups), verdict.before, verdict.after, verdict.reason))
            self.measured += entry.measured
        self.rows.sort(key=lambda row: -row.calls * (row.before or 0))
        self.left.update((op.name, group.reason) for group in groups if group.reason for op in group.ops)

    def __str__(self) -> str:
        width = max([len("workload"), *(len(row.workload) for row in self.rows)])
        lines = [f"{'workload':{width}}  count     PyTorch      kernel"]
        for name, calls, *times, reason in self.rows:
            shown = "".join(
                f"{duration(seconds) if isinstance(seconds, float) else 'not timed':>12}" for seconds in times
            )
            lines.append(f"{name:{width}}  {calls:5}{shown}" + (f"  left to PyTorch: {reason}" if reason else ""))
        lines += [f"left to PyTorch: {count} x {name}, as {why}" for (name, why), count in self.left.most_common()]
        return "\n".join([*lines, f"{self.measured} kernels were timed, and compiling took {self.seconds:.1f} s"])
