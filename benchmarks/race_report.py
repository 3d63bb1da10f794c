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


def _seconds_to_pass_tvm(row: dict[str, Any]) -> float | None:
    """Of the shortest search whose kernel is at least as fast."""
    times = row["seconds"]
    ours = [own for own in times if own.startswith("rlsched") and speed_ratio(times[own], times["tvm"]) >= 1]
    return min((row["tuning"][own] for own in ours), default=None)


def _passing(rows: Rows) -> list[str]:
    """Each row's seconds to pass TVM, with their share of TVM's own. The last is the mean, if all passed."""
    pairs = [(_seconds_to_pass_tvm(row), row["tuning"]["tvm"]) for row in rows.values()]
    cells = [f"{ours:.2f} (1/{theirs / ours:.0f})" if ours else "never" for ours, theirs in pairs]
    if "never" in cells:
        return [*cells, ""]
    ours, theirs = map(geometric_mean, zip(*pairs, strict=True))
    return [*cells, f"{ours:.2f} (**1/{theirs / ours:.0f}**)"]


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


def table(rows: Rows) -> str:
    rows = {name: _with_the_better_tvm(row) for name, row in rows.items()}
    ratios = {name: _ratios(row) for name, row in rows.items()}
    peers = [peer for peer in LABELS if any(peer in own for own in ratios.values())]
    columns = {LABELS[peer]: {name: own[peer] for name, own in ratios.items() if peer in own} for peer in peers}
    if len(peers) > 1:
        columns["fastest peer"] = {name: min(own.values()) for name, own in ratios.items() if own}
    tuners = ["rlsched", *(["tvm"] if "tvm" in peers else [])]
    lines = [["workload", "time (µs)", "of roofline", *columns, "tuning (s)", *["TVM's (s)"] * ("tvm" in peers)]]
    lines.append(["---"] * len(lines[0]))
    for name, row in rows.items():
        line = [name, f"{statistics.median(row['seconds']['rlsched']) * 1e6:.0f}", f"{_share(row):.0%} {row['bound']}"]
        line += ["{:.2f} ± {:.2f}".format(*own[name]) if name in own else "" for own in columns.values()]
        lines.append(line + [f"{row['tuning'][tuner]:.0f}" for tuner in tuners])
    means = [f"**{geometric_mean(ratio for ratio, _ in own.values()):.2f}**" for own in columns.values()]
    times = [f"{geometric_mean(row['tuning'][tuner] for row in rows.values()):.0f}" for tuner in tuners]
    lines.append(["geometric mean", "", f"{geometric_mean(map(_share, rows.values())):.0%}", *means, *times])
    if "tvm" in peers:
        lines = [[*line, cell] for line, cell in zip(lines, ["to pass TVM (s)", "---", *_passing(rows)], strict=True)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def quietest(rows: Rows) -> str:
    """The table's last line by each contender's fastest round, since other tenants slow some more than others."""
    fastest = {
        name: row | {"seconds": {own: [min(times)] * 2 for own, times in row["seconds"].items()}}
        for name, row in rows.items()
    }
    cells = table(fastest).replace("**", "").splitlines()[-1].split("|")
    cells[1], cells[3] = " by fastest rounds ", " "  # The roofline's probes are kept as medians only.
    return "|".join(cells)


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
