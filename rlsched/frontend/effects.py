"""What a call of one of PyTorch's operators does, besides returning its results."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rlsched.frontend.internals import schema_of
from rlsched.frontend.tape import tensor_leaves


def _named(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in schema_of(func).arguments), args, strict=False)) | dict(kwargs)


def written_positions(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[int]:
    """Among the tensors of the call."""
    given, schema = _named(func, args, kwargs), schema_of(func)
    names = [own.name for own in schema.arguments if own.alias_info and own.alias_info.is_write]
    # The norms update their statistics without saying so in their schemas.
    if given.get("training") or given.get("use_input_stats") or "_stats" in schema.name:
        names += ["running_mean", "running_var"]
    owners = [name for name, argument in given.items() for _ in tensor_leaves(argument)] if names else []
    return [position for position, name in enumerate(owners) if name in names]


def is_pure(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether it is one of PyTorch's own, and draws no random numbers."""
    if func.namespace != "aten" or torch.Tag.nondeterministic_seeded not in func.tags:
        return func.namespace == "aten"
    given = _named(func, args, kwargs)
    if "attention" in func.name():
        return not given.get("dropout_p")
    return given.get("train", given.get("training")) is False or ("dropout" in func.name() and given.get("p") == 0)
