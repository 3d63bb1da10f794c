"""Real models through torch.compile, beside eager, Inductor with freezing, and ONNX Runtime. It resumes.

Each figure comes from a new process, and the weights from Hugging Face.
"""

import argparse
import io
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from timing import geometric_mean, own_core, side_by_side

import rlsched
from rlsched.backends.cpu.chain import Chain
from rlsched.graph import bindings
from rlsched.graph.backend import _Dispatcher

MODELS = {
    "resnet-50": ("microsoft/resnet-50", "AutoModelForImageClassification"),
    "bert": ("google-bert/bert-base-uncased", "AutoModel"),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "AutoModelForCTC"),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
}
# These show what is left to PyTorch and to Python, and are raced only when they are named.
OTHERS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "whisper": ("openai/whisper-base", "AutoModelForSpeechSeq2Seq"),
}
PROMPT = 64  # tokens


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, **options: Any) -> None:
        super().__init__()
        self.model, self.options = model, options
        self.eval()

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return self.model(x, **({} if mask is None else {"attention_mask": mask}), **self.options)[0]


class UNet(torch.nn.Module):
    """With bilinear resizing and random weights."""

    def __init__(self, widths: tuple[int, ...] = (3, 16, 32, 64)) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.down = torch.nn.ModuleList(self._block(*pair) for pair in pairs)
        self.up = torch.nn.ModuleList(self._block(narrow + wide, narrow) for narrow, wide in pairs[:0:-1])

    @staticmethod
    def _block(inputs: int, outputs: int) -> torch.nn.Module:
        convolution = torch.nn.Conv2d(inputs, outputs, 3, padding=1)
        return torch.nn.Sequential(convolution, torch.nn.BatchNorm2d(outputs), torch.nn.ReLU(inplace=True))

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
        skips = []
        for block in self.down:
            skips.append(x := block(F.max_pool2d(x, 2) if skips else x))
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([skip, F.interpolate(x, skip.shape[2:], mode="bilinear")], 1))
        return (x,)


def load(name: str, batch: int) -> tuple[FirstOutput, tuple[torch.Tensor, ...]]:
    """A name may end in `:bfloat16`, or in `:int8` for torchao's dynamic quantisation."""
    name, _, form = name.partition(":")
    model, inputs = _as_published(name, batch)
    if form == "int8":
        from torchao import quantization

        quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig())
    elif form:
        dtype = getattr(torch, form)
        model, inputs = model.to(dtype), tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)
    return model, inputs


def _as_published(name: str, batch: int) -> tuple[FirstOutput, tuple[torch.Tensor, ...]]:
    torch.manual_seed(0)
    if name == "unet":
        return FirstOutput(UNet()), (torch.randn(batch, 3, 128, 128),)
    repository, kind = (MODELS | OTHERS)[name]
    model = getattr(transformers, kind).from_pretrained(repository)
    if name == "whisper":
        prompt = torch.randint(1000, 20000, (batch, 8))
        return FirstOutput(model, decoder_input_ids=prompt, use_cache=False), (torch.randn(batch, 80, 3000),)
    if name == "minilm":
        return FirstOutput(model), (tokens := torch.randint(1000, 20000, (batch, 16)), torch.ones_like(tokens))
    if name == "distilgpt2":
        tokens = torch.randint(1000, 20000, (batch, PROMPT))
        return FirstOutput(model, use_cache=False), (tokens, torch.ones_like(tokens))
    if name == "bert":
        mask = (torch.arange(128) < 100).long().repeat(batch, 1)
        return FirstOutput(model), (torch.randint(1000, 20000, (batch, 128)) * mask, mask)
    return FirstOutput(model), (torch.randn(batch, *((64000,) if name == "wav2vec2" else (3, 224, 224))),)


def timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def ours(model: Callable[..., Any], trials: int) -> Callable[..., Any]:
    return torch.compile(model, backend="rlsched", options={"trials": trials})


