"""The search space: rules offer decisions, mutators change them, and postprocessors finish and verify the result."""

from rlsched.space.decisions import Chooser, Decision, Topic
from rlsched.space.space import Candidate, Extensions, Space

__all__ = ["Candidate", "Chooser", "Decision", "Extensions", "Space", "Topic"]
