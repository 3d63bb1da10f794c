"""What the back end did with a model."""

import collections
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Column, Table

from rlsched.frontend.tape import Value
from rlsched.graph.cuts import Cut
from rlsched.graph.fusion import Group
from rlsched.graph.kernels import Entry
from rlsched.tuning.progress import duration

LOST_TO_PYTORCH = "its kernels were slower than PyTorch's operators, or ran out of time; raise trials or seconds"
_NEVER_CALLED = (
    "the compiled model has not been called. A method such as generate calls the uncompiled forward; for that, write "
    'model.forward = torch.compile(model.forward, backend="rlsched")'
)
# These operators read a few rows of a table, so its size says nothing of their work.
_LOOKUPS = ("embedding", "_embedding_bag", "_embedding_bag_forward_only", "index", "index_select", "gather")


class Row(NamedTuple):
    """A distinct workload. The times are seconds for one of its `calls`, in PyTorch and as a kernel; None if untimed.

    `reason` says why PyTorch runs it, and is empty if the kernel does.
    """

    workload: str
    calls: int
    before: float | None
    after: float | None
    reason: str


@dataclass(eq=False)
class Summary:
    """What became of one graph at one shape.

    `uses` is by the position of a weight: why PyTorch computes with it, or "" if a kernel does.
    """

    left: Sequence[tuple[str, str]]
    rows: Sequence[Row] = ()
    uses: Mapping[int, str] = field(default_factory=dict)
    choices: Sequence[str] = ()

    @staticmethod
    def of(cut: Cut, entries: Sequence[Entry]) -> "Summary":
        tape, groups = cut.tape, cut.groups
        lost = {group for entry in entries if entry.comparison.reason for group in entry.groups}
        uses: dict[Value, str] = {}
        for group in sorted(groups, key=lambda own: not own.reason and own not in lost):
            if group.ops[0].name not in _LOOKUPS:
                use = LOST_TO_PYTORCH if group in lost else _with_remedy(group) if group.reason else ""
                uses |= dict.fromkeys(group.reads, use)
        for op in reversed(tape.folds):
            for use in [uses[ref.value] for ref in op.results if ref.value in uses]:
                uses |= {ref.value: use for ref in op.reads if ref.value not in uses}
        return Summary(
            [(op.name, group.reason) for group in groups if group.reason for op in group.ops],
            [
                Row(e.workload.name, len(e.groups), e.comparison.before, e.comparison.after, e.comparison.reason)
                for e in entries
            ],
            {position: uses[value] for position, value in tape.inputs.items() if value in uses},
            [f"{key}: {option}" for key, option in cut.taken.items()],
        )


def _with_remedy(group: Group) -> str:
    name = group.ops[0].name
    return f"{name} has no kernel, as {group.reason}; write it with the operators that docs/operators.md lists"


@dataclass
class Report:
    """It prints as a table. `served` counts the calls of graphs that ran in kernels, and `missed` the rest by reason.

    `left` counts what is not a workload, by (operator, why PyTorch runs it). `outside` names the submodules that were
    in no graph of the first call. `compared` is the bytes of weights that cannot be watched, and are read at each call.
    `measured` is the kernels that this process timed for the model, and `seconds` the time that compiling took.
    `choices` are the layouts and fusions that measured faster than the usual ones.
    """

    rows: list[Row] = field(default_factory=list)
    left: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)
    measured: int = 0
    seconds: float = 0.0
    served: int = 0
    missed: collections.Counter[str] = field(default_factory=collections.Counter)
    outside: list[str] = field(default_factory=list)
    compared: int = 0
    choices: list[str] = field(default_factory=list)

    def _add(self, summary: Summary) -> None:
        self.rows = sorted([*self.rows, *summary.rows], key=lambda row: -row.calls * (row.before or 0))
        self.left.update(summary.left)
        self.choices += summary.choices

    def to_json(self) -> dict[str, Any]:
        left = [{"operator": name, "reason": why, "count": count} for (name, why), count in self.left.most_common()]
        return vars(self) | {"rows": [row._asdict() for row in self.rows], "left": left, "missed": dict(self.missed)}

    def _table(self) -> list[str]:
        figures = [Column(title, justify="right") for title in ("count", "PyTorch", "kernel")]
        table = Table("workload", *figures, "", box=None, pad_edge=False)
        for name, calls, before, after, reason in self.rows:
            times = ["not timed" if seconds is None else duration(seconds) for seconds in (before, after)]
            table.add_row(name, str(calls), *times, reason and f"left to PyTorch: {reason}")
        text = io.StringIO()
        Console(file=text, width=1000, markup=False, emoji=False, color_system=None, force_jupyter=False).print(table)
        return [line.rstrip() for line in text.getvalue().splitlines()]

    def __str__(self) -> str:
        if not (self.served or self.missed):
            return _NEVER_CALLED
        lines = self._table() if self.rows else []
        lines += [f"chosen for the {choice}" for choice in self.choices]
        lines += [f"left to PyTorch: {count} x {name}, as {why}" for (name, why), count in self.left.most_common()]
        lines += [f"in no graph, so unused or run by PyTorch: {', '.join(self.outside)}"] * bool(self.outside)
        if self.compared:
            lines.append(
                f"{self.compared / 1e6:.3g} MB of weights are read again at each call, as a view of them or a CUDA "
                "graph is alive, or torch does not own their memory; drop the views, or set the option freeze"
            )
        lines.append(f"{self.served} of {self.served + self.missed.total()} calls of graphs ran in kernels")
        lines += [f"missed: {count} x {why}" for why, count in self.missed.most_common()]
        return "\n".join([*lines, f"{self.measured} kernels were timed, and compiling took {self.seconds:.1f} s"])


def merged(reports: Sequence[Report]) -> Report:
    """Of a model whose parts were compiled separately."""
    return Report(**{name: sum((vars(own)[name] for own in reports), zero) for name, zero in vars(Report()).items()})