def first_call(name: str, batch: int, trials: int) -> dict[str, float]:
    """The seconds of the first call, and the process's peak memory. Negative trials stand for eager."""
    model, inputs = load(name, batch)
    run = model if trials < 0 else ours(model, trials)
    seconds = timed(lambda: run(*inputs))
    for _ in range(3):
        run(*inputs)
    figures = {"seconds": seconds, "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}
    if trials < 0:
        return figures
    print(report := rlsched.report(), file=sys.stderr)
    return figures | ({"measured": report.measured, "left to PyTorch": report.left.total()})


def onnx_runtime(model: FirstOutput, inputs: tuple[torch.Tensor, ...]) -> Callable[[], Any]:
    import onnxruntime

    torch.onnx.export(model, inputs, exported := io.BytesIO(), opset_version=20, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(exported.getvalue(), options, ["CPUExecutionProvider"])
    feed = {entry.name: x.numpy() for entry, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)[0]


def spent_in(owner: Any, name: str) -> list[float]:
    """The seconds of each later call of a method or a module's function."""
    method, seconds = getattr(owner, name), list[float]()

    def timed_method(*given: Any) -> Any:
        start, result = time.perf_counter(), method(*given)
        seconds.append(time.perf_counter() - start)
        return result

    setattr(owner, name, timed_method)
    return seconds


def native_seconds() -> list[float]:
    """The seconds of each later call of a stretch of kernels."""
    return spent_in(Chain, "__call__")


def race(name: str, batch: int, trials: int, peers: list[str]) -> dict[str, float]:
    """The memory and first-call figures come from other processes, since this one holds every contender."""
    native, watching, backend = native_seconds(), spent_in(bindings, "summary"), spent_in(_Dispatcher, "__call__")
    model, inputs = load(name, batch)
    fast, figures = ours(model, trials), {}
    fast(*inputs)
    calls = {"rlsched": lambda: fast(*inputs), "eager": lambda: model(*inputs)}
    expected = calls["eager"]()
    figures["error"] = float((fast(*inputs) - expected).abs().max() / expected.abs().max())
    native.clear()
    watching.clear()
    backend.clear()
    whole = 0.0
    while whole < 1:
        whole += timed(calls["rlsched"])
    figures["share"], figures["watch's share"] = sum(native) / whole, sum(watching) / whole
    figures["Python's share, without Dynamo's"] = 1 - sum(native) / sum(backend)
    if "inductor" in peers:
        torch._inductor.config.freezing = True
        frozen = torch.compile(model, dynamic=False)
        calls["inductor"] = lambda: frozen(*inputs)
        figures["inductor's first call"] = timed(calls["inductor"])
    if "onnx" in peers:
        calls["onnx"] = onnx_runtime(model, inputs)
    with own_core():
        times = side_by_side(list(calls.values()), rounds=5 if batch == 1 else 2, pause=0.06)
    return figures | {who: statistics.median(own) for who, own in zip(calls, times, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--peers", nargs="*", default=["inductor", "onnx"])
    parser.add_argument("--out", type=Path, default=Path("runs/models"))
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        function, *arguments = json.loads(options.child)
        with torch.no_grad():
            return print(json.dumps(globals()[function](*arguments)))
    options.out.mkdir(parents=True, exist_ok=True)

    def figures(label: str, *call: Any, is_cold: bool = False) -> dict[str, float]:
        if not (path := options.out / f"{'-'.join(map(str, call[1:3]))}-{options.trials}-{label}.json").exists():
            with tempfile.TemporaryDirectory() as empty:
                caches = {"RLSCHED_HOME": empty if is_cold else str(options.out), "TORCHINDUCTOR_CACHE_DIR": empty}
                command = [sys.executable, __file__, "--child", json.dumps(call)]
                path.write_bytes(subprocess.check_output(command, env=os.environ | caches).splitlines()[-1])
        found = json.loads(path.read_text())
        print(f"{call[1]}, {label}:", ", ".join(f"{key} {value:.4g}" for key, value in found.items()), flush=True)
        return found

    races = []
    for name in options.models:
        size = (name, options.batch)
        if options.batch == 1:
            figures("eager alone", "first_call", *size, -1)
            figures("no trials", "first_call", *size, 0, is_cold=True)
            figures("tuning", "first_call", *size, options.trials)
            figures("second process", "first_call", *size, options.trials)
        races.append(figures("seconds of a call", "race", *size, options.trials, options.peers))
    for peer in ("eager", *options.peers):
        ratios = [own[peer] / own["rlsched"] for own in races]
        print(f"against {peer}: {geometric_mean(ratios):.2f}x, from {', '.join(f'{r:.2f}' for r in ratios)}")


if __name__ == "__main__":
    main()
