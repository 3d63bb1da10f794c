"""`rlsched model`."""

import contextlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import rlsched
from rlsched.cli.common import TargetName, imported
from rlsched.errors import Error
from rlsched.tuning.progress import duration

_LEAST_ROUNDS, _MOST_ROUNDS, _TIMING_SECONDS = 5, 200, 2.0


def model_from(name: str) -> tuple[Callable[..., Any], Sequence[Any] | Mapping[str, Any]]:
    """Call the user's `module:name`, which returns a model and its inputs."""
    make = imported(name, "a function that returns (model, inputs)")
    try:
        made = make()
    except Exception as error:
        raise Error(
            f"{name}() fails ({error!r}); give a function of no arguments that returns (model, inputs)"
        ) from error
    match made:
        case (model, inputs) if callable(model):
            return model, inputs if isinstance(inputs, Sequence | Mapping) else (inputs,)
    raise Error(f"{name} must return (model, inputs), where the inputs are a tuple or a dict")


@contextlib.contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """So that nothing that the user's code, its libraries or its child processes print can spoil the JSON."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def model(
    name: Annotated[str, typer.Argument(help="module:name of a function that returns (model, inputs).")],
    trials: Annotated[int, typer.Option(help="The most kernels to measure for each workload; 0 times none.")] = 16,
    seconds: Annotated[float | None, typer.Option(help="A wall-clock budget for the search.")] = None,
    policy: Annotated[Path | None, typer.Option(help="A training run's folder.")] = None,
    target: TargetName = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Tune a whole model with torch.compile, and print its report and its speed beside PyTorch's."""
    import torch

    from rlsched.graph.backend import Options, backend

    options: dict[str, Any] = {"trials": trials, "seconds": seconds, "policy": policy, "target": target}
    Options.of(options)
    with _printing_to_stderr() if as_json else contextlib.nullcontext():
        eager, inputs = model_from(name)
        fast = torch.compile(eager, backend=backend, options=options)

        def timed(function: Callable[..., Any]) -> float:
            start = time.perf_counter()
            try:
                with torch.no_grad():
                    function(**inputs) if isinstance(inputs, Mapping) else function(*inputs)
            except Exception as error:
                if function is fast and isinstance(error, Error):
                    raise
                raise Error(f"the model from {name} fails on its inputs ({error!r}); check that it runs") from error
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            return time.perf_counter() - start

        timed(eager)
        first, rounds = timed(fast), list[tuple[float, float]]()
        while len(rounds) < _LEAST_ROUNDS or (len(rounds) < _MOST_ROUNDS and sum(map(sum, rounds)) < _TIMING_SECONDS):
            rounds.append((timed(eager), timed(fast)))
    (before, after), report = map(statistics.median, zip(*rounds, strict=True)), rlsched.report(fast)
    if as_json:
        speed = {"eager_seconds": before, "compiled_seconds": after, "speedup": before / after}
        print(json.dumps({"model": name, **speed, "first_call_seconds": first, **report.to_json()}))
    else:
        print(report)
        print(f"a call takes {duration(after)}, and {duration(before)} in PyTorch: {before / after:.2f}x")
