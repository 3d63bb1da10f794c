"""TVM MetaSchedule as a peer: the race's workloads as tensor expressions, tuned once and kept.

TVM gets its fast exp and erf, and may repack the constant weights outside the timing. It runs with its default
search and runner, and a build hook that shortens its tuning without changing what is built. Its default cost model is
random until it has 100 samples, so it can also start from one that was trained on other shapes.
"""

import importlib
import json
import math
import os
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

CORES = torch.get_num_threads()
os.environ["TVM_NUM_THREADS"] = str(CORES)

import tvm  # noqa: E402
from tvm import te, topi  # noqa: E402
from tvm.s_tir import meta_schedule as ms  # noqa: E402

TRIALS, TRAINING_TRIALS = 256, 64


def _product(a: Any, b: Any, transposed: bool = False) -> Any:
    k = te.reduce_axis((0, a.shape[-1]), "k")

    def term(*index: Any) -> Any:
        *batch, i, j = index
        return te.sum(a[(*batch, i, k)] * b[(*batch, j, k) if transposed else (*batch, k, j)], k)

    return te.compute((*a.shape[:-1], b.shape[-2 if transposed else -1]), term, "scores" if transposed else "product")


def _linear_gelu(x: Any, w: Any, b: Any) -> Any:
    y = _product(x, w, True) + b
    return y * 0.5 * (topi.fast_erf(y * math.sqrt(0.5)) + 1.0)


def _conv_relu(stride: int, padding: int) -> Callable[..., Any]:
    def define(x: Any, w: Any, b: Any) -> Any:
        y = topi.nn.conv2d_nchw(x, w, stride, padding, 1)
        return te.compute(y.shape, lambda n, c, i, j: te.max(y[n, c, i, j] + b[c], 0.0), "out")

    return define


def _norm(x: Any) -> Any:
    i, j = (te.reduce_axis((0, size)) for size in x.shape)
    total = te.compute((1,), lambda _: te.sum(x[i, j] * x[i, j], [i, j]), "total")
    return te.compute((1,), lambda n: te.sqrt(total[n]), "out")


def _attention(q: Any, k: Any, v: Any) -> Any:
    return _product(topi.nn.fast_softmax(_product(q, k, True) * int(q.shape[-1]) ** -0.5, -1), v)


DEFINITIONS: dict[str, Callable[..., Any]] = {
    "matmul": _product,
    "matmul_large": _product,
    "matmul_odd": _product,
    "linear_gelu": _linear_gelu,
    "decode": lambda x, w: _product(x, w, True),
    "scores": lambda q, k: _product(q, k, True),
    "conv_relu": _conv_relu(1, 1),
    "conv_stem": _conv_relu(2, 3),
    "conv_deep": lambda x, w: topi.nn.conv2d_nchw(x, w, 1, 1, 1),
    "conv_residual": lambda x, w, r: topi.nn.relu(topi.nn.conv2d_nchw(x, w, 1, 0, 1) + r),
    "depthwise": lambda x, w: topi.nn.depthwise_conv2d_nchw(x, w, 1, 1, 1),
    "deconv": lambda x, w: topi.nn.conv2d_transpose_nchw(x, w, (2, 2), 1, "float32", (0, 0)),
    "softmax": lambda x: topi.nn.fast_softmax(x, -1),
    "layer_norm": lambda x, g, b: topi.nn.layer_norm(x, g, b, [1]),
    "norm": _norm,
    "attention": _attention,
}


CPU = tvm.target.codegen.llvm_get_system_cpu()
TARGET = tvm.target.Target({"kind": "llvm", "mcpu": CPU, "num-cores": CORES})


class Problem(NamedTuple):
    name: str
    inputs: Sequence[torch.Tensor]
    constants: tuple[int, ...]

    @property
    def weights(self) -> list[int]:
        return [n for n in self.constants if self.inputs[n].ndim > 1]

    def define(self) -> tuple[Any, list[int]]:
        """The function, and its result's shape."""
        tensors = [te.placeholder(x.shape, name=f"in{n}") for n, x in enumerate(self.inputs)]
        result = DEFINITIONS[self.name](*tensors)
        function = te.create_prim_func([*tensors, result])
        function = function.with_attr("layout_free_buffers", self.weights) if self.weights else function
        return function, [int(size) for size in result.shape]


def _search(function: Any, folder: Path, trials: int, cost_model: Any) -> float:
    """Returns the seconds that it took."""

    def build(mod: Any, target: Any, _: Any) -> Any:
        """Replaces TVM's hook, which spends a minute in each batch importing tensor intrinsics that are not used."""
        import tvm  # The hook is pickled and sent to a worker, without this module's globals.

        return tvm.compile(tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(True)(mod), target=target).mod

    shutil.rmtree(folder, ignore_errors=True)  # A search that was cut short would add to the trials.
    folder.mkdir(parents=True)
    # The import takes over a minute once in each process, so it is kept out of the tuning time.
    importlib.import_module("tvm.s_tir.tensor_intrin")
    start, builder = time.monotonic(), ms.builder.LocalBuilder(max_workers=CORES, timeout_sec=60, f_build=build)
    options = {"builder": builder, "cost_model": cost_model, "num_tuning_cores": CORES, "seed": 1}
    ms.tune_tir(function, TARGET, str(folder), trials, **options)
    return time.monotonic() - start


def _cost_model(path: Path | None) -> Any:
    """By default TVM refits only after a fifth more samples, so a trained model would ignore the search's own."""
    model = ms.cost_model.XGBModel(num_tuning_cores=CORES, adaptive_training=False)
    if path:
        model.load(str(path))
    return model


def trained_cost_model(problems: Sequence[Problem], home: Path) -> Path:
    """The file of a cost model that has learned from a short search on each problem. It resumes."""
    path = None
    for problem in problems:
        folder, before = home / f"{CPU}-{CORES}" / "training" / problem.name, path
        if not (path := folder / "model.tar").exists():
            _search(problem.define()[0], folder, TRAINING_TRIALS, model := _cost_model(before))
            model.save(str(unfinished := path.with_stem("unfinished")))
            unfinished.rename(path)
    assert path
    return path


def tuned(problem: Problem, home: Path, cost_model: Path | None = None) -> tuple[Callable[[], torch.Tensor], float]:
    """A call of the winner on the inputs, and the seconds that tuning took. A winner kept in `home` is reused."""
    folder = home / f"{CPU}-{CORES}" / ("trained" if cost_model else "") / problem.name
    (function, shape), done = problem.define(), folder / "done.json"
    if not done.exists():
        seconds = _search(function, folder, TRIALS, _cost_model(cost_model) if cost_model else "xgb")
        done.write_text(json.dumps({"seconds": seconds}))
    schedule = ms.tir_integration.compile_tir(ms.database.JSONDatabase(work_dir=str(folder)), function, TARGET)
    module = tvm.compile(tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(True)(schedule.mod), target=TARGET)

    arguments = list(problem.inputs)
    layouts = [step.inputs[1] for step in schedule.trace.insts if step.kind.name == "TransformLayout"]
    for n, layout in zip(problem.weights, layouts, strict=False):
        arguments[n] = torch.from_dlpack(layout.map_tensor(tvm.runtime.tensor(arguments[n].numpy())))

    def call() -> torch.Tensor:
        out = torch.empty(shape)
        module(*arguments, out)
        return out

    return call, json.loads(done.read_text())["seconds"]
