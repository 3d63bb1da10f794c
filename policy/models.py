"""Time the operators of real architectures into two training runs, for `reproduce.py --add`.

The models have random weights, and sizes that no model in the benchmarks has. It needs the `bench` extra.
The same command adds to the runs.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import rlsched
from rlsched.ir.workload import Workload

# A smaller operator's time is the call's, and a larger one takes too long to time.
_LEAST_POINTS, _MOST_POINTS, _MOST_BYTES = 20_000, 2_600_000_000, 96 << 20
_LARGE = 100_000_000  # points. These get a run of their own, as a run visits its small workloads first.


def _model(kind: str, **config: Any) -> torch.nn.Module:
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **config)).eval()


def _transformer(kind: str, width: int, head: int, **config: Any) -> torch.nn.Module:
    sizes = {"hidden_size": width, "num_attention_heads": width // head, "intermediate_size": 4 * width}
    return _model(kind, **{"num_hidden_layers": 1, **sizes, **config})


def _text(batch: int, length: int) -> dict[str, torch.Tensor]:
    mask = (torch.arange(length) < length - 3).long().repeat(batch, 1)
    return {"input_ids": torch.randint(1, 900, (batch, length)), "attention_mask": mask}


def _images(batch: int, side: int) -> dict[str, torch.Tensor]:
    return {"pixel_values": torch.randn(batch, 3, side, side)}


def models() -> Iterator[tuple[torch.nn.Module, dict[str, torch.Tensor]]]:
    for width, head, batch, length in [(256, 64, 6, 90), (320, 32, 1, 40), (640, 64, 4, 144), (1024, 64, 1, 160)]:
        yield _transformer("bert", width, head), _text(batch, length)
    for width, head, batch, length in [(704, 64, 8, 112), (1024, 64, 6, 100), (480, 40, 8, 210)]:
        yield _transformer("bert", width, head), _text(batch, length)
    for width, batch, length in [(448, 5, 48), (896, 1, 80), (640, 3, 300)]:
        yield _transformer("gpt2", width, 64, use_cache=False), _text(batch, length)
    for width, head, batch, length in [(960, 64, 1, 100), (1024, 128, 2, 24), (896, 64, 1, 420)]:
        options = {"num_key_value_heads": width // head // (3 if width % 3 == 0 else 2), "vocab_size": 1000}
        yield _transformer("llama", width, head, use_cache=False, **options), _text(batch, length)
    for width, batch, side in [(192, 6, 208), (448, 1, 256), (1024, 1, 192), (704, 4, 240)]:
        yield _transformer("vit", width, 64, image_size=side), _images(batch, side)
    for channels, width, batch, samples in [(192, 320, 3, 20000), (448, 640, 1, 24000), (384, 896, 3, 44000)]:
        model = _transformer("wav2vec2", width, 64, conv_dim=(channels,) * 7, num_conv_pos_embeddings=width // 8)
        yield model, {"input_values": torch.randn(batch, samples)}
    for layer, first, batch, side in [("bottleneck", 256, 1, 288), ("bottleneck", 192, 6, 160), ("basic", 64, 3, 192)]:
        sizes = {"hidden_sizes": [first << n for n in range(4)], "depths": [2] * 4}
        yield _model("resnet", layer_type=layer, **sizes), _images(batch, side)
    yield _model("resnet", depths=[2] * 4), _images(7, 240)
    yield _model("mobilenet_v2", tf_padding=False), _images(2, 192)
    yield _model("convnext", depths=[1] * 4, hidden_sizes=[80, 160, 320, 640]), _images(1, 256)
    yield _model("regnet", depths=[2] * 4, hidden_sizes=[48, 120, 336, 888], groups_width=24), _images(2, 176)


def operators() -> list[Workload]:
    found = []
    for model, inputs in models():
        torch.compiler.reset()
        found += rlsched.operators(model, inputs)
    sized = [own for own in dict.fromkeys(found) if _LEAST_POINTS <= own.points <= _MOST_POINTS]
    return [own for own in sized if sum(buffer.nbytes for buffer in own.inputs + own.outputs) <= _MOST_BYTES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/model-operators"))
    parser.add_argument("--minutes", type=float, default=20)
    options = parser.parse_args()
    torch.manual_seed(0)
    found = operators()
    for name, share, seconds in (("small", 0.3, 1.5), ("large", 0.7, 3)):
        workloads = [own for own in found if (own.points > _LARGE) == (name == "large")]
        budget = {"minutes": share * options.minutes, "learning": 0.12, "settings": {"visit_seconds": seconds}}
        run = rlsched.train(options.out / name, workloads, **budget)
        print(f"{run.folder} has {run.figures['records']:.0f} timings of {len(run.train)} operators")


if __name__ == "__main__":
    main()
