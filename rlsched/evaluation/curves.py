"""A comparison's rows as tables and a chart. Means are geometric, and intervals resample the workloads."""

import io
import re
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

Rows = Sequence[dict[str, Any]]


def _logs(rows: Rows, what: str, method: str) -> np.ndarray:
    """By workload and budget, averaged over the seeds."""
    return np.log([row[what][method] for row in rows]).mean(1)


def summary(rows: Rows, what: str, method: str) -> np.ndarray:
    return _with_interval(_logs(rows, what, method))


def _with_interval(logs: np.ndarray) -> np.ndarray:
    """The mean and the ends of its 95% interval, for each budget."""
    resampled = logs[np.random.default_rng(0).integers(len(logs), size=(1000, len(logs)))].mean(1)
    return np.exp([logs.mean(0), *np.quantile(resampled, (0.025, 0.975), axis=0)])


def _table(head: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in (head, ["---"] * len(head), *lines))


def _cell(text: str) -> str:
    """Escape text for a Markdown cell. A method may be named after a folder, so its name can hold any character."""
    return re.sub(r"[\\|<*`\[]", r"\\\g<0>", " ".join(text.split()))


def tables(rows: Rows, budgets: Sequence[int]) -> str:
    logs = {method: _logs(rows, "share", method) for method in rows[0]["share"]}
    head, speeds, leads = [f"{trials} trials" for trials in budgets], [], []
    leader = "policy" if "policy" in logs else next(iter(logs))
    for method, own in logs.items():
        cells = zip(*_with_interval(own), summary(rows, "seconds", method)[0], strict=True)
        shares = ["{:.0%} ({:.0%} to {:.0%}), {:.1f} s".format(*cell) for cell in cells]
        speeds.append([method, *shares, f"{np.exp(own[:, 0].min()):.0%}"])
        if method != leader:
            ratios = _with_interval(logs[leader] - own).T
            leads.append([method, *("{:.2f} ({:.2f} to {:.2f})".format(*cell) for cell in ratios)])
    regrets = [
        [name, *(f"{np.mean([row['regret'][name][f'top{k}_regret'] for row in rows]):.1%}" for k in (1, 8))]
        for name in rows[0]["regret"]
    ]
    return "\n\n".join([
        f"Share of the best known speed on {len(rows)} workloads, with its 95% interval, and the time to tune:",
        _table(["method", *head, "worst at 0 trials"], speeds),
        f"The long evolution's own winner reaches {statistics.geometric_mean(row['long_share'] for row in rows):.0%}.",
        *([_table([f"{leader}, times as fast as", *head], leads)] if leads else []),
        _table(["cost model", "top-1 regret", "top-8 regret"], regrets),
    ])  # fmt: skip


def chart(rows: Rows, budgets: Sequence[int]) -> bytes:
    """As SVG."""
    import matplotlib
    from matplotlib.figure import Figure

    figure, image = Figure(figsize=(9, 4), layout="constrained"), io.BytesIO()
    by_trials, by_seconds = figure.subplots(1, 2, sharey=True)
    for method in rows[0]["share"]:
        # Matplotlib reads $ as the start of a formula, and hides labels that start with an underscore.
        label = " " + method.replace("$", r"\$")
        mean, low, high = 100 * summary(rows, "share", method)
        for axes, x in ((by_trials, np.arange(len(budgets))), (by_seconds, summary(rows, "seconds", method)[0])):
            (line,) = axes.plot(x, mean, marker="o", markersize=3, label=label if axes is by_trials else None)
            axes.fill_between(x, low, high, color=line.get_color(), alpha=0.1, linewidth=0)
            axes.grid(alpha=0.3)
    by_trials.set_xticks(range(len(budgets)), map(str, budgets))
    by_trials.set(xlabel="trials", ylabel="% of the best known speed")
    by_seconds.set(xlabel="seconds", xscale="log")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()
