"""Looking up what a tune found, and the moves that led there."""

import contextlib
import json
import os
import timeit

import numpy as np

from rlsched import targets
from rlsched.agents.search.guide import Guide
from rlsched.agents.search.tree import Node, follow
from rlsched.backends.cpu.roofline import Roofline
from rlsched.envs.state import State
from rlsched.errors import Error
from rlsched.measure.pool import Failure
from rlsched.measure.records import Records
from rlsched.measure.session import Session
from rlsched.runtime.kernel import Kernel
from rlsched.schedule import replay
from rlsched.schedule.access import pattern
from rlsched.targets import CpuTarget
from rlsched.tuning.saved import load
from rlsched.tuning.tune import tune
from rlsched.workloads.specs import parse_spec


def find_tuned(name: str, target: str, policy: os.PathLike[str] | None = None) -> Kernel:
    """From a saved kernel's file, or from the records of a spec string. An absent device gets the untimed answer."""
    if os.path.isfile(name) or name.endswith(".json"):
        return load(name, target=None if target == "auto" else target)
    workload, device = parse_spec(name), targets.resolve(target)
    with contextlib.closing(Records(optional=True)) as records:
        session = Session(workload, device, records)
    if (best := session.best()) is None and not device.runnable:
        return tune(workload, target=target, trials=0, policy=policy)
    if best is None:
        command = f"rlsched tune {workload.name}" + ("" if target == "auto" else f" --target {target}")
        raise Error(f"{workload.name} has not been tuned for {device}; run `{command}` first")
    schedule = replay(workload, best.trace)
    if isinstance(built := session.checked(schedule), Failure):
        raise Error(f"the stored kernel fails now ({built.kind}: {built.message}); tune it again")
    return Kernel(schedule, device, built, best.retimed or best.latency, report={"moves": best.choices})


def describe_moves(tuned: Kernel, guide: Guide) -> list[str]:
    """Each decision with the guide's confidence in it, the runners-up, and the limit that masked any option."""
    start = State.start(tuned.schedule.workload, tuned.target, free=guide.is_free)
    (steps, candidate), lines = follow(Node(start, guide.logits), tuned.report.get("moves", {})), []
    if json.dumps(candidate.schedule.trace) != json.dumps(tuned.schedule.trace):
        return [f"the built-in rules for {tuned.target} did not make this schedule; see its primitives"]
    for position, (node, taken) in enumerate(steps):
        legal = [number for number in np.argsort(-node.logits, kind="stable") if node.is_legal(number)]
        shares = np.exp(node.logits - np.logaddexp.reduce(node.logits[legal]))
        names = [move if start.is_free else move.value for move in node.moves]
        others = ", ".join([f"{names[number]} at {shares[number]:.0%}" for number in legal if number != taken][:3])
        lines.append(f"{node.moves[taken]}    ({shares[taken]:.0%}{others and '; then '}{others})")
        for value in () if start.is_free else names:
            if reason := start.space.vary(candidate, position, value, True).reason:
                lines.append(f"    {value} is masked: {reason}")
    return lines


def describe_roofline(tuned: Kernel) -> str | None:
    """The stored time against this CPU's limits, which are measured now."""
    if (
        not (tuned.latency and isinstance(tuned.target, CpuTarget) and tuned.target.runnable)
        or tuned.schedule.workload.symbols
    ):
        return None
    workload = tuned.schedule.workload
    flops = sum(2 * stage.points for stage in workload.stages if pattern(stage).reused)
    roofline = Roofline(tuned.target, flops, sum(buffer.nbytes for buffer in workload.inputs + workload.outputs))
    limit, bound = roofline.limit([min(timeit.repeat(probe, number=1, repeat=40)) for probe in roofline.probes()])
    return f"{limit / tuned.latency:.0%} of the {bound} roofline"
