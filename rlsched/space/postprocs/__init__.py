"""Postprocessors finish a schedule and verify it. What they reject is masked in the environment."""

from collections.abc import Callable, Sequence

from rlsched.errors import Error
from rlsched.schedule import Schedule, annotate
from rlsched.space.postprocs.annotations import apply_parallel, apply_unroll
from rlsched.space.postprocs.binding import bind_the_rest, interleave_virtual_threads
from rlsched.space.postprocs.verify import verify_cpu, verify_cuda
from rlsched.targets import Target

# Returns the finished schedule, or raises ScheduleError with the reason.
Postprocessor = Callable[[Schedule, Target], Schedule]
_FINISHERS: dict[str, list[Postprocessor]] = {
    "cpu": [apply_parallel, apply_unroll],
    "cuda": [interleave_virtual_threads, bind_the_rest],
}
_VERIFIERS: dict[str, Postprocessor] = {"cpu": verify_cpu, "cuda": verify_cuda}


def postprocess(schedule: Schedule, target: Target, custom: Sequence[Postprocessor] = ()) -> Schedule:
    """The custom postprocessors see a finished schedule, and the verifier sees what they return."""
    for finish in _FINISHERS[target.kind]:
        schedule = finish(schedule, target)
    # The root annotations have been applied. Removing them makes equal programs compare equal.
    for key, _ in schedule.notes:
        schedule = annotate(schedule, None, None, key, None)
    for postprocessor in custom:
        if not isinstance(schedule := postprocessor(schedule, target), Schedule):
            raise Error(f"the postprocessor {postprocessor} returned {schedule!r}; return the schedule, or raise")
    return _VERIFIERS[target.kind](schedule, target)
