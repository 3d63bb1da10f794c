"""Ranking unmeasured candidates: the guide's prediction, corrected by what the search has measured so far."""

from collections.abc import Iterable, Sequence

import numpy as np

from rlsched.agents.search.guide import Guide
from rlsched.cost.analysis import Analysis, analysis_of
from rlsched.measure.session import Session
from rlsched.schedule import Schedule, replay
from rlsched.space import Candidate

_NOISE = 0.04  # The standard deviation of one timing, in log seconds.
# On an unfamiliar CPU the true time can lie anywhere between a learned guide's prediction and the analytic prior's.
# This is the standard deviation of the fraction of the way towards the prior, and the guide's `lean` is its mean.
_LEAN_SPREAD = 0.7
_DOUBTFUL = 0.12  # The disagreement, in log seconds, at which a learned guide counts no more than the prior.
_MOST_MEASURED = 300  # The most measurements that the correction is fitted to, since its cost is cubic in them.
_MOST_FRESH = 1200


def lean_of(guide: Guide, uncertainty: np.ndarray) -> float:
    """A learned guide leans further on the prior where its networks disagree, as on operators that it never saw."""
    doubt = float(np.median(uncertainty)) ** 4
    return guide.lean and guide.lean + (1 - guide.lean) * doubt / (doubt + _DOUBTFUL**4)


class Correction:
    """A Gaussian process over what the guide gets wrong about one workload."""

    def __init__(self, guide: Guide, analyses: Sequence[Analysis], measured: Sequence[float]) -> None:
        """`measured` holds the log seconds of the first analyses. The others are unmeasured."""
        mean, uncertainty = guide.predict(analyses)
        gap = np.array([analysis.log_seconds for analysis in analyses]) - mean
        self.mean = mean + 0.5 * uncertainty + lean_of(guide, uncertainty) * gap
        self._gap = _LEAN_SPREAD * bool(guide.lean) * (gap - gap.mean())
        summaries = np.array([analysis.profile for analysis in analyses])
        self._points = summaries / (summaries.std(0) + 0.15)
        self._error = guide.error
        self._basis = np.zeros((0, len(analyses)))
        self.variance = 1.0 + self._error**2 + self._gap**2
        for n, log_seconds in enumerate(measured):
            self.observe(n, log_seconds)

    def _covariance(self, n: int) -> np.ndarray:
        distance = np.square(self._points - self._points[n]).sum(1)
        alike = 0.6 * np.exp(-distance / 24) + 0.4 * np.exp(-distance / 4)
        # The constant is the machine's overall speed, which the guide cannot know.
        return 1.0 + self._error**2 * alike + self._gap[n] * self._gap

    def observe(self, n: int, log_seconds: float) -> None:
        scale = np.sqrt(self.variance[n] + _NOISE**2)
        # Use einsum: BLAS would leave threads spinning, and slow the next timing.
        direction = (self._covariance(n) - np.einsum("i,ij->j", self._basis[:, n], self._basis)) / scale
        self.mean = self.mean + direction * (log_seconds - self.mean[n]) / scale
        self.variance = np.maximum(self.variance - direction**2, 0)
        self._basis = np.vstack([self._basis, direction])


class Pool:
    """The valid candidates that one search has come across and not measured.

    `guide` is the one that it was given, or the analytic prior while the timings show that a learned one misleads.
    """

    def __init__(self, guide: Guide) -> None:
        self.guide = self._given = guide
        self.fresh: dict[Schedule, Candidate] = {}
        self._analyses: dict[str, Analysis] = {}

    def follow(self, session: Session) -> None:
        """Catch up with the session's trials, or start afresh for another session."""
        if session is not getattr(self, "_session", None):
            self._session, self.fresh, self._analyses = session, {}, {}
        self.fresh = {schedule: c for schedule, c in self.fresh.items() if not session.known(schedule)}
        self.guide = Guide() if self._given.lean and self._is_misled() else self._given

    def add(self, candidates: Iterable[Candidate]) -> None:
        for candidate in candidates:
            schedule = candidate.schedule
            if not candidate.reason and schedule not in self.fresh and not self._session.known(schedule):
                self.fresh[schedule] = candidate

    def _measured(self) -> tuple[list[Analysis], np.ndarray]:
        """The session's fastest kernels, and their log seconds."""
        session = self._session
        ranked = session.ranked()[:_MOST_MEASURED]
        for record in ranked:
            if record.code not in self._analyses:
                self._analyses[record.code] = Analysis(replay(session.workload, record.trace), session.target)
        return [self._analyses[record.code] for record in ranked], np.log([record.latency or 1 for record in ranked])

    def _correction(self, candidates: Sequence[Candidate]) -> tuple[Correction, int]:
        analyses, log_seconds = self._measured()
        analyses += [analysis_of(candidate, self._session.target) for candidate in candidates]
        return Correction(self.guide, analyses, log_seconds.tolist()), len(log_seconds)

    def _is_misled(self) -> bool:
        """Whether the timings are far from the guide's predictions, and clearly nearer to the analytic prior's."""
        analyses, log_seconds = self._measured()
        if len(analyses) < 2:
            return False
        own, priors = (np.std(guide.predict(analyses)[0] - log_seconds) for guide in (self._given, Guide()))
        return bool(own > max(2 * self._given.error, 1.5 * priors))

    def predict(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """Log seconds."""
        correction, measured = self._correction(candidates)
        return correction.mean[measured:]

    def pick(self, count: int) -> list[Candidate]:
        """The candidates with the lowest confidence bound on their time.

        Each pick is treated as measured before the next is made, which keeps the batch diverse.
        """
        fresh = list(self.fresh.values())
        if not fresh:
            return []
        correction, measured = self._correction(fresh)
        taken = list(range(measured))
        for _ in range(min(count, len(fresh))):
            bound = correction.mean - np.sqrt(correction.variance) * bool(taken)
            bound[taken] = np.inf
            taken.append(best := int(bound.argmin()))
            correction.observe(best, correction.mean[best])
        if len(fresh) > _MOST_FRESH:
            self.fresh = {fresh[n].schedule: fresh[n] for n in correction.mean[measured:].argsort()[: _MOST_FRESH // 2]}
        return [fresh[n - measured] for n in taken[measured:]]
