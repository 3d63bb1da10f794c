"""What a policy is trained on for one model: its workloads, timed as the back end times them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from rlsched.frontend.tape import tensor_leaves
from rlsched.graph.compiling import Compilation, target_of
from rlsched.graph.graphs import Graph
from rlsched.graph.kernels import are_cold
from rlsched.ir.workload import Workload
from rlsched.measure.runner import Runner
from rlsched.targets import resolve

Inputs = Sequence[Any] | Mapping[str, Any]


def operators(model: Callable[..., Any], inputs: Inputs) -> list[Workload]:
    """The distinct workloads that the back end would tune for a model, for `train`. The model is run once."""
    return _survey(model, inputs)[0]


def operators_and_runner(
    model: Callable[..., Any], inputs: Inputs, target: str = "auto"
) -> tuple[list[Workload], Runner | None]:
    """The runner is None where the default one times them as the back end does."""
    workloads, weight_bytes = _survey(model, inputs)
    return workloads, Runner(flush_cache=True) if are_cold(weight_bytes, resolve(target)) else None


def _survey(model: Callable[..., Any], inputs: Inputs) -> tuple[list[Workload], int]:
    """Also gives the bytes of weights in the graph that has the most."""
    found, weight_bytes = list[Workload](), [0]

    def collect(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            given = graph.unwrapped(arguments)
            traced = Compilation(graph, given, graph.call(given), target_of("auto", arguments))
            found.extend(group.translation.workload for group in traced.groups if group.translation)
            weight_bytes.append(traced.weight_bytes)
            return module.forward(*arguments)

        return module.forward if (graph := Graph(module, examples)).refusal else run

    with torch.no_grad():
        compiled = torch.compile(model, backend=collect, dynamic=False)
        compiled(**inputs) if isinstance(inputs, Mapping) else compiled(*tensor_leaves(inputs))
    return list(dict.fromkeys(found)), max(weight_bytes)
