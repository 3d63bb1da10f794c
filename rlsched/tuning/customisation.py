"""The user's passes and build hooks that made a kernel. A saved kernel holds no code, so its report names them."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from rlsched.backends.artifact import Artifact
from rlsched.measure.session import Session

KEYS = ("passes", "hooks", "digest")


def _name(function: Any) -> str:
    function = getattr(function, "func", function)  # A partial has no name of its own.
    return str(getattr(function, "__name__", type(function).__name__))


def _names(session: Session) -> dict[str, list[str]]:
    hooks = zip(("build", "export"), session.builder.hooks, strict=False)
    return {
        "passes": [f"{_name(function)} (phase {phase})" for phase, function in session.passes],
        "hooks": [f"{_name(hook)} ({role} hook)" for role, hook in hooks if hook],
    }


def describe(session: Session, artifact: Artifact) -> dict[str, Any]:
    """Entries for a kernel's report, which are absent where there is nothing to name."""
    names = _names(session)
    return {key: own for key, own in names.items() if own} | ({"digest": artifact.digest} if names["hooks"] else {})


def missing(report: Mapping[str, Any], session: Session, key: str) -> Sequence[str]:
    """The "passes" or "hooks" that the report names, and the session lacks."""
    return list((collections.Counter(report.get(key, ())) - collections.Counter(_names(session)[key])).elements())
