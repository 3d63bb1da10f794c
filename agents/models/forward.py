"""The networks' forward passes, for torch tensors in training and for NumPy arrays in a search.

A search does without torch, since importing it would take longer than a few trials.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Array = Any
Parameters = Mapping[str, Array]
# Units for the cost model's two outputs, so that an untrained one is within a few powers of ten.
_POINT_SECONDS, _NEST_SECONDS = 1e-10, 1e-6
_MOST_OUTPUT = 12


class Library(NamedTuple):
    """NumPy or torch as `xp`, with the operations that the two spell differently.

    `sum_by(rows, group, count)` adds each row to the one of `count` totals that `group` names.
    """

    xp: Any
    silu: Callable[[Array], Array]
    sum_by: Callable[[Array, Array, int], Array]


def _sum_by(rows: np.ndarray, group: np.ndarray, count: int) -> np.ndarray:
    """The groups are in order, and none is empty."""
    return np.add.reduceat(rows, np.searchsorted(group, np.arange(count)))


def _silu(x: np.ndarray) -> np.ndarray:
    half = 0.5 * x
    return half + half * np.tanh(half)


NUMPY = Library(np, _silu, _sum_by)


class Nests(NamedTuple):
    """The rows of many schedules' `Analysis.table`, with the index of each row's schedule."""

    table: Array
    owner: Array
    schedules: int

    @staticmethod
    def of(tables: Sequence[np.ndarray]) -> "Nests":
        return Nests(np.concatenate(tables), np.repeat(np.arange(len(tables)), list(map(len, tables))), len(tables))


def _layers(library: Library, weights: Parameters, x: Array) -> Array:
    for n in itertools.takewhile(lambda n: f"weights.{n}" in weights, itertools.count()):
        x = (library.silu(x) if n else x) @ weights[f"weights.{n}"] + weights[f"biases.{n}"]
    return x


def cost_model(library: Library, weights: Parameters, nests: Nests) -> Array:
    """Log seconds, by member of the ensemble and then by schedule. A nest costs some for each point, and some once."""
    outputs = _layers(library, weights, nests.table[:, :-1].clip(*weights["seen"]))
    costs = library.xp.exp(outputs.clip(-_MOST_OUTPUT, _MOST_OUTPUT))
    seconds = _POINT_SECONDS * nests.table[:, -1] * costs[..., 0] + _NEST_SECONDS * costs[..., 1]
    return library.xp.log(library.sum_by(seconds.T, nests.owner, nests.schedules).T)


def policy(library: Library, weights: Parameters, rows: Array) -> Array:
    """A logit for each of `policy_rows`."""
    return _layers(library, weights, rows)[:, 0]
