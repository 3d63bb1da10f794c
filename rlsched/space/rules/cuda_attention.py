"""The GPU rule for blocked attention: two kernels, in each of which a block's queries go through the keys by tiles.

Tensor cores compute a tile of scores into shared memory. Each warp has its own queries, and all share the keys.
"""

import functools
import math
from collections.abc import Sequence
from math import log2
from typing import NamedTuple

from rlsched.ir.buffer import SHARED
from rlsched.ir.expr import TRUE
from rlsched.ir.stage import Stage
from rlsched.schedule import (
    Schedule,
    annotate,
    bind,
    compute_at,
    reorder,
    reverse_inline,
    rewrite,
    split,
    tensorize,
    transform_layout,
    unroll,
    vectorize,
)
from rlsched.schedule.rewrites import why_not_rewritten
from rlsched.schedule.rewrites.two_passes import Operands, operands_of
from rlsched.schedule.tile import storage_of
from rlsched.space import facts
from rlsched.space.decisions import Chooser, Topic, nearest
from rlsched.space.postprocs.cuda_usage import usage_of, vector_widths
from rlsched.space.rules.cuda_binding import fuse_and_bind, powers_of_two
from rlsched.space.rules.cuda_staging import deal
from rlsched.space.rules.rewriting import with_epilogue
from rlsched.targets import CudaTarget
from rlsched.targets.tensor_cores import TENSOR_CORES, TensorCore

_FEWEST_QUERIES, _LONGEST_DEPTH, _MOST_COLUMNS = 8, 256, 128
_MOST_SCORES = 1 << 28  # Beyond these, attention is always blocked, so that its memory never grows with their number.
_MOST_HELD = 160  # accumulators of a thread, for its scores and its results
_PADDING = 8  # elements after each row of a shared tile, which put eight rows in distinct banks


class _Pass(NamedTuple):
    """The names of one kernel's stages. The first pass has no values."""

    host: str
    scores: str
    queries: str
    keys: str
    values: str = ""


class _Tile(NamedTuple):
    rows: int  # of a warp
    warps: int
    keys: int
    columns: int


def attend_in_two_passes(schedule: Schedule, stage: str, choose: Chooser) -> Schedule:
    target = choose.target
    assert isinstance(target, CudaTarget)
    if not (found := operands_of(schedule.flow, schedule.nests[stage].stage)) or why_not_rewritten(schedule, stage):
        return schedule
    core = next(own for own in TENSOR_CORES.values() if own.family == "mma" and own.a == found.value.dtype)
    fits = found.attention.query.extent >= _FEWEST_QUERIES and found.depth.extent <= _LONGEST_DEPTH
    if not (fits and core.runs_on(target)) or stage in schedule.constant_stages():
        return schedule
    rewritten, scores = rewrite(schedule, stage, "two_passes"), found.attention.score.buffer
    if scores.name in rewritten.nests:  # Something else reads the scores or the weights.
        return schedule
    options, describe = (0, 1)[scores.size > _MOST_SCORES :], functools.partial(_describe_passes, found)
    if not choose(Topic.REWRITE, stage, "two_passes", options, 1, 0, describe):
        return schedule
    added = [name for name in rewritten.nests if name not in schedule.nests]
    queries, keys, products, logits, peak, queries2, keys2, products2, weights, values, sums = added
    schedule = reverse_inline(reverse_inline(rewritten, logits, products), weights, products2)
    schedule, stage = with_epilogue(reverse_inline(schedule, stage, sums), stage)
    for own in (_Pass(stage, weights, queries2, keys2, values), _Pass(peak, logits, queries, keys)):
        schedule = _scheduled(schedule, own, core, choose, target)
    return schedule


def _describe_passes(found: Operands, is_used: int) -> tuple[facts.Algorithm]:
    skips, size = found.attention.visible is not TRUE, log2(found.attention.score.buffer.nbytes) / 5 - 4
    return (facts.Algorithm(is_used, is_used * skips, size, log2(found.depth.extent) / 4 - 1, is_blocked=is_used),)


def _axis_at(host: Stage, producer: str, dim: int) -> str:
    (axis,) = next(load for load in host.loads if load.buffer.name == producer).indices[dim].vars
    return axis.name


