"""A race's rows as a table and a chart. A ratio is a peer's median time over rlsched's, so above 1 is a win."""

import statistics
from pathlib import Path
from typing import Any

from timing import geometric_mean, speed_ratio

Rows = dict[str, dict[str, Any]]
LABELS = {"eager": "eager", "inductor": "Inductor", "onnx": "ONNX Runtime", "tvm": "TVM"}
TVMS = {"tvm", "trained-tvm"}


def _with_the_better_tvm(row: dict[str, Any]) -> dict[str, Any]:
    """As "tvm", the search that found the faster kernel."""
    if not (raced := TVMS & row["seconds"].keys()):
        return row
    better = min(raced, key=lambda own: statistics.median(row["seconds"][own]))
    return row | {part: row[part] | {"tvm": row[part][better]} for part in ("seconds", "tuning")}


def _to_pass(row: dict[str, Any]) -> float | None:
    """The seconds of the shortest search whose kernel is at least as fast as TVM's."""
    times = row["seconds"]
    ours = [own for own in times if own.startswith("rlsched") and speed_ratio(times[own], times["tvm"]) >= 1]
    return min((row["tuning"][own] for own in ours), default=None)


def _passing(ours: float | None, theirs: float, mark: str = "") -> str:
    """The seconds to pass TVM, with their share of TVM's own."""
    return f"{ours:.2f} ({mark}1/{theirs / ours:.0f}{mark})" if ours else "never"


def _ratios(row: dict[str, Any]) -> dict[str, tuple[float, float]]:
    """For each peer: the ratio, and half the range between the quartiles of the rounds' own ratios."""
    ours, found = row["seconds"]["rlsched"], {}
    for peer in LABELS.keys() & row["seconds"].keys():
        theirs = row["seconds"][peer]
        low, _, high = statistics.quantiles([other / own for own, other in zip(ours, theirs, strict=True)])
        found[peer] = speed_ratio(ours, theirs), (high - low) / 2
    return found


def _share(row: dict[str, Any]) -> float:
    return row["limit"] / statistics.median(row["seconds"]["rlsched"])


def _columns(rows: Rows) -> dict[str, dict[str, tuple[float, float]]]:
    """Under each peer's label, the ratios of the workloads that it ran."""
    ratios = {name: _ratios(row) for name, row in rows.items()}
    peers = [peer for peer in LABELS if any(peer in own for own in ratios.values())]
    columns = {LABELS[peer]: {name: own[peer] for name, own in ratios.items() if peer in own} for peer in peers}
    if len(peers) > 1:
        columns["fastest peer"] = {name: min(own.values()) for name, own in ratios.items() if own}
    return columns


def _means(rows: Rows, mark: str = "") -> list[str]:
    """The geometric means of the ratios and of the tuning times. `mark` goes around the ratios."""
    columns = _columns(rows)
    cells = [f"{mark}{geometric_mean(ratio for ratio, _ in own.values()):.2f}{mark}" for own in columns.values()]
    ours = f"{geometric_mean(row['tuning']['rlsched'] for row in rows.values()):.0f}"
    if "TVM" not in columns:
        return [*cells, ours]
    theirs = f"{geometric_mean(row['tuning']['tvm'] for row in rows.values()):.0f}"
    passed = [(seconds, row["tuning"]["tvm"]) for row in rows.values() if (seconds := _to_pass(row))]
    if not passed:
        return [*cells, ours, theirs, "never"]
    passing = _passing(geometric_mean(own for own, _ in passed), geometric_mean(tvm for _, tvm in passed), mark)
    return [*cells, ours, theirs, passing + f", on {len(passed)}" * (len(passed) < len(rows))]


def _fastest_rounds(row: dict[str, Any]) -> dict[str, Any]:
    """As if every round had been each contender's fastest, since other tenants slow some more than others."""
    return row | {"seconds": {own: [min(times)] * len(times) for own, times in row["seconds"].items()}}


def table(raced: Rows) -> str:
    rows = {name: _with_the_better_tvm(row) for name, row in raced.items()}
    columns = _columns(rows)
    of_tvm = ["TVM's (s)", "to pass TVM (s)"] if "TVM" in columns else []
    lines = [["workload", "time (µs)", "of roofline", *columns, "tuning (s)", *of_tvm]]
    lines.append(["---"] * len(lines[0]))
    for name, row in rows.items():
        line = [name, f"{statistics.median(row['seconds']['rlsched']) * 1e6:.0f}", f"{_share(row):.0%} {row['bound']}"]
        line += ["{:.2f} ± {:.2f}".format(*own[name]) if name in own else "" for own in columns.values()]
        line.append(f"{row['tuning']['rlsched']:.0f}")
        if of_tvm:
            line += [f"{row['tuning']['tvm']:.0f}", _passing(_to_pass(row), row["tuning"]["tvm"])]
        lines.append(line)
    lines.append(["geometric mean", "", f"{geometric_mean(map(_share, rows.values())):.0%}", *_means(rows, "**")])
    quietest = {name: _with_the_better_tvm(_fastest_rounds(row)) for name, row in raced.items()}
    lines.append(["by fastest rounds", "", "", *_means(quietest)])  # The roofline's probes are kept as medians only.
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(rows: Rows, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.4 + 0.3 * len(rows)), layout="constrained")
    speeds, shares = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
    ratios = [_ratios(_with_the_better_tvm(row)) for row in rows.values()]
    for number, (peer, label) in enumerate(LABELS.items()):
        if points := [(*own[peer], place + 0.12 * (number - 1.5)) for place, own in enumerate(ratios) if peer in own]:
            ratio, spread, places = zip(*points, strict=True)
            speeds.errorbar(ratio, places, xerr=spread, fmt="osD^"[number], markersize=4, label=label)
    speeds.axvline(1, color="black", linewidth=0.8)
    speeds.set_xscale("log", base=2)
    speeds.xaxis.set_major_formatter("{x:g}")
    speeds.set_yticks(range(len(rows)), list(rows))
    speeds.set(xlabel="times as fast as the peer", ylim=(len(rows) - 0.5, -0.5))
    speeds.grid(alpha=0.3)
    shares.barh(range(len(rows)), [100 * _share(row) for row in rows.values()], color="gray")
    shares.set(xlabel="% of the roofline")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})
