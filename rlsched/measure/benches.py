"""A workload's arrays at each size that its kernels are checked and timed at."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlsched.errors import Error
from rlsched.ir import ranges
from rlsched.ir.workload import Workload
from rlsched.measure.check import Answer, Bench, answers_for, inputs_and_answers

AllocateHook = Callable[[Workload], Sequence[np.ndarray]]


class Case(NamedTuple):
    """One call, on the host. It is timed `repeats` times, which may be none."""

    sizes: dict[Any, int]
    repeats: int
    inputs: list[np.ndarray]
    answers: list[Answer]


def usual_cases(workload: Workload, allocate: AllocateHook | None, may_sample: bool = False) -> list[Case]:
    """Those that every kernel must get right. A workload of fixed sizes has one."""
    timed = [sample.sizes for sample in workload.samples]
    untimed = [ranges.Sample(sizes, 0) for sizes in ranges.small_checks(workload) if sizes not in timed]
    return cases_of(workload, [*workload.samples, *untimed], allocate, may_sample)


def cases_of(
    workload: Workload, samples: Sequence[ranges.Sample], allocate: AllocateHook | None, may_sample: bool = False
) -> list[Case]:
    """They have the same constants, so that a kernel is set up once."""
    cases: list[Case] = []
    for sizes, repeats in samples:
        fixed, constants = workload.at(sizes), {n: cases[0].inputs[n] for n in workload.constants} if cases else {}
        if allocate:
            inputs = [constants.get(n, own) for n, own in enumerate(_allocated(fixed, allocate))]
            cases.append(Case(sizes, repeats, inputs, answers_for(fixed, inputs, may_sample)))
        else:
            cases.append(Case(sizes, repeats, *inputs_and_answers(fixed, constants, may_sample)))
    return cases


def _allocated(workload: Workload, allocate: AllocateHook) -> list[np.ndarray]:
    given, shapes = list(allocate(workload)), [buffer.shape for buffer in workload.inputs]
    if (found := list(map(np.shape, given))) != shapes:
        raise Error(f"the allocate hook gave arrays of shapes {found}; it must give {shapes}")
    return [np.asarray(x, buffer.dtype) for x, buffer in zip(given, workload.inputs, strict=True)]


class Benches:
    """The cases on the device. `calls` has the arguments for each, and `timed` repeats those of each timed one."""

    def __init__(self, workload: Workload, cases: Sequence[Case], xp: Any) -> None:
        self._benches: list[tuple[str, Bench]] = []
        self.calls: list[list[int]] = []
        for sizes, _, inputs, answers in cases:
            shared = {n: self._benches[0][1].blocks[n] for n in workload.constants} if self._benches else {}
            bench = Bench(workload.at(sizes), inputs, answers, xp, shared)
            self._benches.append(("".join(f"at {own.name}={size}, " for own, size in sizes.items()), bench))
            self.calls.append([*bench.addresses, *map(sizes.__getitem__, workload.symbols)])
        self.timed = [[call] * case.repeats for call, case in zip(self.calls, cases, strict=True) if case.repeats]
        self.constants = [self._benches[0][1].blocks[n] for n in workload.constants]
        self.nbytes = sum(bench.nbytes for _, bench in self._benches)

    def poison(self) -> None:
        for _, bench in self._benches:
            bench.poison()

    def _first(self, why: Callable[[Bench], str | None]) -> str | None:
        return next((place + reason for place, bench in self._benches if (reason := why(bench))), None)

    def why_wrong(self) -> str | None:
        return self._first(Bench.why_wrong)

    def why_inputs_changed(self) -> str | None:
        return self._first(Bench.why_inputs_changed)

    def why_outputs_wrong(self) -> str | None:
        return self._first(Bench.why_outputs_wrong)
