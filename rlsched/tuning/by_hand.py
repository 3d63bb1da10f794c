"""`build`: a checked kernel from a schedule that was written by hand or left by an episode."""

import contextlib
from collections.abc import Sequence

from rlsched import targets
from rlsched.errors import Error
from rlsched.lower import Pass
from rlsched.measure.pool import Failure
from rlsched.measure.session import Session
from rlsched.runtime.kernel import Kernel
from rlsched.schedule import Schedule
from rlsched.space.postprocs import postprocess
from rlsched.tuning import customisation


def build(schedule: Schedule, *, target: str = "auto", passes: Sequence[tuple[int, Pass]] = ()) -> Kernel:
    """Postprocess, compile and check a schedule. `passes` are (phase, function) pairs, run during lowering."""
    if not isinstance(schedule, Schedule):
        raise Error(f"build takes a Schedule, not a {type(schedule).__name__}; for a workload, call tune")
    device = targets.resolve(target)
    schedule = postprocess(schedule, device)
    with contextlib.closing(Session(schedule.workload, device, None, passes=passes)) as session:
        built = session.checked(schedule)
    if isinstance(built, Failure):
        raise Error(f"the kernel for {schedule.workload.name} failed ({built.kind}): {built.message}")
    return Kernel(schedule, device, built, None, report=customisation.describe(session, built))
