"""Every hyperparameter and switch of training."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlsched.errors import Error, suggest

MODES = ("guided", "free")


@dataclass(frozen=True)
class Settings:
    """A comparison is a few moves of one state, each with the reward that it leads to."""

    # Collecting
    visit_kernels: int = 40  # the most new kernels that one visit to a workload times
    visit_seconds: float = 2.0  # after which a visit begins no more of them
    explore: float = 0.05  # the probability that a move is drawn uniformly, in rollouts that are timed
    ranked_share: float = 0.4  # of a visit's kernels, those that the cost model picks from a larger sample
    tournament: int = 3  # for each kernel that it picks, the cost model sees this many
    # The cost model
    cost_model_width: int = 64
    cost_model_members: int = 5
    cost_model_rate: float = 3e-3
    cost_model_decay: float = 0.3  # weight decay
    muon: int = 0  # 1 fits its hidden layers by Muon and not AdamW, which pays with many timings and not with few
    fit_steps: int = 8  # of the cost model, for each update of the policy
    first_fit_steps: int = 200  # of a new cost model, before any rollout is judged by it
    fit_workloads: int = 32  # in one gradient step
    fit_kernels: int = 8  # of each of those
    outlier: float = 0.1  # errors in log seconds beyond this count linearly, so a disturbed timing does little harm
    pessimism: float = 1.0  # a modelled reward is lowered by this many of the ensemble's standard deviations
    code_cost: float = 6e-4  # and by this much for each unrolled statement, so that kernels are quick to build
    few_timings: int = 3000  # beyond these, that cost falls with the square root of their number
    primitive_cost: float = 0.15  # and in free mode by this much for each primitive, so that the policy stops
    # The policy
    policy_width: int = 128
    learning_rate: float = 3e-3  # it falls to a tenth over the run
    episodes: int = 8  # in one update
    states: int = 16  # the most comparisons in one episode
    moves: int = 3  # in one comparison
    temperature: float = 2.0  # those are drawn more evenly than the policy would, so that it can change its mind
    worst_loss: float = 1.0  # counted for a move, or avoiding hopeless ones would outweigh choosing among the good
    fastest: int = 6  # kernels of a workload, whose timings correct the rewards and which are imitated
    imitation_share: float = 0.0  # of episodes, those that imitate a workload's fastest kernels; 1 is imitation alone
    imitated_within: float = 0.05  # log seconds; a kernel this much slower than the best is imitated 1/e as often
    replay: int = 3000  # the latest comparisons, which batches are drawn from
    batch: int = 256  # comparisons
    policy_steps: int = 16  # gradient steps in one update
    entropy_weight: float = 0.015  # a move that loses this much log speed is 1/e as likely
    early_entropy: float = 0.15  # more at first from random weights, or the policy settles on its first fair choice
    clip: float = 0.3  # PPO's limit on the ratio of new to old probabilities
    largest_gradient: float = 0.1  # the norm that the policy's gradient is clipped to
    fine_tuning: float = 0.3  # a run that starts from trained weights has both learning rates multiplied by this
    # Budgets, which hold for one command, as its minutes do; 0 for none
    updates: int = 0  # in place of the minutes
    max_timings: int = 0  # no visit begins once the run has this many

    @staticmethod
    def of(given: Mapping[str, Any], base: "Settings") -> "Settings":
        """`base` with the given values, which may be the text of a command line."""
        if not isinstance(given, Mapping):
            raise Error(f'settings={given!r} is not a dict; write settings={{"learning_rate": 3e-4}}')
        kinds = {field.name: type(field.default) for field in dataclasses.fields(Settings)}
        for name in given.keys() - kinds.keys():
            raise Error(f"unknown setting {name!r}; {suggest(str(name), kinds)}")
        return dataclasses.replace(base, **{name: _checked(name, kinds[name], given[name]) for name in given})

    @staticmethod
    def default(mode: str) -> "Settings":
        """A free state has some twenty times the moves, and their rewards are several times as far apart."""
        return (
            Settings(episodes=4, states=3, moves=8, entropy_weight=0.06, fit_steps=12) if mode == "free" else Settings()
        )


_SHARES = ("explore", "ranked_share", "imitation_share")
_COUNTS = ("episodes", "batch", "policy_steps", "visit_kernels", "tournament", "fit_workloads", "fit_kernels")
_LEAST: dict[str, float] = dict.fromkeys((*_COUNTS, "states", "replay", "fastest", "few_timings"), 1)
_LEAST |= {"cost_model_width": 1, "policy_width": 1, "temperature": 0.001, "imitated_within": 0.001}
_LEAST |= dict.fromkeys(("moves", "cost_model_members", "visit_kernels", "fit_kernels"), 2)
_MOST = {
    **dict.fromkeys((*_SHARES, "muon"), 1),
    "cost_model_width": 2048,
    "policy_width": 2048,
    "cost_model_members": 32,
}
_MOST |= dict.fromkeys(_COUNTS, 4096)


def _checked(name: str, kind: type, value: Any) -> Any:
    least, most = _LEAST.get(name, 0), _MOST.get(name, math.inf)
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not (math.isfinite(number) and least <= number <= most and number == kind(number)):
        wanted = "a whole number" if kind is int else "a number"
        limits = f"from {least} to {most}" if most < math.inf else f"of {least} or more"
        raise Error(f"the setting {name}={value!r} is not possible; give {wanted} {limits}")
    return kind(number)
