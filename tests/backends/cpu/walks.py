"""Random walks over the moves that the environment offers, looking at each state as an agent would."""

import itertools

import numpy as np

from rlsched.envs.observation import BOUND, SHAPES, TABLE, observe
from rlsched.envs.state import PRIMITIVE, STOP, State
from rlsched.schedule import replay

STOPS = 4  # on each walk


class LookError(Exception):
    """Listing or observing the moves of `state` failed."""

    def __init__(self, state):
        super().__init__("listing or observing the moves on offer failed")
        self.state = state


def look(state, rng=None):
    """The unmasked moves but stop. With `rng`, only one page of them is observed, as in an episode."""
    try:
        moves = state.moves()
        assert moves[0].kind == STOP and moves[0].is_legal, "stop is not on offer"
        shown = rng.sample(moves, min(len(moves), TABLE)) if rng else moves[:TABLE]
        observation = observe(state, shown, [move.is_legal for move in shown], 1.0)
        for name, shape in SHAPES.items():
            assert observation[name].shape[1:] == shape[1:], f"{name} has the wrong shape"
            assert (np.abs(observation[name]) <= BOUND).all(), f"{name} is NaN or out of bounds"
        rows = observation["moves"][: len(shown)].any(axis=1)
        assert rows.tolist() == [move.is_legal for move in shown], "the rows in use are not those of the mask"
    except Exception as error:
        raise LookError(state) from error
    return [move for move in moves[1:] if move.is_legal]


def walk(rng, workload, target, free):
    """Yields the schedule at each stop. A guided walk stops among the decisions, after them, and after mutations."""
    state = State.start(workload, target, free=free)
    moves = look(state, rng)
    for stop in range(STOPS):
        if free or stop >= 2:
            steps = range(rng.randint(1, 4 if free else 2))
        else:
            steps = itertools.count() if stop else range(rng.randint(1, len(state.candidate.decisions) // 2 + 1))
        for _ in steps:
            if not moves or (stop == 1 and not free and state.is_complete):
                break
            state = state.after(_draw(rng, moves))
            moves = look(state, rng)
        yield state.candidate.schedule


def _draw(rng, moves):
    """First a primitive or a mutator, or the many splits would crowd out the rest."""
    kinds = {}
    for move in moves:
        kinds.setdefault(move.subject.step[0] if move.kind == PRIMITIVE else move.kind, []).append(move)
    return rng.choice(rng.choice(list(kinds.values())))


def recipe(state):
    """The steps that lead to a free state, or the choices of a guided one."""
    return list(state.candidate.unfinished.trace if state.is_free else state.candidate.choices.items())


def remade(state, steps):
    """The state with another recipe."""
    space = state.space
    candidate = space.finish(replay(space.workload, steps)) if state.is_free else space.complete(dict(steps))
    if state.is_complete:
        return state._replace(path=candidate)
    again = State.of(space)
    while not again.is_complete and len(again.path.decisions) < len(state.path.decisions):
        again = again._replace(path=space.advance(again.path, candidate.choices[again.path.decisions[-1].key]))
    return again
