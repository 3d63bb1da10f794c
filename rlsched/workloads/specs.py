"""Spec strings, such as "matmul:m=64,n=64,k=64", and files of them."""

import os
import re
from pathlib import Path

from rlsched.errors import Error, suggest
from rlsched.ir.sizes import Size, varying
from rlsched.ir.workload import Workload
from rlsched.ops.builder import Builder
from rlsched.workloads.operators import CHOICES, MAY_BE_ZERO, MAY_VARY, OPERATORS, Operator, stored

_FLAGS = {"0": False, "1": True, "false": False, "true": True}


def parse_spec(text: str) -> Workload:
    """The workload that a spec names. Its `name` is the spec in lower case, in order and without defaults."""
    if not isinstance(text, str):
        raise Error(f"a spec is a string such as {OPERATORS['matmul'].example!r}, not a {type(text).__name__}")
    try:
        name, arguments = _parse(text.lower())
        operator, builder = OPERATORS[name], Builder(str(arguments.get("dtype", "float32")))
        given = [
            key for key in operator.parameters if key in arguments and arguments[key] != operator.defaults.get(key)
        ]
        shown = ",".join(f"{key}={_shown(arguments[key])}" for key in given)
        arguments.pop("dtype", None)
        return builder.workload([stored(operator.build(builder, **arguments))], f"{name}:{shown}")
    except TypeError:
        raise Error(f"in the spec {text.strip()!r}: one of these sizes cannot vary; give it one number") from None
    except Error as error:
        raise Error(f"in the spec {text.strip()!r}: {error}") from None


def _shown(value: int | str) -> str:
    return f"{value.expr.lo}..{value.expr.hi}" if isinstance(value, Size) else str(1 if value is True else value)


def parameters_of(spec: str) -> tuple[str, dict[str, int | str]]:
    """A spec's operator, and its parameters with the defaults filled in."""
    name, arguments = _parse(spec.lower())
    return name, {**OPERATORS[name].defaults, **arguments}


def read_specs(path: str | os.PathLike[str]) -> list[Workload]:
    """The workloads in a file of one spec a line. `#` starts a comment."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}; give a text file with one spec a line") from None
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text; save it as UTF-8") from None
    workloads = []
    for number, line in enumerate(text.split("\n"), 1):
        if spec := line.partition("#")[0].strip():
            try:
                workloads.append(parse_spec(spec))
            except Error as error:
                raise Error(f"{path}, line {number}: {error}") from None
    if not workloads:
        raise Error(f"{path} holds no spec; write one a line, such as {OPERATORS['matmul'].example}")
    return workloads


def _parse(text: str) -> tuple[str, dict[str, int | str]]:
    name, _, rest = (part.strip() for part in text.partition(":"))
    if not re.fullmatch(r"[\w-]+", name):
        raise Error(f"a spec is an operator, a colon and its parameters; write it like {OPERATORS['matmul'].example}")
    if name not in OPERATORS:
        raise Error(f"unknown operator {name!r}; {suggest(name, OPERATORS)}")
    operator = OPERATORS[name]
    arguments: dict[str, int | str] = {}
    for item in filter(None, map(str.strip, rest.split(","))):
        key, _, value = (part.strip() for part in item.partition("="))
        if not key or not value or "=" in value:
            raise Error(f"{item!r} is not one name=value; separate parameters with commas, like {operator.example}")
        if key not in operator.parameters:
            raise Error(f"{name} has no parameter {key!r}; {suggest(key, operator.parameters)}")
        if key in arguments:
            raise Error(f"{key} is given twice; keep one")
        arguments[key] = _value(operator, key, value)
    if missing := [key for key in operator.parameters if key not in arguments and key not in operator.defaults]:
        raise Error(f"{name} is missing {', '.join(missing)}; write it like {operator.example}")
    return name, arguments


def _value(operator: Operator, key: str, text: str) -> int | str:
    if key in CHOICES:
        if text not in CHOICES[key]:
            raise Error(f"unknown {key} {text!r}; {suggest(text, CHOICES[key])}")
        return text
    if operator.defaults.get(key) is False:
        if text not in _FLAGS:
            raise Error(f"{key}={text} is not a switch; use 0, 1, false or true")
        return _FLAGS[text]
    if ".." in text:
        return _range(operator, key, text)
    if not re.fullmatch(r"[+-]?\d{1,18}", text):
        raise Error(f"{key}={text} is not a whole number of up to 18 digits; write it in digits alone, like {key}=64")
    least = 0 if key in MAY_BE_ZERO else 1
    if int(text) < least:
        raise Error(f"{key}={text} is too small; use {least} or more")
    return int(text)


def _range(operator: Operator, key: str, text: str) -> int:
    if key not in MAY_VARY:
        raise Error(f"{key} cannot vary; give it one number")
    ends = re.fullmatch(r"(\d{1,18})\s*\.\.\s*(\d{1,18})", text)
    if not ends or not 1 <= int(ends[1]) <= int(ends[2]):
        raise Error(f"{key}={text} is not a range; give its least and its largest size, like {key}=1..512")
    return varying([own for own in operator.parameters if own in MAY_VARY].index(key), int(ends[1]), int(ends[2]))
