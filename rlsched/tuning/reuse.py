"""What a search takes from stored trials. They may help it, and never leave it worse off than an empty store."""

import contextlib
import json
import math
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlsched.agents.search.evolution import EvolutionarySearch
from rlsched.agents.search.guide import Guide, WithCostModel
from rlsched.agents.search.ranking import Correction
from rlsched.agents.search.strategies import GreedySearch, GuidedSearch, RandomSearch, Strategy
from rlsched.cost.analysis import Analysis
from rlsched.errors import Error
from rlsched.measure.fingerprint import fingerprint
from rlsched.measure.records import Finder, Record
from rlsched.measure.session import Session
from rlsched.measure.trials import UNKNOWN_FINDER
from rlsched.schedule import Schedule, replay
from rlsched.space.mutators import Mutator

# The winners of this many stored workloads start a search, if their sizes differ by less than this ratio in all.
_SIMILAR, _SIMILAR_WITHIN = 2, 8.0
_MOST_COMPARED = 32  # stored kernels, to estimate an untimed one's time by


def finder_of(strategy: Strategy, mutators: Sequence[Mutator] = ()) -> Finder:
    """A built-in strategy is known by its kind and its weights, and a user's by its code and its state."""
    identity: Any = strategy
    if type(strategy) in (GuidedSearch, GreedySearch, EvolutionarySearch, RandomSearch):
        guide, users = _guide_of(strategy), []
        if isinstance(guide, WithCostModel):
            users.append(guide.cost_model)
            guide = guide.guide
        weights = getattr(guide, "weights", {})
        identity = type(strategy).__name__, *(weights[name].tobytes() for name in sorted(weights)), *users
    try:
        key = fingerprint(identity, *mutators)
    except RecursionError:
        key = secrets.token_hex(8)
    return Finder(key, str(getattr(strategy, "name", type(strategy).__name__)))


def hints_for(session: Session) -> list[dict[str, Any]]:
    """The same finder's winners on similar workloads. Another's might be poor, and would use up trials."""
    if not session.records:
        return []
    return session.records.nearest(session.workload, session.setting, _SIMILAR, _SIMILAR_WITHIN, session.finder)


def is_likely_faster(best: Record, first: Schedule, strategy: Strategy, session: Session) -> bool:
    """Whether the winner of other finders beats a strategy's first choice, judged without timing anything."""
    others, trace = session.others(), json.dumps(first.trace)
    if any(json.dumps(record.trace) == trace for record in others):
        return True
    guide, others = _guide_of(strategy), others[:_MOST_COMPARED]
    with contextlib.suppress(Error):
        schedules = [*(replay(session.workload, record.trace) for record in others), first]
        analyses = [Analysis(schedule, session.target) for schedule in schedules]
        measured, (predicted, _) = np.log([record.latency or 1 for record in others]), guide.predict(analyses)
        # A correction fitted to a few poor kernels can go far astray on a good one, so a plain offset counts too.
        offset = np.median(measured - predicted[:-1])
        estimate = min(Correction(guide, analyses, measured.tolist()).mean[-1], predicted[-1] + offset)
        # In doubt the first choice wins, unless the stored trials may be this very strategy's.
        uncertainty = -guide.error if session.found_by(best) == UNKNOWN_FINDER else guide.error
        return bool(math.log(best.latency or 1) + uncertainty < estimate)
    return False


def _guide_of(strategy: Strategy) -> Guide:
    return guide if isinstance(guide := getattr(strategy, "guide", None), Guide) else Guide()
