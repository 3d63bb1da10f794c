"""Public timings of matrix products on GPUs, with each configuration restated as choices in rlsched's space.

Kernel Tuner's are from AutoTuningAssociation/benchmark_hub (MIT). Triton's are from AlnisM/autoheuristic-datasets,
which has no licence: judge by them, and neither fit anything to them nor pass them on.
"""

import collections
import csv
import dataclasses
import gzip
import io
import json
import random
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rlsched.ir.expr import cast
from rlsched.ir.workload import MAX_POINTS, Graph, Workload
from rlsched.targets import CudaTarget
from rlsched.targets.cuda import cuda_target

# By the name of the file: the architecture, and the multiprocessors.
KERNEL_TUNER = {
    "RTX_2080_Ti.json.gz": ("sm_75", 68),
    "RTX_Titan.json.gz": ("sm_75", 72),
    "RTX_3060_laptop.json.gz": ("sm_86", 30),
    "RTX_3090.json.gz": ("sm_86", 82),
}
TRITON = {"a100_mm.zip": ("sm_80", 108), "h100_mm.zip": ("sm_90", 132)}
_HALVES = ("torch.float16", "torch.bfloat16")


class Configuration(NamedTuple):
    """`choices` are None if no schedule has its tiles. They must all be taken, and `wishes` where they are offered."""

    choices: dict[str, Any] | None
    wishes: dict[str, Any]
    threads: int
    time: float


class Problem(NamedTuple):
    source: str
    workload: Workload
    target: CudaTarget
    configurations: list[Configuration]


def problems_in(folder: Path, shapes: int) -> Iterator[Problem]:
    """Of each of Triton's tables, a seeded sample of so many shapes."""
    for path in sorted(folder.rglob("*")):
        if device := (KERNEL_TUNER | TRITON).get(path.name):
            target = dataclasses.replace(cuda_target(device[0]), multiprocessors=device[1])
            yield from _triton(path, target, shapes) if path.name in TRITON else _kernel_tuner(path, target)


def _product(m: int, n: int, k: int, dtype: str, is_transposed: tuple[bool, bool]) -> Workload:
    graph = Graph()
    order = [-1 if own else 1 for own in is_transposed]
    a, b = graph.input((m, k)[:: order[0]], dtype), graph.input((k, n)[:: order[1]], dtype)
    sums = graph.reduce("sum", (m, n), (k,), lambda i, j, r: a[(i, r)[:: order[0]]] * b[(r, j)[:: order[1]]])
    return graph.workload(sums if dtype == "float32" else graph.compute((m, n), lambda i, j: cast(sums[i, j], dtype)))


def _kernel_tuner(path: Path, target: CudaTarget) -> Iterator[Problem]:
    """CLBlast's product of 4,096 cubed. Of those that differ only in how they fetch, the fastest stands for all."""
    rows, fastest = json.loads(gzip.decompress(path.read_bytes()))["cache"].values(), dict[Any, float]()
    for row in (own for own in rows if isinstance(own["time"], float)):
        key = tuple(row[name] for name in ("NWG", "NDIMC", "SB", "MWG", "MDIMC", "SA", "KWG"))
        fastest[key] = min(row["time"], fastest.get(key, row["time"]))
    configurations = []
    for (rows, down, shares_left, columns, across, shares_right, chunk), time in fastest.items():
        choices = {"register.i": rows // down, "register.j": columns // across, "threads.i": down, "threads.j": across}
        choices |= {"chunk.k": chunk, "shared.in0": shares_left, "shared.in1": shares_right}
        # A thread's columns are all adjacent there. rlsched spaces runs of four, which changes their banks.
        alike = choices if columns // across <= 4 else None
        configurations.append(Configuration(alike, {"pipeline": 0, "resident": 1}, down * across, time))
    name = path.name.removesuffix(".json.gz").replace("_", " ")
    yield Problem(f"{name}, CLBlast", _product(4096, 4096, 4096, "float32", (True, False)), target, configurations)


def _triton(path: Path, target: CudaTarget, shapes: int) -> Iterator[Problem]:
    """Products in half precision whose operands are dense, by rows or by columns."""
    with zipfile.ZipFile(path) as archive:
        for name in sorted(own for own in archive.namelist() if own.endswith(".txt")):
            tables: dict[Any, dict[str, float]] = collections.defaultdict(dict)
            lines = io.TextIOWrapper(archive.open(name), "utf-8")
            for row in csv.DictReader(line for line in lines if not line.startswith("{")):
                if row["mat1_dtype"] in _HALVES and "triton" in row["choice"] and (key := _key_of(row)):
                    tables[key][row["choice"]] = float(row["feedback"])
            keys = [key for key, table in tables.items() if len(table) > 8]  # With fewer, the top 8 are all of them.
            for key in random.Random(0).sample(keys, min(shapes, len(keys))):
                configurations = [_triton_configuration(*pair, target) for pair in tables[key].items()]
                yield Problem(f"{Path(name).stem}, Triton", _product(*key), target, configurations)


def _key_of(row: dict[str, str]) -> tuple[int, int, int, str, tuple[bool, bool]] | None:
    m, n, k = (int(row[name]) for name in "mnk")
    left, right = ((int(row[f"mat{side}_stride_0"]), int(row[f"mat{side}_stride_1"])) for side in (1, 2))
    is_dense = left in ((k, 1), (1, m)) and right in ((n, 1), (1, k))
    if not is_dense or min(m, n, k) < 2 or m * n * (k + 1) > MAX_POINTS:
        return None
    return m, n, k, row["mat1_dtype"].removeprefix("torch."), (left[0] == 1, right[0] == 1)


def _triton_configuration(text: str, time: float, target: CudaTarget) -> Configuration:
    """Triton takes wgmma where a tile allows it. Its warps are assumed to get the squarest tiles that they can."""
    rows, depth, columns, stages, warps = map(int, re.findall(r"=(\d+)", text))
    is_grouped = target.arch == "sm_90" and rows % 64 == 0 and warps % 4 == 0
    least, count = (64, warps // 4) if is_grouped else (16, warps)
    ways = [n for n in (1, 2, 4, 8, 16) if n <= count and rows >= least * n and columns >= 8 * count // n]
    wishes = {"pipeline": stages if stages > 1 else 0, "resident": 1, "repack.in0": 0, "repack.in1": 0}
    if not ways:
        return Configuration(None, wishes, 32 * warps, time)
    down = ways[-1] if is_grouped else min(ways, key=lambda n: rows / n + columns * n / count)
    choices = {"instruction": "wgmma" if is_grouped else "mma", "swapped": 0, "chunk.k": depth}
    choices |= {"warp.rows": rows // down, "warps.rows": down}
    choices |= {"warp.columns": columns * down // count, "warps.columns": count // down}
    return Configuration(choices, wishes, 32 * warps, time)
