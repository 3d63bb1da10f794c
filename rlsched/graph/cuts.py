"""A cut of a graph into groups, for one set of choices of its layouts and fusions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from rlsched.frontend.tape import Tape
from rlsched.graph.blocks import in_blocks
from rlsched.graph.fusion import Group, fuse
from rlsched.graph.layouts import arrange
from rlsched.graph.marking import mark
from rlsched.graph.siblings import merge_siblings
from rlsched.graph.translation import Translations
from rlsched.targets import CpuTarget, Target


class Cut(NamedTuple):
    """`offered` has the options of each choice, the usual one first. `taken` has the choices that are not the usual.

    A choice covers all the places of one kind, as a model repeats its layers.
    """

    tape: Tape
    groups: list[Group]
    offered: Mapping[str, Sequence[str]]
    taken: Mapping[str, str]


class Cuts:
    """Those of one tape, which this takes over."""

    def __init__(self, tape: Tape, target: Target) -> None:
        self._tape, self._target, self._translations = tape, target, Translations()
        mark(tape, torch.device(str(target) if target.kind == "cuda" else "cpu"), self._translations)
        self.usual = self.of({})

    def of(self, taken: Mapping[str, str]) -> Cut:
        target, offered = self._target, dict[str, Sequence[str]]()
        # No pass changes an op that PyTorch runs, and the first call's check knows those by identity.
        ops = [op if op.reason else replace(op, outputs=list(op.outputs)) for op in self._tape.ops]
        tape = replace(self._tape, ops=ops)

        def choose(key: str, options: Sequence[str]) -> str:
            offered[key] = list(dict.fromkeys([*offered.get(key, ()), *options]))
            return taken[key] if taken.get(key) in options else options[0]

        if not isinstance(target, CpuTarget):
            arrange(tape, None, 0)
            return Cut(tape, fuse(tape, self._translations), {}, {})
        block = target.lanes * target.registers // 8  # the width of the usual register tile
        blocked = arrange(tape, choose, block)
        merge_siblings(tape, choose)
        groups = [in_blocks(group, blocked, block) for group in fuse(tape, self._translations)]
        return Cut(tape, groups, offered, taken)
