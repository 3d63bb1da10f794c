"""`load`: a saved kernel, rebuilt and checked on this machine."""

import base64
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rlsched import targets
from rlsched.errors import Error
from rlsched.files import read_versioned
from rlsched.frontend.structure import pack
from rlsched.ir.workload import Workload
from rlsched.lower import Pass
from rlsched.measure.builder import Builder
from rlsched.measure.pool import Failure
from rlsched.measure.session import Session
from rlsched.runtime.kernel import FORMAT, FORMAT_VERSION, Kernel
from rlsched.schedule import replay
from rlsched.tuning import customisation


def load(
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    passes: Sequence[tuple[int, Pass]] = (),
    builder: Builder | None = None,
) -> Kernel:
    """Open what `Kernel.save` wrote. The file holds no code: its schedule is compiled and checked again.

    It is built for the target that it was tuned for where this machine has that, and else for the device of that
    kind that it does have. Its `latency` is None, as it has not been timed here.
    A kernel that was made with `passes`, or with a `builder` whose hooks change its code, needs them again.
    """
    data = read_versioned(Path(path).expanduser(), FORMAT, FORMAT_VERSION)
    try:
        workload = Workload.from_json(data["workload"])
        schedule = replay(workload, data["trace"])
        captured = workload.inputs[len(workload.inputs) - len(data["bound"]) :]
        bound = [
            np.frombuffer(base64.b64decode(text, validate=True), buffer.dtype).reshape(buffer.shape).copy()
            for text, buffer in zip(data["bound"], captured, strict=True)
        ]
        saved, structure, report = str(data["target"]), data["structure"], dict(data["report"])
        report |= {key: list(map(str, report[key])) for key in ("passes", "hooks") if key in report}
        promised = [int(position) for position in data.get("promised", ())]
        pack(structure, [False] * len(workload.outputs))
    except (Error, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Error(f"{path} is damaged ({error!r}); save the kernel again") from error
    device = targets.resolve(target) if target else _nearest(saved)
    session = Session(workload, device, None, builder, passes=passes)
    if lacking := customisation.missing(report, session, "passes"):
        raise Error(f"{path} was made with the passes {', '.join(lacking)}; give them to rlsched.load as passes=")
    with contextlib.closing(session):
        built = session.checked(schedule)
    is_same = not isinstance(built, Failure) and built.digest == report.get("digest")
    if not is_same and (lacking := customisation.missing(report, session, "hooks")):
        raise Error(f"{path} was made with {', '.join(lacking)}; give rlsched.load a builder= that has the same")
    if isinstance(built, Failure):
        raise Error(f"the kernel in {path} fails on {device} ({built.kind}: {built.message}); tune it again here")
    report = {key: value for key, value in report.items() if key not in customisation.KEYS}
    report |= customisation.describe(session, built)
    return Kernel(schedule, device, built, None, structure, bound, report, promised)


def _nearest(saved: str) -> targets.Target:
    kind = saved.partition(":")[0]
    try:
        target = targets.resolve(saved)
    except Error:
        return targets.resolve(kind)
    return target if target.runnable or (kind == "cuda" and not targets.device_count()) else targets.resolve(kind)
