"""The CPU's tiling rule. From the outside in, a stage's loops become:

cache tiles | reduction blocks | register tiles | the reduction | one register tile, unrolled | one vector loop
"""

import functools
import math

from rlsched.ir.dtypes import DTYPE_BYTES
from rlsched.ir.expr import Call, Const, Var
from rlsched.ir.stage import Stage
from rlsched.schedule import Schedule, cache_write, compute_at, reorder, split, tensorize, unroll, vectorize
from rlsched.schedule.access import pattern
from rlsched.schedule.tile import MAX_OUTER_CHAIN, vector_width
from rlsched.schedule.varying import trips
from rlsched.space.decisions import Chooser, Then, Topic, nearest
from rlsched.space.rules import cpu_instructions
from rlsched.space.rules.cpu_copies import vectorize_rows
from rlsched.space.rules.cpu_expansion import choose_expansion
from rlsched.space.rules.cpu_packing import Packer
from rlsched.space.rules.cpu_placement import USUAL_SCRATCH
from rlsched.space.rules.cpu_plan import Plan
from rlsched.targets import CpuTarget

_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14)
_VECTORS = (1, 2, 3, 4, 6, 8)


def tile_for_cpu(schedule: Schedule, stage: str, choose: Chooser) -> Schedule | Then:
    """The decisions go from the innermost loop outwards."""
    nest, target = schedule.nests[stage], choose.target
    assert isinstance(target, CpuTarget)
    planned = schedule.workload.samples[-1].sizes  # A range is tiled for the largest size that is timed.
    sizes = {loop.name: max(2, trips(nest, loop, planned)) for loop in nest.loops if loop.extent > 1}
    if not sizes:
        return schedule
    plan = _choose_lanes(Plan(nest.stage, sizes, schedule.constant_buffers(), target), choose)
    schedule, plan = choose_expansion(schedule, plan, choose)
    return Then(schedule, functools.partial(_choose_caches, _choose_registers(plan, choose)))


def _choose_lanes(plan: Plan, choose: Chooser) -> Plan:
    work, sizes, _, target = plan[:4]
    stage, lanes = work.name, target.lanes
    axes = _vector_axes(work, tuple(sizes.items()), lanes)
    vector = choose(Topic.VECTOR_AXIS, stage, "vector_axis", axes, axes[0], None, plan.if_vector_axis)
    offered = cpu_instructions.uses_of(work, sizes, vector, target)
    explain = functools.partial(cpu_instructions.describe, work, offered, lanes)
    names = [*offered, "none"]
    use = offered.get(choose(Topic.INSTRUCTION, stage, "instruction", names, names[0], "none", explain))
    return plan.but(vector=vector, use=use)


