"""Primitives that reshape and mark the loops of one stage."""

import math
from collections.abc import Sequence

from rlsched.errors import ScheduleError, suggest
from rlsched.ir.buffer import LOCAL, SHARED
from rlsched.schedule.bounds import region_sizes
from rlsched.schedule.state import (
    BLOCKS,
    GPU_AXES,
    PARALLEL,
    SERIAL,
    THREADS,
    UNROLLED,
    VECTOR,
    VIRTUAL,
    Kind,
    Loop,
    Nest,
    Notes,
    Schedule,
    plain_nest,
)

_BOUND = frozenset(GPU_AXES)


# The most iterations of one nest, counting those that guards skip.
_MAX_ITERATIONS = 1 << 52


def refusal(verb: str, stage: str, what: object, reason: str) -> ScheduleError:
    return ScheduleError(f"cannot {verb} {stage}.{what}: {reason}")


def _check_unmarked(verb: str, stage: str, loop: Loop) -> None:
    if loop.notes or loop.kind in _BOUND:
        raise refusal(verb, stage, loop.name, f"it is annotated or bound; {verb} it first, and mark the result")


def _check_list(verb: str, stage: str, what: object, items: object, example: str) -> None:
    if not isinstance(items, list | tuple):
        raise refusal(verb, stage, what, f"{items!r} is not a list; give one such as {example}")


def _grown_attached(schedule: Schedule, nest: Nest, split_loop: str, through: int) -> list[Nest]:
    """Resize the stages attached further out, whose regions widen when a split overshoots its extent.

    Only a stage that still has plain loops can be resized.
    """
    grown = []
    for depth, loop in enumerate(nest.loops[:through], 1):
        for child in schedule.attached(loop):
            sizes = region_sizes(schedule.flow, child.stage, nest, depth, child.scope)
            if sizes != child.sizes:
                if child.loops != plain_nest(child.stage, child.sizes).loops:
                    reason = f"it would change the region of {child.stage.name}; split before scheduling that stage"
                    raise refusal("split", nest.stage.name, split_loop, reason)
                plain = plain_nest(child.stage, sizes)
                grown.append(child._replace(loops=plain.loops, sizes=plain.sizes, derived=plain.derived))
    return grown


