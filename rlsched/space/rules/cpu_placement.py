"""CPU rules for where a stage is computed, and for the schedule's parallel and unroll annotations."""

import math

from rlsched.schedule import Schedule, annotate, compute_at
from rlsched.schedule.access import pattern
from rlsched.schedule.bounds import region_sizes
from rlsched.schedule.placement import why_not_compute_at
from rlsched.schedule.tile import tile_cuts
from rlsched.space.decisions import Chooser, Topic
from rlsched.targets import CpuTarget

JOBS_PER_CORE = 16
UNROLL_BUDGETS = (0, 16, 64, 512)
# Below this many points, waking the other threads usually costs more than they give.
_WORTH_THREADS = 1 << 16


def choose_location(schedule: Schedule, stage: str, choose: Chooser) -> Schedule:
    """Offer the root, and each legal outer loop around the consumers that does not multiply the stage's work."""
    nest, target = schedule.nests[stage], choose.target
    assert isinstance(target, CpuTarget)
    consumers = schedule.flow.consumers[stage]
    if not consumers or schedule.is_output(nest.stage) or stage in schedule.constant_stages():
        return schedule
    reader = schedule.nests[consumers[-1].name]
    whole, default = math.prod(nest.sizes), "root"
    sites: dict[str, tuple[str, str]] = {}
    for host in reversed([reader, *(host for host, _ in schedule.hosts(reader))]):
        runs = math.prod([loop.extent for loop in schedule.loops_around(host)])
        for depth, loop in enumerate(host.loops[: tile_cuts(host)[0]], 1):
            runs *= loop.extent
            if (loop.extent == 1 and not loop.attached) or why_not_compute_at(schedule, nest, host, depth):
                continue
            region = math.prod(region_sizes(schedule.flow, nest.stage, host, depth, "local"))
            if region * runs <= 3 * whole:
                sites[name := f"{host.stage.name}.{loop.name}"] = (host.stage.name, loop.name)
                # A share of the scratch for each stage keeps every default completion within the limit.
                fits = 8 * region * len(nest.stage.outputs) * len(schedule.nests) <= target.max_scratch_bytes
                work = region * nest.stage.points // whole
                if fits and region * runs == whole and work >= 4 * target.lanes and not pattern(nest.stage).reused:
                    default = name
    choice = choose(Topic.LOCATION, stage, "location", ["root", *sites], default)
    return schedule if choice == "root" else compute_at(schedule, stage, *sites[choice])


def annotate_cpu(schedule: Schedule, stage: str, choose: Chooser) -> Schedule:
    """Set the two root annotations that postprocessing resolves. They belong to the schedule, so this acts once."""
    target = choose.target
    assert isinstance(target, CpuTarget)
    if stage != next(iter(schedule.nests)):
        return schedule
    given, cap = dict(schedule.notes), target.threads * JOBS_PER_CORE  # A custom rule may have set either.
    if "parallel" not in given:
        options = (1, cap) if target.threads > 1 else (1,)
        default = cap if schedule.workload.points >= _WORTH_THREADS else 1
        schedule = annotate(schedule, None, None, "parallel", choose(Topic.PARALLEL, "", "parallel", options, default))
    if "unroll" not in given and any(stage.reducer for stage in schedule.flow.stages):
        schedule = annotate(schedule, None, None, "unroll", choose(Topic.UNROLL, "", "unroll", UNROLL_BUDGETS, 64))
    return schedule
