"""The Gymnasium environment."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import gymnasium
import numpy as np

from rlsched import backends, targets
from rlsched.cost.analysis import analysis_of
from rlsched.envs.observation import BOUND, IS_PAGE, SHAPES, TABLE, Observation, observe
from rlsched.envs.state import DECIDE, STOP, Move, State
from rlsched.errors import Error, suggest
from rlsched.ir.collection import without_collection
from rlsched.ir.workload import Workload
from rlsched.lower import Pass, checked_passes
from rlsched.measure.builder import Builder
from rlsched.measure.pool import Failure
from rlsched.measure.records import Finder, Records
from rlsched.measure.runner import Runner
from rlsched.measure.session import Session
from rlsched.schedule import Schedule
from rlsched.space import Candidate, Extensions
from rlsched.space.decisions import Rule
from rlsched.space.mutators import Mutator
from rlsched.space.postprocs import Postprocessor
from rlsched.targets import Target
from rlsched.workloads.specs import parse_spec

FAILURE_PENALTY = -2.0
_MODES = {"guided": 4, "free": 32}  # Each mode's default `max_changes`.
_REWARDS = ("measured", "model")
_FINDER = Finder("", "the environment")  # An empty key lets the environment reuse the time of any stored kernel.
_MASKED_MOVES = 32  # An episode is truncated after this many masked moves.


class ScheduleEnv(gymnasium.Env[Any, Any]):
    """Schedule a workload, one decision at a time, and then improve it by mutations.

    **Episodes.** `reset` draws one of `workloads`, or takes `options={"workload": position}`. With
    `mode="guided"`, the rules put their decisions in order and each move takes one; after the last, each move is a
    mutation. With `mode="free"`, the schedule starts plain and each move is any legal primitive. An episode
    terminates on stop or after `max_changes` mutations or primitives (4 or 32 by default), and is truncated after
    32 masked moves.

    **Actions.** `Discrete(48)`: a row of `observation["moves"]`. Action 0 is stop, which is always legal and leaves
    the remaining decisions at their plainest values, and a custom rule's at their defaults. A move is in
    `action_masks()` and `info["action_mask"]` if and only if the postprocessors accept its completion. A masked move
    changes nothing. Where there are more moves than rows, the last action turns the page. `moves` lists what each
    action would do, and `why_masked` why it cannot.

    **Observations.** A flat dict of float32 boxes. "moves" has a row for each action: its kind, its value, and
    local facts about it, none of which is an estimate of time. "loops" and "tensors" have a row for each loop and
    buffer of the stage being decided, and "state" describes that stage and its decisions so far. Unused rows are zero.

    **Rewards.** Zero until the schedule is complete, and then the gain in natural-log speed over the schedule timed
    before it, which at first is the one that `reset` gave. An episode's return is thus its log speed-up over that.
    A move whose kernel fails earns -2, and the speed to beat stays as it was. `reward` is "measured" (built, checked
    and timed, and kept in the records), "model" (the analytic estimate), or a function from a `Schedule` to seconds.
    `info["latency"]` is present only where it was measured.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["ansi"], "render_fps": 1}  # type: ignore[misc]

    def __init__(
        self,
        workloads: str | Workload | Iterable[str | Workload] = ("matmul:m=256,n=256,k=256",),
        target: str | Target = "auto",
        *,
        mode: str = "guided",
        reward: str | Callable[[Schedule], float] = "measured",
        max_changes: int | None = None,
        rules: Sequence[Rule] = (),
        mutators: Sequence[Mutator] = (),
        postprocessors: Sequence[Postprocessor] = (),
        passes: Sequence[tuple[int, Pass]] = (),
        builder: Builder | None = None,
        runner: Runner | None = None,
        render_mode: str | None = None,
    ) -> None:
        listed = list(workloads) if isinstance(workloads, Iterable) and not isinstance(workloads, str) else [workloads]
        if other := [w for w in listed if not isinstance(w, str | Workload)]:
            remedy = "give a spec string, or rlsched.workloads.tracing.trace(fn, inputs).workload"
            raise Error(f"a {type(other[0]).__name__} is not a workload; {remedy}")
        self.workloads = [parse_spec(w) if isinstance(w, str) else w for w in listed]
        self.target, self.render_mode = targets.resolve(target), render_mode
        if not self.workloads:
            raise Error('there are no workloads; give at least one, such as "matmul:m=64,n=64,k=64"')
        if mode not in _MODES:
            raise Error(f"unknown mode {mode!r}; {suggest(mode, _MODES)}")
        if render_mode not in (None, "ansi"):
            raise Error(f'unknown render_mode {render_mode!r}; the loop nest is text, so use "ansi"')
        if not callable(reward) and reward not in _REWARDS:
            raise Error(f"unknown reward {reward!r}; give a function of the schedule, or {suggest(reward, _REWARDS)}")
        if max_changes is not None and not (isinstance(max_changes, int | np.integer) and max_changes >= 0):
            raise Error(f"max_changes={max_changes!r} is not possible; give a whole number, 0 or more")
        passes = checked_passes(passes)
        if reward == "measured":
            backends.require_device(self.target)
        self._reward, self._max_changes = reward, _MODES[mode] if max_changes is None else max_changes
        self._is_free, self._extensions = mode == "free", Extensions.of(rules, mutators, postprocessors)
        apart = (*self._extensions.rules, *self._extensions.postprocessors)
        self._measuring = _Measuring(self.target, builder, runner, passes, None, apart, _FINDER)
        self.action_space = gymnasium.spaces.Discrete(TABLE)
        self.observation_space = gymnasium.spaces.Dict(
            {name: gymnasium.spaces.Box(-BOUND, BOUND, shape, np.float32) for name, shape in SHAPES.items()}
        )
        self._begin(self.workloads[0])

    def _begin(self, workload: Workload) -> None:
        self._first = State.start(workload, self.target, self._extensions, self._is_free, plain=True)
        self._enter(self._first)
        self._changes = self._wasted = 0
        self._to_beat: float | None = None

    def _enter(self, state: State) -> None:
        self._state, self._seen_all = state, False
        self._show(0)

    def _show(self, first: int) -> None:
        self._moves, self._next_page = self._state.page(first, TABLE)
        self._legal = [move.is_legal for move in self._moves]

    @property
    def candidate(self) -> Candidate:
        """The present schedule with its decisions, as a strategy's `propose` returns them."""
        return self._state.candidate

    @property
    def schedule(self) -> Schedule:
        """The present schedule, completed and postprocessed."""
        return self.candidate.schedule

    @property
    def moves(self) -> list[Move]:
        """What each action does. They print as text."""
        return self._moves

    def why_masked(self, action: int) -> str | None:
        if 0 <= action < len(self.moves):
            return None if self._legal[action] else self.moves[action].result.reason
        return None if action == TABLE - 1 and self._next_page is not None else "no move has this number here"

    def action_masks(self) -> np.ndarray:
        mask = np.zeros(TABLE, bool)
        mask[-1] = self._next_page is not None
        mask[: len(self._legal)] = self._legal
        return mask

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        position = (options or {}).get("workload", self.np_random.integers(len(self.workloads)))
        if not isinstance(position, int | np.integer) or position not in range(len(self.workloads)):
            raise Error(f"there is no workload {position!r}; give a position from 0 to {len(self.workloads) - 1}")
        self._begin(self.workloads[position])
        return self._observe({})

    @without_collection()
    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        try:
            action, info = int(action), dict[str, Any]()
        except (TypeError, ValueError):
            raise Error(f"{action!r} is not an action; give a number below {TABLE}, its row in `moves`") from None
        reward, terminated = 0.0, False
        if self.why_masked(action):
            self._wasted += 1
        elif action >= len(self.moves):
            self._seen_all |= self._next_page == 0
            self._wasted += self._seen_all
            self._show(self._next_page or 0)
        else:
            move, was_complete = self.moves[action], self._state.is_complete
            self._changes += move.kind not in (STOP, DECIDE)
            self._enter(self._state.after(move))
            info["move"] = str(move)
            if self._state.is_complete and not (was_complete and move.kind == STOP):
                reward = self._gain(info)
            terminated = move.kind == STOP or (self._state.is_complete and self._changes >= self._max_changes)
        observation, info = self._observe(info)
        return observation, reward, terminated, not terminated and self._wasted >= _MASKED_MOVES, info

    def _observe(self, info: dict[str, Any]) -> tuple[Observation, dict[str, Any]]:
        observation = observe(self._state, self.moves, self._legal, 1 - self._changes / max(1, self._max_changes))
        observation["moves"][-1, IS_PAGE] = self._next_page is not None
        mask = self.action_masks().view(np.int8)
        return observation, {"action_mask": mask, "workload": self._state.space.workload.name, **info}

    def _seconds(self, state: State) -> float | Failure:
        if callable(self._reward):
            seconds = self._reward(state.candidate.schedule)
            if not (hasattr(seconds, "__float__") and 0 < float(seconds) < math.inf):
                raise Error(f"the reward function returned {seconds!r}; return the schedule's seconds, above zero")
            return float(seconds)
        if self._reward == "model":
            return math.exp(analysis_of(state.candidate, self.target).log_seconds)
        return self._measuring.seconds(state)

    def _gain(self, info: dict[str, Any]) -> float:
        if self._to_beat is None:
            if isinstance(default := self._seconds(self._first), Failure):
                name = self.schedule.workload.name
                raise Error(f"the first kernel for {name} failed ({default.kind}): {default.message}")
            self._to_beat = default
        if isinstance(seconds := self._seconds(self._state), Failure):
            info["failure"] = seconds.kind
            return FAILURE_PENALTY
        if self._reward == "measured":
            info["latency"] = seconds
        gain, self._to_beat = math.log(self._to_beat / seconds), seconds
        return gain

    def render(self) -> Any:
        """The loop nest, as text."""
        return str(self.schedule)


class _Measuring:
    """The measured reward. A copy of the environment, in this process or another, opens the records for itself."""

    def __init__(self, *settings: Any) -> None:
        self._settings = settings
        self._sessions: dict[str, Session] = {}
        self._records: tuple[int, Records] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._settings

    def __deepcopy__(self, memo: object) -> "_Measuring":
        return self

    def seconds(self, state: State) -> float | Failure:
        if self._records is None or self._records[0] != os.getpid():
            self._records, self._sessions = (os.getpid(), Records()), {}
        workload, (target, *options) = state.space.workload, self._settings
        if workload.key not in self._sessions:
            self._sessions[workload.key] = Session(workload, target, self._records[1], *options)
        (record,) = self._sessions[workload.key].measure([(state.candidate.schedule, state.candidate.choices)])
        return record.failure or float(record.latency or math.inf)