def split(schedule: Schedule, stage: str, loop: str, factors: Sequence[int | None]) -> Schedule:
    """Turn `for i in range(10)` into `for i.0 in range(3): for i.1 in range(4)`, given factors (None, 4).

    The factors, outermost first, need not divide the extent. One may be None, to be inferred.
    """
    nest = schedule.nest(stage)
    position = nest.position(loop)
    old = nest.loops[position]
    _check_list("split", stage, loop, factors, "[None, 4]")
    _check_unmarked("split", stage, old)
    product, inferred = 1, 0
    for factor in factors:
        if factor is None:
            inferred += 1
        elif type(factor) is int and factor > 0:
            product *= factor
        else:
            raise refusal(
                "split", stage, loop, f"the factor {factor!r} is not a positive whole number; None infers one"
            )
    if inferred > 1:
        raise refusal("split", stage, loop, "several factors are None; at most one can be inferred")
    if not inferred and (product < old.extent or not factors):
        raise refusal("split", stage, loop, f"the factors' product is too small; it must reach {old.extent}")
    rest = -(-old.extent // product)
    covered = product * rest

    axis, stride, derived = old.axis, old.stride, nest.derived
    if covered > old.extent and old.extent * stride < nest.extent_of(axis):
        # The excess would run into the next tile of the same axis, so it needs a guard of its own.
        axis, stride, derived = loop, 1, (*derived, (loop, (Loop(*old[:5]),)))
    new = []
    stride *= covered
    for number, factor in enumerate(factors):
        stride //= factor or rest
        new.append(Loop(f"{loop}.{number}", factor or rest, axis, stride, old.reduces))
    if old.attached:
        new[-1] = new[-1]._replace(attached=old.attached)
    nest = Nest(nest.stage, (*nest.loops[:position], *new, *nest.loops[position + 1 :]), nest.sizes, derived, *nest[4:])
    if covered > old.extent and math.prod([own.extent for own in nest.loops]) > _MAX_ITERATIONS:
        raise refusal("split", stage, loop, "its loops would overflow 64-bit indices; use smaller factors")
    attached = _grown_attached(schedule, nest, loop, position) if covered > old.extent else ()
    return schedule.after(("split", stage, loop, tuple(factors)), nest, *attached)


def fuse(schedule: Schedule, stage: str, loops: Sequence[str]) -> Schedule:
    """Turn `for i in range(2): for j in range(3)` into `for i_j in range(6)`."""
    nest = schedule.nest(stage)
    _check_list("fuse", stage, loops, loops, '["i", "j"]')
    if not loops:
        raise refusal("fuse", stage, loops, "the list is empty; name one or more adjacent loops")
    first = nest.position(loops[0])
    end = first + len(loops)
    parts = nest.loops[first:end]
    if [part.name for part in parts] != list(loops):
        raise refusal("fuse", stage, loops, "they are not adjacent, outermost first; reorder them")
    for part in parts:
        _check_unmarked("fuse", stage, part)
        if part.reduces != parts[0].reduces:
            raise refusal("fuse", stage, loops, "spatial and reduction loops do not mix; fuse each kind apart")
        if part.attached and part is not parts[-1]:
            reason = f"{part.attached[0]} is computed between them, at {part.name}; fuse before compute_at"
            raise refusal("fuse", stage, loops, reason)
    name, derived = "_".join(loops), nest.derived
    if len(parts) == 1:
        fused = parts[0]._replace(kind=SERIAL)
    else:
        extent = math.prod([part.extent for part in parts])
        fused = Loop(name, extent, name, 1, parts[0].reduces, SERIAL, (), parts[-1].attached)
        derived = (*derived, (name, tuple([Loop(*part[:5]) for part in parts])))
    nest = Nest(nest.stage, (*nest.loops[:first], fused, *nest.loops[end:]), nest.sizes, derived, *nest[4:])
    return schedule.after(("fuse", stage, tuple(loops)), nest)


def reorder(schedule: Schedule, stage: str, loops: Sequence[str]) -> Schedule:
    """Put the named loops in this order, in the places that they hold. The others stay where they are."""
    nest = schedule.nest(stage)
    _check_list("reorder", stage, loops, loops, '["j", "i"]')
    places = {loop.name: position for position, loop in enumerate(nest.loops)}
    sources = [places[name] if name in places else nest.position(name) for name in loops]
    if len(set(sources)) < len(sources):
        raise refusal("reorder", stage, loops, "a loop is named twice; name each once")
    order = list(range(len(nest.loops)))
    for place, source in zip(sorted(sources), sources, strict=True):
        order[place] = source
    for place, loop in enumerate(nest.loops):
        if not loop.attached:
            continue
        # An attached stage's region spans the virtual threads on both sides of its loop, so those may cross it.
        crossing = set(order[: order.index(place)]).symmetric_difference(range(place))
        if any(nest.loops[n].kind is not VIRTUAL for n in crossing):
            reason = f"{loop.attached[0]} is computed at {loop.name}; reorder on one side of it, or before compute_at"
            raise refusal("reorder", stage, loops, reason)
    if nest.loops[-1].kind is VECTOR and order[-1] != len(order) - 1:
        raise refusal("reorder", stage, loops, "a vector loop must stay innermost; reorder before vectorize")
    return schedule.after(("reorder", stage, tuple(loops)), nest.with_loops(tuple([nest.loops[n] for n in order])))


def _marked(nest: Nest, position: int, verb: str, kind: Kind) -> Nest:
    loop = nest.loops[position]
    if loop.kind is not SERIAL or loop.notes:
        raise refusal(verb, nest.stage.name, loop.name, "it is already marked; split it, and mark each part")
    return nest.with_loop(position, Loop(*loop[:5], kind, (), loop.attached))


def parallel(schedule: Schedule, stage: str, loop: str) -> Schedule:
    """Share a spatial loop's iterations among the CPU's threads."""
    nest = schedule.nest(stage)
    position = nest.position(loop)
    if nest.loops[position].reduces:
        raise refusal("parallel", stage, loop, "its iterations update the same elements; apply rfactor first")
    related = [*schedule.loops_around(nest), *nest.loops]
    for inner in nest.loops[position:]:
        related += [x for name in inner.attached for n in schedule.family(schedule.nests[name]) for x in n.loops]
    if any(other.kind is PARALLEL for other in related):
        raise refusal("parallel", stage, loop, "a loop around or inside it is parallel; fuse the loops instead")
    return schedule.after(("parallel", stage, loop), _marked(nest, position, "parallel", PARALLEL))


def vectorize(schedule: Schedule, stage: str, loop: str) -> Schedule:
    """Run the innermost loop in vector lanes. A reduction loop gets one accumulator for each lane."""
    nest = schedule.nest(stage)
    position = nest.position(loop)
    if position != len(nest.loops) - 1:
        raise refusal(
            "vectorize", stage, loop, f"only the innermost loop, {nest.loops[-1].name}, can be; reorder first"
        )
    if nest.loops[position].attached:
        raise refusal("vectorize", stage, loop, "another stage is computed at it; split it before compute_at")
    return schedule.after(("vectorize", stage, loop), _marked(nest, position, "vectorize", VECTOR))


def unroll(schedule: Schedule, stage: str, loop: str, factor: int | None = None) -> Schedule:
    """Replace a loop by copies of its body: all of them, or `factor` in each iteration of a shorter loop."""
    nest = schedule.nest(stage)
    position = nest.position(loop)
    if factor is not None and (type(factor) is not int or factor < 1):
        raise refusal("unroll", stage, loop, f"the factor {factor!r} is not a positive whole number")
    marked = _marked(nest, position, "unroll", UNROLLED)
    if factor is not None:
        marked = nest.with_loop(position, nest.loops[position]._replace(notes=(("unroll", factor),)))
    return schedule.after(("unroll", stage, loop, factor), marked)


def bind(schedule: Schedule, stage: str, loop: str, axis: str) -> Schedule:
    """Run a loop across a GPU's blocks or threads. Threads on a reduction loop combine their partial results.

    With "vthread", each thread does the work of several side by side: postprocessing moves the loop into its register
    tile, and the stages computed inside the loop serve all its iterations at once. Several loops can be virtual.
    """
    nest = schedule.nest(stage)
    position = nest.position(loop)
    if axis not in _BOUND:
        raise refusal("bind", stage, loop, f"there is no axis {axis!r}; {suggest(str(axis), GPU_AXES)}")
    kind = Kind(axis)
    if kind is VIRTUAL and nest.loops[position].reduces:
        raise refusal("bind", stage, loop, "virtual threads take only spatial loops; use thread.x or unroll")
    if kind is VIRTUAL and any(inner.attached for inner in nest.loops[position:]):
        raise refusal("bind", stage, loop, "a stage is computed inside it; bind before compute_at")
    if kind is not VIRTUAL and any(other.kind is kind for other in nest.loops):
        raise refusal("bind", stage, loop, f"another loop has {axis}; fuse them, or take another axis")
    if kind in BLOCKS and (nest.host or nest.loops[position].reduces):
        raise refusal("bind", stage, loop, "blocks take only the spatial loops of a stage at the root; see rfactor")
    if kind in THREADS and nest.scope == LOCAL:
        raise refusal("bind", stage, loop, 'each thread has its own copy; compute_at with scope "shared"')
    if kind in THREADS and nest.loops[position].reduces and kind is Kind.THREAD_Z:
        raise refusal("bind", stage, loop, "a reduction runs across thread.x and thread.y only")
    if kind in THREADS and any(inner.attached for inner in nest.loops[position:]):
        inside = [n for x in nest.loops[position:] for g in schedule.attached(x) for n in schedule.family(g)]
        if any(member.scope == SHARED for member in inside):
            raise refusal("bind", stage, loop, "a shared stage is computed inside it; bind before compute_at")
    return schedule.after(("bind", stage, loop, str(axis)), _marked(nest, position, "bind", kind))


def annotate(schedule: Schedule, stage: str | None, loop: str | None, key: str, value: int | None) -> Schedule:
    """Attach a whole number to a loop, or with no stage and loop to the schedule. None removes it.

    On a loop, "unroll" is a partial unrolling factor, and "pipeline" fetches ahead the shared stages computed at it:
    1 through registers, and more by asynchronous copies into that many buffers. "resident" asks that this many GPU
    blocks fit on a multiprocessor, and "min_threads" and "max_threads" are a range that the verifier holds the block
    to. On a CPU, "prefetch" has the vector loads inside prefetch that many iterations ahead. On the schedule,
    postprocessing reads "parallel" and "unroll". docs/gpu.md has the notes for tensor cores.
    """
    if not isinstance(key, str) or not (value is None or type(value) is int):
        raise ScheduleError(f"cannot annotate with {key!r} = {value!r}: give a string and a whole number")
    if (stage is None) != (loop is None):
        raise ScheduleError(f"cannot annotate {stage}.{loop}: name both a stage and a loop, or neither")
    if stage is not None and key == "unroll" and value is not None and value < 1:
        raise refusal("annotate", stage, loop, f"the factor {value} is not a positive whole number")

    def updated(notes: Notes) -> Notes:
        return tuple(sorted([pair for pair in notes if pair[0] != key] + ([] if value is None else [(key, value)])))

    step = ("annotate", stage, loop, key, value)
    if stage is None or loop is None:
        return schedule.but(notes=updated(schedule.notes), trace=(*schedule.trace, step))
    nest = schedule.nest(stage)
    position = nest.position(loop)
    old = nest.loops[position]
    return schedule.after(step, nest.with_loop(position, old._replace(notes=updated(old.notes))))
