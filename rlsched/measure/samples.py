"""The parts of a large result that are compared with the reference, as all of it would take far longer than a build."""

import math

import numpy as np

from rlsched.ir.reference import Box
from rlsched.ir.workload import Workload

LARGE = 1 << 23  # elements in one stage's result
_BOX = 1 << 16  # elements
_DRAWN = 5  # boxes, beside the first, the middle and the last


def boxes_of(workload: Workload) -> list[list[Box]] | None:
    """For each output. None if the workload is to be checked whole."""
    sizes = [output.size for stage in workload.stages for output in stage.outputs]
    if workload.overwritten or max(sizes) <= LARGE:
        return None
    random = np.random.default_rng(0)
    # A box of a small output, such as attention's, stands for a larger one of the stage before it.
    return [_boxes(own.shape, _BOX * min(own.size, LARGE * 8) // max(sizes) or 1, random) for own in workload.outputs]


def _boxes(shape: tuple[int, ...], elements: int, random: np.random.Generator) -> list[Box]:
    """A kernel has code of its own for the ends of each axis, and the threads' parts meet in the middle."""
    sides = list(shape)
    while math.prod(sides) > max(elements, _BOX // 16):
        # The last axis is cut last, so that a box has whole rows, with their tails.
        dim = max(range(len(sides)), key=lambda n: sides[n] / (512 if n == len(sides) - 1 else 1) * (sides[n] > 1))
        sides[dim] = -(-sides[dim] // 2)
    rank = len(shape)
    places = [[0.0] * rank, [0.5] * rank, [1.0] * rank, *random.random((_DRAWN, rank)).tolist()]
    places += [[float(n == dim) for n in range(rank)] for dim in range(rank)]
    boxes = [
        tuple(
            range(at := round(share * (size - side)), at + side)
            for share, size, side in zip(own, shape, sides, strict=True)
        )
        for own in places
    ]
    return list(dict.fromkeys(boxes))
