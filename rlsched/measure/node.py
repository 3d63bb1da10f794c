"""What runs on a cluster's node: the usual builder and runner, with their own workers, behind one Ray actor."""

import pickle
from pathlib import Path
from typing import Any

from rlsched import targets
from rlsched.backends.artifact import CODEGEN_VERSIONS
from rlsched.errors import Error
from rlsched.measure.builder import Builder
from rlsched.measure.cores import Cores
from rlsched.measure.runner import Runner
from rlsched.targets import Target
from rlsched.targets.threads import usable_cpus


class NodeService:
    """The actor on a node. Options and requests arrive as pickles, so that they can carry the user's code."""

    def __init__(self, options: bytes, workers: int, number: int) -> None:
        """`number` counts the node's GPUs, whose services divide its CPUs."""
        self._options, self._workers, self._number = options, workers, number

    def start(self) -> tuple[dict[str, int], str, frozenset[int]]:
        """The code generators' versions, which machine this is, and the cores that it may use."""
        building, running, setup = pickle.loads(self._options)
        builder, cores = Builder(workers=self._workers, **building), Cores(setup, self._workers, self._number)
        self._tools = {"builder": builder, "runner": Runner(**running), "cores": cores}
        return CODEGEN_VERSIONS, Path("/proc/sys/kernel/random/boot_id").read_text(), usable_cpus()

    def resolve(self, name: str) -> Target | None:
        try:
            target = targets.resolve(name)
        except Error:
            return None
        return target if target.runnable else None

    def call(self, tool: str, method: str, arguments: bytes) -> Any:
        try:
            return getattr(self._tools[tool], method)(*pickle.loads(arguments))
        except Error as error:
            return error  # Return it, since Ray would wrap a raised error in its own traceback.
