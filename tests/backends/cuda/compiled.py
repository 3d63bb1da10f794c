"""What NVRTC makes of generated source, read from its log."""

import importlib.util
import re
from typing import NamedTuple

import pytest

from rlsched import backends
from rlsched.backends.artifact import Artifact
from rlsched.backends.cuda.nvrtc import compile_source
from rlsched.space.postprocs.cuda_usage import usage_of

ARCHS = ("sm_75", "sm_80", "sm_90")
needs_nvrtc = pytest.mark.skipif(not importlib.util.find_spec("cuda"), reason="needs NVRTC, from the dev extra")


class Resources(NamedTuple):
    registers: int
    stack_bytes: int  # Spills, and arrays that could not stay in registers.
    shared_bytes: int  # Static only.


class Compiled(NamedTuple):
    artifact: Artifact
    kernels: list[Resources]
    log: str


def resources(log):
    """For each kernel, by name."""
    found = {}
    for name, text in re.findall(r"entry function '(\w+)'(.*?)(?=Compiling entry|\Z)", log, re.DOTALL):
        figures = [re.search(rf"(\d+) {what}", text) for what in ("registers", "bytes stack frame", "bytes smem")]
        found[name] = Resources(*(int(figure[1]) if figure else 0 for figure in figures))
    return found


def compile_checked(schedule, target, exact=True):
    """Raises unless each launch is what the verifier took it to be.

    The compiler drops the unused elements of a shared array that is indexed by constants alone, as a tiny tile's may
    be. Without `exact`, it may so use less than was counted.
    """
    artifact = backends.build(schedule, target)
    cubin, log = compile_source(artifact.source, target.arch)
    assert cubin.startswith(b"\x7fELF")
    used, folded = resources(log), schedule.folded()
    roots = sorted(schedule.roots(), key=lambda root: root.stage.name not in folded)
    for root, launch in zip(roots, artifact.launches, strict=True):
        usage, compiled = usage_of(schedule, root), used[launch.name].shared_bytes + launch.shared_bytes
        assert (usage.grid, usage.block) == (launch.grid, launch.block)
        agrees = compiled == usage.shared_bytes or (not exact and compiled < usage.shared_bytes)
        assert agrees, f"{launch.name} has {compiled} shared bytes, not {usage.shared_bytes}"
    return Compiled(artifact, [used[launch.name] for launch in artifact.launches], log)
