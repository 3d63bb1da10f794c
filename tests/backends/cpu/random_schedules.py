"""Random schedules: any primitives with any arguments, or any decisions of the rules."""

import contextlib

from rlsched.errors import ScheduleError
from rlsched.schedule import Schedule
from rlsched.schedule.trace import PRIMITIVES
from rlsched.space import Space
from rlsched.space.postprocs import postprocess

_FACTORS = (1, 2, 2, 3, 4, 4, 5, 7, 8, 16, 16, 19, 32)
_GRAPH = ("inline", "reverse_inline", "reverse_inline", "rfactor", "cache_read", "cache_write")
_SHAPING = ("split", "split", "split", "fuse", "reorder", "reorder")
_MARKING = ("vectorize", "vectorize", "unroll", "unroll", "parallel", "annotate", "transform_layout")
_FINISHING = ("decompose_reduction", "storage_align")


def guided_schedule(rng, workload, target):
    space = Space(workload, target)
    candidate, position = space.default, 0
    while position < len(candidate.decisions):
        varied = space.vary(candidate, position, rng.choice(candidate.decisions[position].options), False)
        candidate, position = candidate if varied.reason else varied, position + 1
    for _ in range(rng.randint(0, 2)):
        if mutations := space.mutations(candidate):
            varied = space.vary(candidate, *rng.choice(mutations)[1:], True)
            candidate = candidate if varied.reason else varied
    return candidate.schedule


def free_schedule(rng, workload, target):
    """Mostly in the order that lets most steps apply: the graph, then each stage in turn, then anything."""
    schedule = Schedule.of(workload)

    def attempt(names, stage=None):
        nonlocal schedule
        name = rng.choice(names)
        arguments = _arguments(rng, schedule, name, stage or rng.choice(list(schedule.nests)))
        with contextlib.suppress(ScheduleError):
            changed = PRIMITIVES[name](schedule, *arguments)
            postprocess(changed, target)
            schedule = changed

    for _ in range(rng.randint(0, 4)):
        attempt(_GRAPH)
    placings = rng.choice((2, 12))
    # compute_at needs its consumers' loops, and reverse_compute_at its producer's.
    placing, order = ("compute_at", -1) if rng.random() < 0.7 else ("reverse_compute_at", 1)
    for stage in list(schedule.nests)[::order]:
        for names, most in (([placing], placings), (_SHAPING, 5), (_MARKING, 4), (_FINISHING, 2)):
            for _ in range(rng.randint(0, most)):
                attempt(names, stage)
        if placing == "reverse_compute_at":  # These attached stages are for the next stage to take over.
            for buffer in schedule.nests[stage].stage.inputs:
                if buffer.name in schedule.nests and rng.random() < 0.5:
                    attempt(["compute_at"], buffer.name)
    for _ in range(rng.randint(0, 12)):
        attempt((*_GRAPH, *_SHAPING, *_MARKING, *_FINISHING, "compute_at", "reverse_compute_at"))
    return postprocess(schedule, target)


def _arguments(rng, schedule, name, stage):
    nest = schedule.nests[stage]
    loops = [loop.name for loop in nest.loops]
    reads = [buffer.name for buffer in nest.stage.inputs] or [stage]
    match name:
        case "split":
            factors = [rng.choice(_FACTORS) for _ in range(rng.choice((1, 2, 2, 2, 3)))]
            if rng.random() < 0.9:
                factors[rng.choice((0, rng.randrange(len(factors))))] = None
            return stage, rng.choice(loops), factors
        case "fuse":
            first = rng.randrange(len(loops))
            return stage, loops[first : first + rng.randint(2, 3)]
        case "reorder":
            return stage, rng.sample(loops, rng.randint(1, len(loops)))
        case "vectorize":
            return stage, loops[-1]
        case "unroll":
            return stage, rng.choice([rng.choice(loops), *loops[-2:]]), rng.choice((None, None, 2, 3, 4))
        case "parallel":
            return stage, rng.choice(loops)
        case "annotate":
            place = rng.choice([(None, None), (stage, rng.choice(loops))])
            return *place, rng.choice(("parallel", "unroll")), rng.choice((None, 0, 2, 16, 32))
        case "compute_at":
            reader = schedule.nests[rng.choice(schedule.flow.consumers[stage] or [nest.stage]).name]
            host = rng.choice([reader, *(host for host, _ in schedule.hosts(reader))])
            return stage, host.stage.name, rng.choice(host.loops).name
        case "reverse_compute_at":
            source = schedule.nests.get(rng.choice(reads), nest)
            return stage, source.stage.name, rng.choice(source.loops).name
        case "decompose_reduction":
            return stage, rng.choice(loops)
        case "storage_align":
            factor = rng.choice(_FACTORS)
            return stage, rng.randrange(len(nest.sizes) or 1), factor, rng.choice((0, rng.randrange(factor)))
        case "transform_layout":
            return stage, _packing(rng, len(nest.sizes)), rng.choice((0, 0, 1, 4))
        case "cache_read":
            source = rng.choice(nest.stage.inputs or nest.stage.outputs)
            return stage, source.name, _packing(rng, len(source.shape)) if rng.random() < 0.4 else ()
        case "reverse_inline":
            return stage, rng.choice(reads)
        case "rfactor":
            return stage, rng.choice(nest.stage.reduce_axes or nest.loops).name, rng.choice((1, 2, 3, 4, 7))
    return (stage,)


def _packing(rng, rank):
    digits = [(dim, 1) for dim in range(rank)]
    digits += [(rng.randrange(rank), rng.choice((2, 3, 4, 16))) for _ in range(rng.randint(0, 2) if rank else 0)]
    return rng.sample(digits, len(digits))
