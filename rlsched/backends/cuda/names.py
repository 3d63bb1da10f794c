"""Short C identifiers for buffers and loop variables."""

import re

from rlsched.ir.expr import Var

# The words of C++ and CUDA that a loop's shortened name could spell.
_RESERVED = ("do", "if", "or")


def short_name(var: Var) -> str:
    """`k0` for the loop k.0, and `ij0` for `i_j.1.0` or an attached stage's `copy.i_j.0`."""
    words = re.split(r"[._]", var.name)
    letters = "".join(dict.fromkeys(word for word in words if re.fullmatch("[a-z]", word)))
    number = re.search(r"[0-9]*$", var.name)
    return (letters[:2] or "n") + (number[0] if number else "")


class Names:
    """The identifiers in scope. No name shadows another, so a declaration needs no braces of its own."""

    def __init__(self) -> None:
        self._current: dict[Var | str, str] = {}
        self._scopes: list[set[str]] = [set(_RESERVED)]

    def __getitem__(self, thing: Var | str) -> str:
        return self._current[thing]

    def __setitem__(self, thing: Var | str, name: str) -> None:
        self._current[thing] = name

    def enter(self) -> None:
        self._scopes.append(set())

    def leave(self) -> None:
        self._scopes.pop()

    def fresh(self, wanted: str) -> str:
        name = stem = re.sub(r"\W", "_", wanted, flags=re.ASCII)
        number = 1
        while any(name in scope for scope in self._scopes):
            number += 1
            name = f"{stem}{'_' * stem[-1].isdigit()}{number}"
        self._scopes[-1].add(name)
        return name

    def declare(self, thing: Var | str) -> str:
        """Name a loop variable, or the buffer called `thing`."""
        self[thing] = self.fresh(thing if isinstance(thing, str) else short_name(thing))
        return self[thing]
