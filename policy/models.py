"""Time the operators of real architectures into two training runs, for `reproduce.py --add`. It resumes.

The models have random weights, and sizes that no model in the benchmarks has. It needs the `bench` extra.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import rlsched
from rlsched.ir.workload import Workload
from rlsched.workloads.sampler import Sampler

# A smaller operator's time is the call's, and a larger one takes too long to time.
_LEAST_POINTS, _MOST_POINTS, _MOST_BYTES = 20_000, 1_500_000_000, 64 << 20
_LARGE = 100_000_000  # points. These get a run of their own, as a run visits its small workloads first.
_WIDTHS, _SIDES = (128, 256, 320, 448, 640, 704, 832, 896, 1024, 1280), (96, 160, 192, 256, 288, 320)
Example = tuple[torch.nn.Module, dict[str, torch.Tensor]]


def _model(kind: str, **config: Any) -> torch.nn.Module:
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **config)).eval()


def _transformer(kind: str, s: Sampler, **config: Any) -> torch.nn.Module:
    width = s.pick(*_WIDTHS)
    heads = width // s.pick(32, 64, 64)
    sizes = {"hidden_size": width, "num_attention_heads": heads, "intermediate_size": s.pick(3, 4, 4) * width}
    return _model(kind, num_hidden_layers=1, **sizes, **config)


def _text(s: Sampler, least: int = 8, most: int = 300) -> dict[str, torch.Tensor]:
    batch, length = s.pick(1, 1, 1, 2, 4), s.side(least, most)
    mask = (torch.arange(length) <= 0.9 * length).long().repeat(batch, 1)
    return {"input_ids": torch.randint(1, 900, (batch, length)), "attention_mask": mask}


def _images(s: Sampler, side: int | None = None) -> dict[str, torch.Tensor]:
    side = side or s.pick(*_SIDES)
    return {"pixel_values": torch.randn(s.pick(1, 1, 1, 2), 3, side, side)}


def _encoder(kind: str, s: Sampler) -> Example:
    return _transformer(kind, s), _text(s)


def _decoder(kind: str, s: Sampler) -> Example:
    """On a prompt, or on about as few tokens as a step of generating has."""
    options = {} if kind == "gpt2" else {"num_key_value_heads": 1, "vocab_size": 1000, "pad_token_id": 0}
    model = _transformer(kind, s, use_cache=False, **options)
    return model.to(s.pick(torch.float32, torch.bfloat16)), _text(s, *s.pick((1, 3), (8, 300), (8, 300)))


def _vision_transformer(kind: str, s: Sampler) -> Example:
    return _transformer(kind, s, image_size=(side := s.pick(*_SIDES)), patch_size=16), _images(s, side)


def _wav2vec2(s: Sampler) -> Example:
    model = _transformer("wav2vec2", s, conv_dim=(s.pick(128, 192, 320, 448),) * 7, num_conv_pos_embeddings=48)
    return model, {"input_values": torch.randn(1, s.side(8000, 40000))}


def _stages(first: int) -> list[int]:
    return [first << n for n in range(4)]


def _resnet(s: Sampler) -> Example:
    layer, first = s.pick(*[("basic", n) for n in (32, 48, 64)], *[("bottleneck", n) for n in (128, 192, 256)])
    return _model("resnet", layer_type=layer, hidden_sizes=_stages(first), depths=[2] * 4), _images(s)


def _mobilenet(s: Sampler) -> Example:
    return _model("mobilenet_v2", tf_padding=False, depth_multiplier=s.pick(0.75, 1.0, 1.4)), _images(s)


def _convnext(s: Sampler) -> Example:
    return _model("convnext", depths=[1] * 4, hidden_sizes=_stages(s.pick(40, 64, 80, 128))), _images(s)


def _regnet(s: Sampler) -> Example:
    width = s.pick(8, 16, 24)
    return _model("regnet", depths=[2] * 4, hidden_sizes=_stages(s.pick(2, 3) * width), groups_width=width), _images(s)


ARCHITECTURES: list[Callable[[Sampler], Example]] = [
    *(functools.partial(_encoder, kind) for kind in ("bert", "bert", "roberta")),
    *(functools.partial(_decoder, kind) for kind in ("gpt2", "llama", "llama", "qwen2")),
    *(functools.partial(_vision_transformer, kind) for kind in ("vit", "clip_vision_model")),
    *(_wav2vec2, _resnet, _resnet, _mobilenet, _convnext, _regnet),
]


def operators(sample: int, each: int) -> list[Workload]:
    sampler, found = Sampler(sample), []
    for make in ARCHITECTURES * each:
        torch.compiler.reset()
        found += rlsched.operators(*make(sampler))
    sized = [own for own in dict.fromkeys(found) if _LEAST_POINTS <= own.points <= _MOST_POINTS]
    return [own for own in sized if sum(buffer.nbytes for buffer in own.inputs + own.outputs) <= _MOST_BYTES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--sample", type=int, default=0, help="another number draws other sizes")
    parser.add_argument("--each", type=int, default=2, help="models of each architecture")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--start-from", help="a training run, in place of the package's policy")
    options = parser.parse_args()
    found = operators(options.sample, options.each)
    for name, share in (("small", 0.6), ("large", 0.4)):
        held_out, *workloads = [own for own in found if (own.points > _LARGE) == (name == "large")]
        minutes = share * options.minutes
        budget = {"minutes": minutes, "learning": 0.04, "settings": {"visit_kernels": 48, "visit_seconds": 3}}
        run = rlsched.train(options.out / name, workloads, held_out=[held_out], start_from=options.start_from, **budget)
        print(f"{run.folder} has {run.figures['records']:.0f} timings of {len(run.train)} operators")


if __name__ == "__main__":
    main()
