"""The errors that a user can cause."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """Something that the caller can put right. The message names the cause and the remedy."""


class ScheduleError(Error):
    """A primitive is not legal here, or a postprocessor rejects the schedule."""


class OutOfRange(Error, IndexError, RuntimeError):
    """PyTorch raises the second of these in some operators, and the third in others."""


class ZeroDivisor(Error, RuntimeError):
    """PyTorch raises the second of these."""


class OutgrownWeight(Error):
    """A weight's numbers no longer fit the bits that its kernel packs them in."""


# The faults that a kernel can find in its inputs. Saved kernels hold these names.
BAD_INDEX, ZERO_DIVISOR, NOT_INT4 = "bad_index", "zero_divisor", "not_int4"
FAULTS = {
    BAD_INDEX: lambda: OutOfRange("an index is out of range; pass indices that are inside the tensor that they index"),
    ZERO_DIVISOR: lambda: ZeroDivisor(
        "an integer is divided by zero (PyTorch's ZeroDivisionError); pass divisors without a zero"
    ),
    NOT_INT4: lambda: OutgrownWeight("a weight that was packed in four bits now has a number past -8 or 7; tune again"),
}


def suggest(name: str, known: Iterable[str]) -> str:
    """The remedy for an unknown name: the nearest known one, and the whole list."""
    names = list(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    return (f"did you mean {nearest[0]!r}? " if nearest else "") + "Choose from: " + ", ".join(names)
