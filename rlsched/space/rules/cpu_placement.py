"""The CPU's rule for where a stage is computed."""

import functools
import math
from collections.abc import Mapping
from math import log2
from typing import NamedTuple

from rlsched.schedule import Schedule, compute_at
from rlsched.schedule.access import pattern
from rlsched.schedule.bounds import region_sizes
from rlsched.schedule.placement import why_not_compute_at
from rlsched.schedule.state import Nest
from rlsched.schedule.tile import tile_cuts
from rlsched.space import facts
from rlsched.space.decisions import Chooser, Topic
from rlsched.space.facts import Copy
from rlsched.space.postprocs.verify import scratch_bytes
from rlsched.targets import CpuTarget

# What the stages inside one root may take for each thread. Only a rewrite's blocks go up to the verifier's limit.
USUAL_SCRATCH = 1 << 20


class _Site(NamedTuple):
    """A host's loop. The stage runs `runs` times there, each time over a region of these sizes."""

    host: str
    loop: str
    sizes: tuple[int, ...]
    runs: int


def scratch_left(schedule: Schedule, nest: Nest) -> int:
    """The bytes that may still be attached inside the nest's root."""
    while nest.host is not None:
        nest = schedule.nests[nest.host]
    return USUAL_SCRATCH - scratch_bytes(schedule, nest)


def choose_location(schedule: Schedule, stage: str, choose: Chooser) -> Schedule:
    """Offer the root, and each legal outer loop around the consumers that does not multiply the stage's work."""
    nest, target = schedule.nests[stage], choose.target
    assert isinstance(target, CpuTarget)
    consumers = schedule.flow.consumers[stage]
    if not consumers or schedule.is_output(nest.stage) or stage in schedule.constant_stages():
        return schedule
    reader = schedule.nests[consumers[-1].name]
    whole, default = math.prod(nest.sizes), "root"
    room = scratch_left(schedule, reader) * whole // sum([output.nbytes for output in nest.stage.outputs])
    budget, cases = min(USUAL_SCRATCH, target.max_scratch_bytes), pattern(nest.stage).cases
    sites = {"root": _Site("", "", nest.sizes, 1)}
    for host in reversed([reader, *(host for host, _ in schedule.hosts(reader))]):
        runs = math.prod([loop.extent for loop in schedule.loops_around(host)])
        for depth, loop in enumerate(host.loops[: tile_cuts(host)[0]], 1):
            runs *= loop.extent
            if (loop.extent == 1 and not loop.attached) or why_not_compute_at(schedule, nest, host, depth):
                continue
            region = math.prod(sizes := region_sizes(schedule.flow, nest.stage, host, depth, "local"))
            has_cases = all(
                n == axis.extent for axis, n in zip(nest.stage.axes, sizes, strict=True) if axis.name in cases
            )
            if has_cases and region * runs <= 3 * whole and region <= room:
                sites[name := f"{host.stage.name}.{loop.name}"] = _Site(host.stage.name, loop.name, sizes, runs)
                # By default, each stage takes no more than its share of the scratch.
                fits = 8 * region * len(nest.stage.outputs) * len(schedule.nests) <= budget
                work = region * nest.stage.points // whole
                if fits and region * runs == whole and work >= 4 * target.lanes and not pattern(nest.stage).reused:
                    default = name
    describe = functools.partial(_describe, nest, reader, sites, target)
    choice = choose(Topic.LOCATION, stage, "location", list(sites), default, "root", describe)
    return schedule if choice == "root" else compute_at(schedule, stage, *sites[choice][:2])


def _describe(nest: Nest, reader: Nest, sites: Mapping[str, _Site], target: CpuTarget, name: str) -> tuple[Copy]:
    site, whole, uses = sites[name], math.prod(nest.sizes), pattern(nest.stage)
    region = math.prod(site.sizes)
    # A stage with reuse gains from it only along the axes of which its region has several points.
    reused = [size for axis, size in zip(nest.stage.axes, site.sizes, strict=True) if axis.name in uses.reused]
    copy = Copy(
        is_stored=1,
        is_attached=bool(site.host),
        size=facts.over(nest.stage.outputs[0].itemsize * region, target.caches[0]),
        recomputation=3 * log2(region * site.runs / whole),
        reads_of_each=log2(max(1, reader.stage.points / whole)) / 5,
        row=log2(max([1, *site.sizes[-1:]]) / target.lanes) / 3,
        work_per_run=log2(region * nest.stage.points / whole) / 5 - 2,
        outer_jobs=log2(site.runs / target.threads) / 5,
        is_masked=any(read.is_masked for read in uses.reads),
        reuse_inside=log2(min(reused, default=1)) / 3,
    )
    return (copy,)