def _choose_registers(plan: Plan, choose: Chooser) -> Plan:
    work, sizes, _, target, vector, use = plan[:6]
    stage, lanes, uses = work.name, target.lanes, pattern(work)
    reduces = any(axis.name in sizes for axis in work.reduce_axes)
    reused = [axis for axis in uses.reused if axis in sizes]
    size, is_spatial = sizes[vector], vector in uses.write.strides
    if use and use.rows:
        return _choose_matrices(plan, {axis: use.extents[axis] for axis in (vector, use.rows)}, choose)
    counts = _VECTORS if reused and is_spatial else (1, 2, 4, 8) if reduces else (1,) if uses.cases else (1, 2, 4)
    widths = [n * lanes for n in counts if n <= target.max_vectors and (n - 1) * lanes < size]
    if size <= lanes:
        widths = [vector_width(size, lanes)]
    # A vector that straddled two blocks of a buffer's layout would be gathered.
    blocks = [
        b.block for own in (*uses.reads, uses.write) for b in own.buffer.layout if own.plain_axis(b.dim) == vector
    ]
    widths = [width for width in widths if max(blocks, default=1) % width == 0] or widths
    if use:
        widths = sorted({width + -width % use.extents[vector] for width in widths})
    default = nearest(widths, lanes * (target.registers // 8 if reduces and (is_spatial or not reused) else 1))
    describe = functools.partial(plan.if_register, vector)
    width = choose(Topic.VECTOR_WIDTH, stage, "vector_width", widths, default, widths[0], describe)

    if uses.cases:
        return plan.but(registers={**{axis: sizes[axis] for axis in uses.cases if axis != vector}, vector: width})
    plan, room = plan.but(registers={vector: width}), target.registers // -(-width // lanes)
    spatial = reused or [axis.name for axis in work.axes]
    rows = [axis for axis in reversed(spatial) if axis != vector and axis in sizes]
    # Rows help an elementwise stage that transposes, and one whose rows each wait for a reduction of their own.
    apart = any(access.strides.get(vector) != 1 for access in (*uses.reads, uses.write))
    across = [axis for axis in rows if axis in _crossing(work, vector)]
    for axis in rows[:2] if reused else rows[:1] if reduces else (across or rows)[:apart]:
        options = [n for n in (_ROWS if reused else (1, 2, 4, 8)) if n <= room and n <= sizes[axis]]
        default = nearest(
            options,
            min(8, room * 3 // 4 - 2 * bool(use or work.group)) if reused else 4 if across and not reduces else 1,
        )
        describe = functools.partial(plan.if_register, axis)
        if (count := choose(Topic.REGISTER_TILE, stage, f"register.{axis}", options, default, 1, describe)) > 1:
            plan, room = plan.but(registers={axis: count, **plan.registers}), room // count
    return plan


def _choose_matrices(plan: Plan, units: dict[str, int], choose: Chooser) -> Plan:
    """One or two of an intrinsic's matrices along each axis. With their operands, four of them fill eight registers."""
    for axis, unit in units.items():
        options = [n * unit for n in (1, 2) if (n - 1) * unit < plan.sizes[axis]]
        topic, key = (
            (Topic.REGISTER_TILE, f"register.{axis}") if plan.registers else (Topic.VECTOR_WIDTH, "vector_width")
        )
        size = choose(
            topic, plan.stage.name, key, options, options[-1], unit, functools.partial(plan.if_register, axis)
        )
        plan = plan.but(registers={axis: size, **plan.registers})
    return plan


@functools.lru_cache(maxsize=1024)
def _crossing(stage: Stage, vector: str) -> frozenset[str]:
    """The axes that are adjacent in a buffer which the lanes stride through."""
    uses = pattern(stage)
    strided = [access.strides for access in (*uses.reads, uses.write) if access.strides.get(vector, 1) != 1]
    return frozenset(axis for strides in strided for axis, stride in strides.items() if stride == 1)


def _choose_caches(plan: Plan, schedule: Schedule, stage: str, choose: Chooser) -> Schedule | Then:
    work, sizes, uses = plan.stage, plan.sizes, pattern(plan.stage)
    reused = [axis for axis in uses.reused if axis in sizes]
    if len(reused) > 1:
        tile, reducing = plan.tile(plan.registers), [axis.name for axis in work.reduce_axes if axis.name in sizes]
        blockable = [axis for axis in reducing if axis not in [own.name for own in work.group]]
        if blockable and plan.vector not in reducing and (_holds_sums(work) or _can_cache(schedule, stage)):
            axis = max(blockable, key=sizes.__getitem__)
            unit = plan.use.extents.get(axis, 1) if plan.use else 1
            size, inner = sizes[axis], math.prod([sizes[own] for own in reducing if own != axis])
            longest = next(own.extent for own in work.reduce_axes if own.name == axis)
            options = [
                n for n in _shares(size, unit) if n < size and n * inner >= 48 and n * MAX_OUTER_CHAIN >= longest
            ]
            options.append(size)
            default, describe = (
                nearest(options, (512 if _holds_sums(work) else 2048) // inner),
                functools.partial(plan.if_block, tile, axis),
            )
            length = choose(Topic.REDUCTION_TILE, stage, f"block.{axis}", options, default, size, describe)
            plan = plan.but(blocked=(axis, length) if length < size else None)
        for axis in reversed(reused):
            shares = _shares(sizes[axis], plan.registers.get(axis, 1))
            default = shares[0] if axis == plan.vector else nearest(shares, 256)
            describe = functools.partial(plan.if_cache, tile, axis)
            size = choose(Topic.CACHE_TILE, stage, f"cache.{axis}", shares, default, shares[-1], describe)
            plan = plan.but(caches={**plan.caches, axis: size})
    elif not work.reducer and schedule.nests[stage].host is None:
        plan = _choose_bands(plan, schedule, choose)
    return Then(schedule, functools.partial(_choose_order, plan))


def _choose_bands(plan: Plan, schedule: Schedule, choose: Chooser) -> Plan:
    """A stage that reads a rewrite's tiles goes through bands of whole ones, in which their stages can be computed."""
    sizes, work = plan.sizes, plan.stage
    for load in (own for own in work.loads if own.buffer.name in schedule.rewritten.stages):
        for dim, index in enumerate(load.indices):
            match index:
                case Call(op="floordiv", args=(Var(name=axis), Const(value=tile))) if axis in sizes:
                    inside = {own.name for index in load.indices[dim:] for own in index.vars} & sizes.keys()
                    wholes = {own: _shares(sizes[own], plan.registers.get(own, 1))[-1] for own in sorted(inside)}
                    options = _shares(sizes[axis], math.lcm(tile, plan.registers.get(axis, 1)))
                    describe = functools.partial(plan.if_band, wholes, axis)
                    size = choose(Topic.CACHE_TILE, work.name, "band", options, options[0], options[-1], describe)
                    return plan.but(caches={**wholes, axis: size}, outer=axis)
    return plan


def _choose_order(plan: Plan, schedule: Schedule, stage: str, choose: Chooser) -> Schedule | Then:
    """The innermost loop decides which operand stays in cache, and the outermost what the threads divide."""
    work, sizes, caches, vector = plan.stage, plan.sizes, plan.caches, plan.vector
    uses, spatial = pattern(work), [axis.name for axis in work.axes]
    # Without reuse or a transposition, the order in memory is the best.
    movable = {*caches, vector} if caches else spatial if uses.reused or _crossing(work, vector) else ()
    spans = {axis: caches.get(axis, sizes.get(axis, 1)) for axis in spatial if axis in movable}
    # By default a panel of the vector operand stays in cache, while the rows go by.
    rows_go_by = bool(caches and uses.reused) and vector == next(iter(caches))
    inner = outer = ""
    if options := [axis for axis, span in spans.items() if span > plan.registers.get(axis, 1)]:
        default = options[-2 if rows_go_by and options[-1] == vector and len(options) > 1 else -1]
        inner = choose(Topic.ORDER, stage, "innermost", options, default, options[-1], plan.if_inner)
        inner = inner if len(options) > 1 else ""
    if options := [axis for axis in spatial if axis in caches and caches[axis] < sizes[axis]]:
        default = vector if rows_go_by and vector in options else options[0]
        outer = choose(Topic.ORDER, stage, "outermost", options, default, options[0], plan.if_outer)
    plan = plan.but(inner=inner, outer=outer or plan.outer)
    can_cache = plan.blocked and _can_cache(schedule, stage)
    fits = math.prod(caches.values()) * DTYPE_BYTES[work.values[0].dtype] <= USUAL_SCRATCH
    if plan.blocked and not _holds_sums(work):
        if not fits:
            return _tiled(schedule, stage, plan.but(blocked=None))
        return _tiled(*_cache_tile(schedule, stage, plan), plan)
    if can_cache and fits and choose(Topic.CACHE_WRITE, stage, "cache_write", (0, 1), 0, 0, plan.so_far):
        return _tiled(*_cache_tile(schedule, stage, plan), plan)
    return _tiled(schedule, stage, plan)


def _can_cache(schedule: Schedule, stage: str) -> bool:
    return (nest := schedule.nests[stage]).host is None and len(nest.stage.outputs) == 1


def _holds_sums(stage: Stage) -> bool:
    """Whether its output can keep partial sums. If not, a cache tile has to."""
    return stage.outputs[0].dtype == stage.values[0].dtype


def _outer_axes(plan: Plan) -> list[str]:
    """The spatial axes in the order of the outer loops. Those without cache tiles, such as a batch, come first."""
    spatial = [axis.name for axis in plan.stage.axes]
    if not plan.caches:
        return sorted(spatial, key=plan.inner.__eq__)
    return sorted(spatial, key=lambda axis: (axis in plan.caches, axis != plan.outer))


def _tiled(schedule: Schedule, work: str, plan: Plan) -> Schedule | Then:
    """`work` is the plan's stage, or the one that computes a cache tile for it."""
    outer, run, middle, parts, depth = [], [], {}, {}, []
    for axis in _outer_axes(plan):
        cache, register = plan.caches.get(axis), plan.registers.get(axis)
        if cache and work == plan.stage.name:
            schedule = split(schedule, work, axis, (None, cache // (register or 1), register or 1))
            outer.append(f"{axis}.0")
            middle[axis], parts[axis] = f"{axis}.1", f"{axis}.2"
            continue
        if register:
            schedule, parts[axis] = split(schedule, work, axis, (None, register)), f"{axis}.1"
        name = f"{axis}.0" if register else axis
        if cache or (plan.caches and axis == plan.inner):
            middle[axis] = name
        else:
            outer.append(name)
    for var in plan.stage.reduce_axes:
        axis = var.name
        if axis == plan.vector:
            schedule = split(schedule, work, axis, (None, plan.registers[axis]))
            run.append(f"{axis}.0")
            parts[axis] = f"{axis}.1"
            continue
        if plan.blocked and axis == plan.blocked[0]:
            schedule = split(schedule, work, axis, (None, plan.blocked[1]))
            outer.append(f"{axis}.0")
            axis = f"{axis}.1"
        if plan.use and var.name == plan.use.depth[0]:
            schedule = split(schedule, work, axis, (None, plan.use.depth[1]))
            axis, depth = f"{axis}.0", [f"{axis}.1"]
        run.append(axis)
    axes = sorted([axis.name for axis in plan.stage.axes if axis.name in middle], key=plan.inner.__eq__)
    tiles, tile = [middle[axis] for axis in axes], depth + [parts[axis] for axis in plan.registers]
    spare = [name for axis, name in parts.items() if axis not in plan.registers]
    schedule = reorder(schedule, work, outer + tiles + spare + run + tile)
    for name in tile[:-1]:
        schedule = unroll(schedule, work, name)
    schedule = vectorize(schedule, work, tile[-1])
    schedule = tensorize(schedule, work, plan.use.intrinsic.name) if plan.use else schedule
    return Then(schedule, Packer(plan, work, outer, tiles).pack_next) if pattern(plan.stage).reused else schedule


@functools.lru_cache(maxsize=1024)
def _vector_axes(stage: Stage, extents: tuple[tuple[str, int], ...], lanes: int) -> list[str]:
    """The axes that are adjacent in some buffer or could be packed so, the most promising first."""
    uses, sizes, spatial = pattern(stage), dict(extents), [axis.name for axis in stage.axes]
    accesses = (*uses.reads, uses.write)
    axes = [
        axis
        for axis, size in sizes.items()
        if any(access.strides.get(axis) == 1 for access in accesses) or (axis in uses.reused and size >= lanes)
    ]
    if uses.cases and (others := [axis for axis in sizes if axis not in uses.cases]):
        return others[-1:]

    def cost(axis: str) -> float:
        strided = [read for read in uses.reads if read.strides.get(axis, 1) != 1]
        can_pack = axis in uses.reused and len(uses.reused) > 1
        effort = 1 + sum(read.rate * (0.1 if can_pack and not read.is_masked else 4) for read in strided)
        effort += 0.3 * (uses.write.strides.get(axis, 1) != 1)
        return (effort + 0.5 * (axis not in spatial)) * -(-sizes[axis] // lanes) * lanes / sizes[axis]

    # With its lanes along a group, a sum would apply the scale to every term.
    across = [axis for axis in sizes if axis in uses.reused and sizes[axis] >= lanes] if stage.group else []
    return sorted(across or axes or sizes, key=cost)


@functools.lru_cache(maxsize=4096)
def _shares(size: int, unit: int) -> tuple[int, ...]:
    """Multiples of `unit` that cut `size` into 1, 2, 4 or more nearly equal parts, in rising order."""
    units = -(-size // unit)
    return tuple(sorted({unit, *(unit * -(-units // parts) for parts in (1, 2, 4, 8, 16, 32))}))


def _cache_tile(schedule: Schedule, stage: str, plan: Plan) -> tuple[Schedule, str]:
    """Keep each cache tile's partial sums in a buffer of its own. Returns the stage that now does the work."""
    schedule = cache_write(schedule, stage)
    names = list(schedule.nests)
    work = names[names.index(stage) - 1]
    for axis, size in plan.caches.items():
        schedule = split(schedule, stage, axis, (None, size))
    outer = [f"{axis}.0" if axis in plan.caches else axis for axis in _outer_axes(plan)]
    schedule = reorder(schedule, stage, outer + [f"{axis}.1" for axis in reversed([*plan.caches])])
    schedule = vectorize_rows(schedule, stage, plan.target)
    return compute_at(schedule, work, stage, outer[-1]), work
