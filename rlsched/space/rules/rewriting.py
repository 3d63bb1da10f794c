"""The first rules, which choose the algorithm of a stage: Winograd's, col2im, blocked attention, or a user's."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from math import log2

from rlsched.ir.expr import TRUE, Expr, Var
from rlsched.ir.ranges import stage_at
from rlsched.ir.stage import Stage
from rlsched.schedule import Schedule, compute_at, reorder, reverse_inline, rewrite, split
from rlsched.schedule.rewrites import encoded, why_not_rewritten
from rlsched.schedule.rewrites.attention import Attention, attention_of
from rlsched.schedule.rewrites.col2im import Spread, spread_of
from rlsched.schedule.rewrites.draft import Draft
from rlsched.schedule.rewrites.winograd import Convolution, convolution_of
from rlsched.schedule.stages import why_not_reverse_inline
from rlsched.space import facts
from rlsched.space.decisions import Chooser, Topic, nearest
from rlsched.space.rules.cpu_copies import vectorize_rows
from rlsched.space.rules.cpu_placement import USUAL_SCRATCH
from rlsched.targets import CpuTarget, Target

_FEWEST_CHANNELS, _LEAST_SAVING = 12, 1.2  # Below these, Winograd's transforms cost more than they save.
_CLEAR_SAVING, _MANY_CHANNELS = 1.46, 96  # By default, a smaller saving is taken only with so many channels.
_FEWEST_TILES = 6
_LARGEST = 1 << 30  # bytes of a convolution's tensor. Transformed, it takes up to four times as many.
_BLOCKS = (4, 6, 12, 24, 48, 96)  # of queries: multiples of the usual register tiles
_FEWEST_QUERIES = 4
_MOST_SCORES = 1 << 24  # Beyond these, attention is always blocked, so that its memory never grows with their number.


@dataclass(frozen=True)
class Rewrite:
    """A rule that offers `algorithm(stage, draft)` in place of each stage that it applies to.

    That returns None, or the stage's new value at its own axes. It may add stages through the `Draft`.
    """

    algorithm: Callable[[Stage, Draft], Expr | None]

    def __call__(self, schedule: Schedule, stage: str, choose: Chooser) -> Schedule:
        if why_not_rewritten(schedule, stage):
            return schedule
        if (text := _encoded(schedule.flow, schedule.nests[stage].stage, self.algorithm)) is None:
            return schedule
        is_taken = choose(Topic.REWRITE, stage, getattr(self.algorithm, "__name__", "rewrite"), (0, 1), 1)
        return rewrite(schedule, stage, text) if is_taken else schedule


_encoded = functools.lru_cache(maxsize=1024)(encoded)


def choose_winograd(schedule: Schedule, stage: str, choose: Chooser) -> Schedule:
    """The decision is the side of a tile of outputs, or 0 for the direct sum."""
    workload, target, work = schedule.workload, choose.target, schedule.nests[stage].stage
    if not convolution_of(work) or workload.updates:
        return schedule
    if not (found := convolution_of(timed := stage_at(work, workload.samples[-1].sizes))):
        return schedule
    filters = math.prod(axis.extent for axis in found.filters)
    tiles = [tile for tile in found.tiles if found.saving(tile) >= _LEAST_SAVING]
    if min(filters, found.channel.extent) < _FEWEST_CHANNELS or not tiles or why_not_rewritten(schedule, stage):
        return schedule
    if stage in schedule.constant_stages() or max(own.nbytes for own in (*work.inputs, *work.outputs)) > _LARGEST:
        return schedule
    is_constant = found.weights.buffer.name in schedule.constant_buffers()
    pixels = timed.points // found.weights.buffer.size
    if found.weights.buffer.nbytes > facts.caches(target)[1]:
        # Larger filters that few tiles use would only take longer to read.
        tiles = [n for n in tiles if n == tiles[0] or pixels >= _FEWEST_TILES * n ** len(found.windows)]
    # Each transformed weight must serve enough tiles to pay for its reading, or for its transform.
    enough = [n for n in tiles if pixels >= (12 if is_constant else 256) * n ** len(found.windows)]
    enough = [
        n for n in enough if found.saving(n) >= _CLEAR_SAVING or min(filters, found.channel.extent) >= _MANY_CHANNELS
    ]
    describe = functools.partial(_describe_winograd, timed, found, is_constant, target)
    tile = choose(Topic.REWRITE, stage, "winograd", [0, *tiles], max(enough, default=0), 0, describe)
    return rewrite(schedule, stage, "winograd", tile) if tile else schedule


def _describe_winograd(
    work: Stage, found: Convolution, is_constant: bool, target: Target, tile: int
) -> tuple[facts.Algorithm]:
    weights, filters = found.weights.buffer, math.prod(axis.extent for axis in found.filters)
    saving = found.saving(tile) if tile else 1
    growth = found.points(tile) / math.prod(own.tap.extent for own in found.windows) if tile else 1
    algorithm = facts.Algorithm(
        is_used=bool(tile),
        saving=log2(saving),
        transforms=bool(tile) * (16 / filters + 16 / found.channel.extent),
        operands_over_l2=facts.over(weights.nbytes * growth, facts.caches(target)[1]),
        uses_of_each=log2(work.points / saving / (weights.size * growth)) / 4 - 1,
        repeats_transform=bool(tile) and not is_constant,
    )
    return (algorithm,)


def choose_col2im(schedule: Schedule, stage: str, choose: Chooser) -> Schedule:
    """The decision is whether to multiply only the inputs that are not zeros put between them."""
    work = schedule.nests[stage].stage
    if not (found := spread_of(schedule.flow, work)) or why_not_rewritten(schedule, stage):
        return schedule
    if stage in schedule.constant_stages() or work.outputs[0].nbytes > _LARGEST:
        return schedule
    channels = math.prod(axis.extent for axis in found.channels)
    describe = functools.partial(_describe_col2im, work, found, channels, choose.target)
    is_taken = choose(Topic.REWRITE, stage, "col2im", (0, 1), int(channels >= _FEWEST_CHANNELS), 0, describe)
    return rewrite(schedule, stage, "col2im") if is_taken else schedule


def _describe_col2im(work: Stage, found: Spread, channels: int, target: Target, is_used: int) -> tuple[facts.Algorithm]:
    weights, saving = found.weights.buffer, found.saving if is_used else 1
    over_l2, uses = facts.over(weights.nbytes, facts.caches(target)[1]), work.points / saving / weights.size
    return (facts.Algorithm(is_used, log2(saving), over_l2, log2(uses) / 4 - 1, is_used * 16 / max(4, channels)),)


def block_attention(schedule: Schedule, stage: str, choose: Chooser) -> Schedule:
    """The decision is the number of queries that go through all the stages together, or 0 for no blocks."""
    work, target = schedule.nests[stage].stage, choose.target
    assert isinstance(target, CpuTarget)
    if not (found := attention_of(schedule.flow, work)) or why_not_rewritten(schedule, stage):
        return schedule
    queries, keys, rewritten = found.query.extent, found.key.extent, rewrite(schedule, stage, "attention")
    # If something else reads the scores or the weights, they would be computed twice.
    if queries < _FEWEST_QUERIES or found.score.buffer.name in rewritten.nests or stage in schedule.constant_stages():
        return schedule
    most = (CpuTarget.max_scratch_bytes - USUAL_SCRATCH) // (3 * 4 * keys)
    if not (blocks := sorted({min(block, queries) for block in _BLOCKS if block <= most})):
        return schedule
    timed = stage_at(work, schedule.workload.samples[-1].sizes).reduce_axes[0].extent
    usual = nearest(blocks, min(48, max(24, target.caches[1] // (16 * timed))))
    options = blocks if found.score.buffer.size > _MOST_SCORES else [0, *blocks]
    describe = functools.partial(_describe_blocks, found, timed, target)
    block = choose(Topic.REWRITE, stage, "queries", options, usual, options[0], describe)
    return _in_blocks(rewritten, stage, found.query, block, target) if block else schedule


def _in_blocks(schedule: Schedule, stage: str, query: Var, block: int, target: CpuTarget) -> Schedule:
    """Compute the rewrite's stages inside the last one's loop over blocks. Later rules tile each of them."""
    names = [name for name in schedule.nests if name in schedule.rewritten.stages and name.startswith(f"{stage}_")]
    products, scores, *others = itertools.dropwhile(lambda name: not schedule.nests[name].stage.reducer, names)
    schedule, sums = reverse_inline(schedule, scores, products), others[-1]
    columns = {*schedule.nests[stage].stage.axes} - schedule.nests[sums].stage.loads[0].vars
    rows = [dim for dim, axis in enumerate(schedule.nests[sums].stage.axes) if axis not in columns and axis.extent > 1]
    query_dim = schedule.nests[sums].stage.axes.index(query)
    schedule, stage = with_epilogue(schedule, stage)
    host = schedule.nests[stage].stage
    indices = next(load.indices for load in host.loads if load.buffer.name == sums)
    outer, axis = [_name(indices[dim]) for dim in rows if dim != query_dim], _name(indices[query_dim])
    inner = [own.name for own in host.axes if own.name not in (*outer, axis) and own.extent > 1]
    units = [own.name for own in host.axes if own.extent == 1]
    schedule = split(schedule, stage, axis, (None, block))
    schedule = reorder(schedule, stage, [*units, *outer, f"{axis}.0", f"{axis}.1", *inner])
    schedule = vectorize_rows(schedule, stage, target) if inner else schedule
    for name in reversed([scores, *others]):
        schedule = compute_at(schedule, name, stage, f"{axis}.0")
    return schedule


def _name(index: Expr) -> str:
    assert isinstance(index, Var)
    return index.name


def with_epilogue(schedule: Schedule, stage: str) -> tuple[Schedule, str]:
    """Merge the elementwise stages that follow, as none can be merged into a stage that has others inside it."""
    while len(consumers := schedule.flow.consumers[stage]) == 1:
        nest, own = schedule.nests[consumers[0].name], schedule.nests[stage].stage
        if why_not_reverse_inline(schedule, nest, schedule.nests[stage]):
            break
        if next(x for x in nest.stage.loads if x.buffer in own.outputs).indices[-1] is not nest.stage.axes[-1]:
            break
        schedule, stage = reverse_inline(schedule, nest.stage.name, stage), nest.stage.name
    return schedule, stage


def _describe_blocks(found: Attention, keys: int, target: CpuTarget, block: int) -> tuple[facts.Algorithm, facts.Cut]:
    queries = found.query.extent
    algorithm = facts.Algorithm(
        is_used=bool(block),
        saving=bool(block) and found.visible is not TRUE,
        operands_over_l2=facts.over(8 * (block or queries) * keys, target.caches[1]),
        uses_of_each=log2(block or queries) / 4 - 1,
        is_blocked=bool(block),
    )
    return algorithm, facts.cut(queries, block or queries)