def _scheduled(schedule: Schedule, names: _Pass, core: TensorCore, choose: Chooser, target: CudaTarget) -> Schedule:
    stage, host = names.host, schedule.nests[names.host].stage
    query, key = _axis_at(host, names.scores, -2), host.reduce_axes[0].name
    column = _axis_at(host, names.values, -1) if names.values else ""
    tile = _choose_tile(host, query, column, choose, target)
    blocks = [f"{axis.name}.0" if axis.name in (query, column) else axis.name for axis in host.axes]
    schedule = split(schedule, stage, query, (None, tile.warps, tile.rows))
    # The scores have a loop of their own, of one step, as only a loop of plain copies can be pipelined.
    unit = core.depth if column else core.threads
    schedule = split(schedule, stage, key, (None, 1, tile.keys // unit, unit))
    fetch, step, *inner = (f"{key}.{n}" for n in range(4))
    if column:
        schedule, inner = split(schedule, stage, column, (None, tile.columns)), [*inner, f"{query}.2", f"{column}.1"]
        schedule = _on_tensor_cores(
            reorder(schedule, stage, [*blocks, f"{query}.1", fetch, step, *inner]), stage, inner, core
        )
    else:  # Each lane takes some of a tile's keys, and the lanes' results are combined once, at the end.
        schedule = reorder(schedule, stage, [*blocks, f"{query}.1", inner[1], fetch, step, inner[0], f"{query}.2"])
        schedule = unroll(unroll(bind(schedule, stage, inner[1], "thread.x"), stage, inner[0]), stage, f"{query}.2")
    schedule = bind(fuse_and_bind(schedule, stage, blocks, "block.x"), stage, f"{query}.1", "thread.y")
    schedule = _scores(_shared(schedule, names.scores, stage, step), names.scores, tile, core)
    fetched = [own for own in (names.keys, names.values) if own]
    for copy, loop in [(names.queries, "_".join(blocks)), *((own, fetch) for own in fetched)]:
        nest = (schedule := _shared(schedule, copy, stage, loop)).nests[copy]
        loops = [own.name for own in nest.loops]
        width = max(n for n in vector_widths(nest.stage, target, loops[-1]) if nest.sizes[-1] % n == 0)
        schedule = deal(schedule, copy, loops, (core.threads, tile.warps), width)
    return _pipelined(schedule, stage, fetch, fetched, choose, target)


def _choose_tile(host: Stage, query: str, column: str, choose: Chooser, target: CudaTarget) -> _Tile:
    sizes, stage = {axis.name: axis.extent for axis in host.axes}, host.name
    queries, keys = sizes[query], host.reduce_axes[0].extent
    columns = min(_MOST_COLUMNS, sizes[column] + -sizes[column] % 16) if column else 0
    options = [n for n in powers_of_two(32 if column else 16, queries, 16) if n * (columns + 32) <= 32 * _MOST_HELD]
    rows = choose(Topic.REGISTER_TILE, stage, "warp.rows", options, 16, 16, facts.cuts(queries))
    batch = math.prod(size for axis, size in sizes.items() if axis not in (query, column))
    options = powers_of_two(min(8, target.max_threads // target.warp), -(-queries // rows))
    # Fewer warps make more blocks, which a small problem needs to fill the device.
    default = nearest(options, min(4, batch * queries / rows / target.multiprocessors))
    describe = functools.partial(_describe_warps, host, target, batch, queries, rows)
    warps = choose(Topic.THREADS, stage, "warps.rows", options, default, 1, describe)
    options = [n for n in powers_of_two(128, keys, 32) if rows * (columns + n) <= 32 * _MOST_HELD]
    chunk = choose(Topic.REDUCTION_TILE, stage, "chunk.keys", options, nearest(options, 64), 32, facts.cuts(keys))
    return _Tile(rows, warps, chunk, columns)


def _describe_warps(
    host: Stage, target: CudaTarget, batch: int, queries: int, rows: int, warps: int
) -> tuple[facts.Cut, facts.Jobs]:
    blocks = batch * -(-queries // (rows * warps))
    return facts.cut(queries, rows * warps), facts.jobs(blocks, host.points, target, warps * target.warp)


def _on_tensor_cores(schedule: Schedule, stage: str, tile: Sequence[str], core: TensorCore) -> Schedule:
    for loop in tile[:-1]:
        schedule = unroll(schedule, stage, loop)
    return tensorize(vectorize(schedule, stage, tile[-1]), stage, core.name)


def _shared(schedule: Schedule, stage: str, host: str, loop: str) -> Schedule:
    schedule = compute_at(schedule, stage, host, loop, SHARED)
    return transform_layout(schedule, stage, [(dim, 1) for dim in range(len(schedule.nests[stage].sizes))], _PADDING)


def _scores(schedule: Schedule, stage: str, tile: _Tile, core: TensorCore) -> Schedule:
    *_, query, key, depth = (axis.name for axis in schedule.nests[stage].stage.all_axes)
    schedule = split(split(schedule, stage, query, (None, tile.rows)), stage, depth, (None, core.depth))
    inner = [f"{depth}.0", f"{depth}.1", f"{query}.1", key]
    return _on_tensor_cores(bind(reorder(schedule, stage, inner), stage, f"{query}.0", "thread.y"), stage, inner, core)


def _pipelined(
    schedule: Schedule, stage: str, loop: str, fetched: Sequence[str], choose: Chooser, target: CudaTarget
) -> Schedule:
    nest, copies = schedule.nests[stage], [schedule.nests[name] for name in fetched]
    each = sum(storage_of(own, own.stage.outputs[0]).nbytes + 16 for own in copies)
    room, trips = (
        target.max_shared_bytes - usage_of(schedule, nest).shared_bytes,
        nest.loops[nest.position(loop)].extent,
    )
    options = [0, *(depth for depth in (2, 3) if depth <= trips and (depth - 1) * each <= room)]
    depth = choose(Topic.PIPELINE, stage, "pipeline", options, nearest(options, 2), 0, facts.cuts(trips))
    return annotate(schedule, stage, loop, "pipeline", depth) if depth else schedule
