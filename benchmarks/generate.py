"""Greedy `generate`, with the prompt and the decoding steps timed apart, beside eager and memory bandwidth.

A step's time is from one token to the next, so it includes `generate`'s own Python. The bound is the time of a plain
read of as many bytes as the weights that a step uses.
"""

import argparse
import itertools
import json
import operator
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from models import native_seconds, ours, timed

import rlsched
from rlsched.backends.cpu.roofline import Roofline
from rlsched.targets import CpuTarget, resolve

MODELS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "whisper": ("openai/whisper-base", "AutoModelForSpeechSeq2Seq"),
}
PROMPT, GENERATED = 128, 64  # tokens


class Clock(transformers.LogitsProcessor):
    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def __call__(self, tokens: Any, scores: Any) -> Any:
        self.times.append(time.perf_counter())
        return scores


def load(name: str) -> tuple[Any, dict[str, Any], int]:
    """With its inputs, and the bytes that a step reads. A name may end in `:int8` or `:int4`."""
    name, _, form = name.partition(":")
    repository, kind = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(repository, dtype="auto").eval()
    if form:
        from narrow import CONFIGS, ao

        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # The embedding stays as it is.
        ao.quantize_(model, CONFIGS[{"int8": "int8", "int4": "int8 by int4"}[form]])
    nbytes = 0
    for path, part in model.named_modules():
        is_per_step = "encoder." not in path and not path.endswith(("encoder_attn.k_proj", "encoder_attn.v_proj"))
        if type(part).__name__ in ("Linear", "Conv1D") and is_per_step:
            tensors = (
                [getattr(part.weight, own) for own in part.weight.__tensor_flatten__()[0]] if form else [part.weight]
            )
            nbytes += sum(own.nbytes for own in tensors) - part.weight.numel() // 2 * (form == "int4")
    torch.manual_seed(0)
    if name == "whisper":
        return model, {"input_features": torch.randn(1, 80, 3000), "language": "en"}, nbytes
    text = " ".join(transformers.PreTrainedModel.__doc__.split()) * 2
    tokens = transformers.AutoTokenizer.from_pretrained(repository)(text, return_tensors="pt").input_ids[:, :PROMPT]
    return model, {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "pad_token_id": 0}, nbytes


def llama_cpp(command: str, weights: Path) -> tuple[float, float]:
    """Its seconds for the prompt, and for one step after it."""
    given = [command, "-m", str(weights), "-t", str(torch.get_num_threads()), "-r", "2", "-o", "json"]
    runs = (["-p", str(PROMPT), "-n", "0"], ["-p", "0", "-n", str(GENERATED), "-d", str(PROMPT)])
    prompt, steps = (json.loads(subprocess.check_output(given + own, stderr=subprocess.DEVNULL))[0] for own in runs)
    return PROMPT / prompt["avg_ts"], 1 / steps["avg_ts"]


def race(name: str, options: argparse.Namespace, native: list[float]) -> None:
    model, inputs, nbytes = load(name)
    parts = [model, model.get_encoder()] if model.config.is_encoder_decoder else [model]
    forwards = {
        "rlsched": [ours(part.forward, options.trials) for part in parts],
        "eager": [own.forward for own in parts],
    }
    if options.inductor:
        forwards["inductor"] = [torch.compile(part.forward) for part in parts]
    inputs |= {"do_sample": False, "cache_implementation": options.cache, "min_new_tokens": GENERATED}
    tokens, times = {}, dict[str, list[tuple[float, float]]]()

    def run(who: str, count: int = GENERATED) -> tuple[float, float]:
        for part, forward in zip(parts, forwards[who], strict=True):
            part.forward = forward
        tokens[who] = model.generate(
            **inputs | {"min_new_tokens": count}, max_new_tokens=count, logits_processor=[clock := Clock()]
        )
        return clock.times[1] - clock.times[0], (clock.times[-1] - clock.times[1]) / (len(clock.times) - 2)

    first = {who: timed(lambda who=who: [run(who), run(who)]) for who in forwards if who != "eager"}
    target = resolve("cpu")
    assert isinstance(target, CpuTarget)
    read, report = Roofline(target, 1, nbytes).probes()[1], rlsched.report(model)
    missed, bounds, kernels = report.missed.total(), [], []
    gguf = options.gguf and options.gguf / f"{name.replace(':', '-')}.gguf"
    for _ in range(options.rounds):
        for who in forwards:
            if who == "rlsched":
                run(who, 2)  # Eager's int8 product asks to write its weights, which makes rlsched pack them again.
                native.clear()
            times.setdefault(who, []).append(run(who, options.eager_tokens if who == "eager" else GENERATED))
            kernels += [statistics.median(native)] * (who == "rlsched")
        bounds.append(min(timed(read) for _ in range(5)))
        if gguf and gguf.exists():
            times.setdefault("llama.cpp", []).append(llama_cpp(options.llama_bench, gguf))
    print(report, file=sys.stderr)
    medians = {who: list(map(statistics.median, zip(*own, strict=True))) for who, own in times.items()}
    prompt, step = medians.pop("rlsched")
    ours_made, eagers = (tokens[who][0, PROMPT * ("input_ids" in inputs) :].tolist() for who in ("rlsched", "eager"))
    same = len(list(itertools.takewhile(bool, map(operator.eq, ours_made, eagers))))
    share = statistics.median(bounds) / step
    print(f"{name}: prompt {prompt * 1e3:.0f} ms, step {step * 1e3:.1f} ms, {share:.0%} of the bound")
    inside = statistics.median(kernels)
    print(f"  its kernels take {inside * 1e3:.1f} ms of a step, {statistics.median(bounds) / inside:.0%} of the bound")
    for who, own in medians.items():
        print(f"  against {who}: prompt {own[0] / prompt:.2f}x, step {own[1] / step:.2f}x")
    print(f"  the first {same} of {len(eagers)} tokens are eager's; {report.missed.total() - missed} calls missed")
    print(f"  the first two runs took {', '.join(f'{own:.0f} s in {who}' for who, own in first.items())}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "models", nargs="*", default=["smollm2", "smollm2:int8", "smollm2:int4", "distilgpt2", "whisper"]
    )
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cache", choices=["static"], help="in place of the default one")
    parser.add_argument("--eager-tokens", type=int, default=GENERATED, help="fewer, where eager is very slow")
    parser.add_argument("--inductor", action="store_true")
    parser.add_argument("--llama-bench", default="llama-bench", help="llama.cpp's program")
    parser.add_argument("--gguf", type=Path, help="a folder with smollm2.gguf, smollm2-int8.gguf and smollm2-int4.gguf")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    native = native_seconds()
    for name in options.models:
        torch.compiler.reset()
        race(name, options, native)


if __name__ == "__main__":
    main()
