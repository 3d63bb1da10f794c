"""The search space: rules offer decisions, mutators change them, and postprocessors finish and verify the result."""

from rlsched.schedule.rewrites.draft import Draft
from rlsched.space.decisions import Chooser, Decision, Topic
from rlsched.space.rules import Rewrite
from rlsched.space.space import Candidate, Extensions, Space

__all__ = ["Candidate", "Chooser", "Decision", "Draft", "Extensions", "Rewrite", "Space", "Topic"]
