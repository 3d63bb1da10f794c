"""Named sets of workloads: seeded ones to train on, and fixed ones to report on."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from rlsched.errors import Error, suggest
from rlsched.workloads.families import (
    CPU_SCALE,
    FAMILIES,
    GPU_SCALE,
    NARROW_FAMILIES,
    REWRITE_FAMILIES,
    REWRITE_SCALE,
    TENSOR_CORE_FAMILIES,
    TENSOR_CORE_SCALE,
    Generator,
    Scale,
)
from rlsched.workloads.sampler import Sampler
from rlsched.workloads.specs import parameters_of


class Suite(NamedTuple):
    """Spec strings. No two of them have the same sizes."""

    train: list[str]
    held_out: list[str]


_MATMUL = "matmul:m={m},n={n},k={k}"
_BATCH_MATMUL = "batch_matmul:b={b},m={m},n={n},k={k}"
_LINEAR = "linear:m={m},n={n},k={k}"
_LINEAR_RELU = "linear_relu:m={m},n={n},k={k}"


def _matmul() -> Suite:
    draw, flops = Sampler(1), 0.6e9
    sides, large = (16, 900), (200, 900)
    held_out = draw.products(2, _MATMUL, large, flops)
    held_out += draw.products(1, _BATCH_MATMUL, (48, 256), flops) + draw.products(1, _LINEAR_RELU, (96, 900), flops)
    train = [
        draw.products(28, _MATMUL, sides, flops),
        draw.products(22, _MATMUL, large, flops),
        draw.products(8, _MATMUL, (64, 900), flops, skinny=True),
        draw.products(9, _BATCH_MATMUL, (16, 320), flops),
        draw.products(3, _BATCH_MATMUL + ",transposed=1", (16, 320), flops),
        draw.products(5, _LINEAR, sides, flops),
        draw.products(3, _LINEAR, (64, 900), flops, skinny=True),
        draw.products(10, _LINEAR_RELU, (48, 900), flops),
        draw.rows(8, "row_sum", (16, 900), (2e4, 1e6)),
    ]
    return Suite(draw.mixed(train), held_out)


@functools.cache
def _every_family(seed: int, scale: Scale) -> tuple[list[str], ...]:
    """The test, held-out and training sets. They are drawn in that order, so a larger last one changes no other."""
    generator = Generator(seed, [*RACE.values(), *PAPER.values()], scale)
    test, held_out = ([generator.draw(name) for _ in range(count) for name in FAMILIES] for count in (3, 1))
    train: list[str] = []
    for _ in range(2):
        drawn = [[generator.draw(name) for _ in range(family.share)] for name, family in FAMILIES.items()]
        train += generator.sampler.mixed(drawn)
    return test, held_out, train


_RANGES, _REPORTED_WIDTHS = 120, {384, 576, 768}  # The widths are those of the models and ranges that are reported.
_VARYING_FAMILIES = (
    *("linear", "attention") * 3, "product", "convolution", "convolution", "softmax", "normalisation", "elementwise",
    "narrow", "quantised",
)  # fmt: skip
# Those of the reported models' operators that no other reported workload has the sizes of.
_OF_MODELS = (
    "conv2d:n=1,h=28,w=28,ci=128,co=128,kernel=3",
    *(f"attention:b=12,seq={n},dim=64" for n in (64, 197, 199)),
)
_DRAWS = {"cpu": (3, CPU_SCALE), "cuda": (2, GPU_SCALE)}


@functools.cache
def _narrow(kind: str) -> Suite:
    seed, scale = _DRAWS[kind]
    test, held_out, _ = _every_family(seed, scale)
    generator = Generator(seed + 10, [*RACE.values(), *PAPER.values(), *NARROW_RACE.values(), *test, *held_out], scale)
    held_out = [generator.draw(name) for _ in range(3) for name in NARROW_FAMILIES]
    drawn = [[generator.draw(name) for _ in range(family.share)] for name, family in NARROW_FAMILIES.items()]
    return Suite(generator.sampler.mixed(drawn), held_out)


def _with_ranges(generator: Generator, count: int) -> list[str]:
    """Workloads of the other suites' families, in which the rows, the batch, the length or the image vary."""
    specs: list[str] = []
    while len(specs) < count:
        spec = generator.draw(generator.sampler.pick(*_VARYING_FAMILIES))
        given = parameters_of(spec)[1]
        options = (
            [("n",), ("h", "w"), ("n", "h", "w")]
            if "w" in given
            else [("seq",), ("b", "seq")]
            if "seq" in given
            else [("m",)]
        )
        for key in given.keys() & generator.sampler.pick(*options):
            lo = 8 if key in "hw" else 1
            spec = re.sub(rf"\b{key}=\d+", f"{key}={lo}..{max(2 * int(given[key]), lo + 7)}", spec)
        is_reported = _REPORTED_WIDTHS.intersection(given.values()) or given.get("ci") == given.get("co") == 64
        specs += [] if is_reported else [spec]
    return specs


@functools.cache
def _ranges() -> Suite:
    specs = _with_ranges(Generator(23, [*RACE.values(), *PAPER.values()], CPU_SCALE), _RANGES + 6)
    return Suite(specs[6:], specs[:6])


@functools.cache
def _rewrites() -> Suite:
    """Convolutions that a rewrite applies to, and attention, also over short ranges, as pieces of a long one are."""
    taken = [*RACE.values(), *PAPER.values(), *WIDER.values(), *_OF_MODELS]
    generator = Generator(37, taken + [own for part in _every_family(*_DRAWS["cpu"]) for own in part], REWRITE_SCALE)
    *first, last = REWRITE_FAMILIES  # The last is drawn last, so that the shipped records hold none of the held-out.
    held_out = [generator.draw(name) for _ in range(3) for name in first]
    drawn = [[generator.draw(name) for _ in range(family.share)] for name, family in REWRITE_FAMILIES.items()]
    held_out += [generator.draw(last) for _ in range(3)]
    pick, lengths = generator.sampler.pick, ("1..16", "17..128", "129..400")
    pieces = [
        f"attention:b={pick(2, 4, 9, 16)},{pick('seq=1,keys=', 'seq=', 'causal=1,seq=')}{length},dim={dim}"
        for length in lengths
        for dim in (24, 32, 40, 48, 56, 72, 80, 96, 112, 128)
    ]
    return Suite(generator.sampler.mixed([*drawn, pieces]), held_out)


def _broad(kind: str) -> Suite:
    """Every fifth is narrow, so that any prefix is a fair sample."""
    _, held_out, wide = _every_family(*_DRAWS[kind])
    narrow = _narrow(kind).train
    step = len(wide) // len(narrow)
    return Suite(
        [spec for n, own in enumerate(narrow) for spec in (*wide[n * step : (n + 1) * step], own)], [*held_out]
    )


def larger() -> list[str]:
    """Workloads of every family at a GPU's sizes."""
    return _broad("cuda").train


@functools.cache
def _gpu() -> Suite:
    """Every third is a product for tensor cores."""
    (others, held_out), ((name, family),) = _broad("cuda"), TENSOR_CORE_FAMILIES.items()
    taken = [*RACE.values(), *PAPER.values(), *NARROW_RACE.values(), *unseen("cuda"), *held_out, *others]
    generator = Generator(31, taken, TENSOR_CORE_SCALE)
    held_out += [generator.draw(name) for _ in range(4)]
    step = len(others) // family.share
    train = [spec for n in range(family.share) for spec in (*others[n * step : (n + 1) * step], generator.draw(name))]
    return Suite(train, held_out)


def unseen(kind: str = "cpu") -> list[str]:
    """The test set for "cpu" or "cuda": workloads of every family, never used for training or model selection."""
    return list(_every_family(*_DRAWS[kind])[0])


def _is_of_a_reported_model(spec: str) -> bool:
    """A product with the widths of one of the transformers, or a convolution with ResNet-50's image and channels."""
    given = {key: int(value) for key, value in parameters_of(spec)[1].items() if str(value).isdigit()}
    if "ci" in given:
        has_its_channels = all(given[key] >= 64 and given[key].bit_count() == 1 for key in ("ci", "co"))
        return has_its_channels and given.get("h") == given.get("w") in (7, 14, 28, 56)
    widths = [given[key] for key in ("n", "k") if key in given and "m" in given]
    return bool(_REPORTED_WIDTHS.intersection(widths)) and all(own % min(widths) == 0 for own in widths)


def new_shapes(sample: int, families: Iterable[str], scale: Scale = REWRITE_SCALE) -> list[str]:
    """A workload of each of the families, or of "ranges", with sizes that are in no CPU suite and are not reported."""
    taken = [own for name in SUITES if name != "gpu" for part in suite(name) for own in part if ".." not in own]
    reported = [*unseen(), *RACE.values(), *PAPER.values(), *WIDER.values(), *NARROW_RACE.values(), *_OF_MODELS]
    generator = Generator(1000 + sample, taken + reported, scale)

    def draw(family: str) -> str:
        spec = _with_ranges(generator, 1)[0] if family == "ranges" else generator.draw(family)
        return draw(family) if _is_of_a_reported_model(spec) else spec

    return list(map(draw, families))


_MAKERS: dict[str, Callable[[], Suite]] = {
    "matmul": _matmul,
    "all": lambda: _broad("cpu"),
    "narrow": lambda: Suite(*map(list, _narrow("cpu"))),
    "ranges": lambda: Suite(*map(list, _ranges())),
    "rewrites": lambda: Suite(*map(list, _rewrites())),
    "gpu": lambda: Suite(*map(list, _gpu())),
}
SUITES = tuple(_MAKERS)


def suite(name: str) -> Suite:
    """A training suite. It is the same on every machine."""
    if name not in _MAKERS:
        raise Error(f"unknown suite {name!r}; {suggest(name, SUITES)}")
    return _MAKERS[name]()


# The workloads benchmarked against PyTorch and other compilers, in PyTorch's layouts.
RACE = {
    "matmul": "matmul:m=512,n=512,k=512",
    "matmul_large": "matmul:m=1024,n=1024,k=1024",
    "matmul_odd": "matmul:m=127,n=509,k=251",
    "linear_gelu": "linear:m=128,n=3072,k=768,bias=1,activation=gelu",
    "decode": "linear:m=1,n=2048,k=2048",
    "scores": "batch_matmul:b=12,m=128,n=128,k=64,transposed=1",
    "conv_relu": "conv2d:n=1,h=56,w=56,ci=64,co=64,kernel=3,padding=1,bias=1,activation=relu",
    "conv_stem": "conv2d:n=1,h=224,w=224,ci=3,co=64,kernel=7,stride=2,padding=3,bias=1,activation=relu",
    "conv_deep": "conv2d:n=1,h=7,w=7,ci=512,co=512,kernel=3,padding=1",
    "conv_residual": "conv2d:n=1,h=14,w=14,ci=256,co=1024,kernel=1,residual=1,activation=relu",
    "depthwise": "depthwise_conv2d:n=1,h=56,w=56,c=144,kernel=3,padding=1",
    "deconv": "conv_transpose2d:n=1,h=8,w=8,ci=256,co=128,kernel=4,stride=2,padding=1",
    "softmax": "softmax:b=12,m=128,n=128",
    "layer_norm": "layer_norm:m=128,n=768",
    "norm": "norm:m=2048,n=2048",
    "attention": "attention:b=12,seq=128,dim=64",
}

# Those on which another algorithm than one loop nest's can win.
WIDER = {
    "conv_relu": RACE["conv_relu"],
    "conv_relu_8": RACE["conv_relu"].replace(":n=1,", ":n=8,"),
    "conv_deep": RACE["conv_deep"],
    "conv_deep_8": RACE["conv_deep"].replace(":n=1,", ":n=8,"),
    "conv3d": "conv3d:n=1,d=16,h=28,w=28,ci=32,co=64,kernel=3,padding=1",
    "long_attention": "attention:b=8,seq=4096,dim=64,causal=1",
}

# The forms of a language model's layers. Each is benchmarked at these sizes, on 1, 8 and 256 rows.
NARROW_FORMS = {
    "bfloat16": "linear:{},dtype=bfloat16",
    "float16": "linear:{},dtype=float16",
    "int8 weights": "quantized_linear:{}",
    "int8": "quantized_linear:{},dynamic=1",
    "int4 weights": "quantized_linear:{},bits=4,group=32",
    "int8 by int4": "quantized_linear:{},bits=4,group=32,dynamic=1",
}
NARROW_RACE = {
    (name, m, n, k): form.format(f"m={m},n={n},k={k}")
    for name, form in NARROW_FORMS.items()
    for n, k in ((1536, 576), (2048, 2048), (4096, 1536))
    for m in (1, 8, 256)
}

RANGE_RACE = {
    "linear_gelu": "linear:m=1..512,n=3072,k=768,bias=1,activation=gelu",
    "layer_norm": "layer_norm:m=1..512,n=768",
    "one_query": "attention:b=12,seq=1,dim=64,keys=1..1024",
    "attention": "attention:b=12,seq=1..1024,dim=64",
    "conv_relu": "conv2d:n=1..16,h=16..128,w=16..128,ci=64,co=64,kernel=3,padding=1,bias=1,activation=relu",
}

_BN_RELU = "bias=1,scale_shift=1,activation=relu,channels_last=1"

# The single-operator shapes of the Ansor and MetaSchedule papers, under the papers' names, without Winograd.
PAPER = {
    "C1D-0": "conv1d:n=1,w=256,ci=64,co=128,kernel=3,stride=2,padding=1,channels_last=1",
    "C1D-1": "conv1d:n=1,w=128,ci=128,co=256,kernel=1,stride=2,channels_last=1",
    "C1D-2": "conv1d:n=1,w=64,ci=256,co=256,kernel=5,padding=2,channels_last=1",
    "C1D-3": "conv1d:n=1,w=32,ci=512,co=512,kernel=3,padding=1,channels_last=1",
    "C2D-0": "conv2d:n=1,h=224,w=224,ci=3,co=64,kernel=7,stride=2,padding=3,channels_last=1",
    "C2D-1": "conv2d:n=1,h=56,w=56,ci=64,co=64,kernel=1,channels_last=1",
    "C2D-2": "conv2d:n=1,h=14,w=14,ci=256,co=256,kernel=3,padding=1,channels_last=1",
    "C2D-3": "conv2d:n=1,h=7,w=7,ci=512,co=512,kernel=3,padding=1,channels_last=1",
    "C3D-0": "conv3d:n=1,d=16,h=224,w=224,ci=3,co=64,kernel=7,stride=2,padding=3,channels_last=1",
    "C3D-1": "conv3d:n=1,d=16,h=56,w=56,ci=64,co=64,kernel=1,channels_last=1",
    "C3D-2": "conv3d:n=1,d=16,h=14,w=14,ci=256,co=256,kernel=3,padding=1,channels_last=1",
    "C3D-3": "conv3d:n=1,d=16,h=7,w=7,ci=512,co=512,kernel=3,padding=1,channels_last=1",
    "GMM-0": "batch_matmul:b=1,m=128,n=128,k=128",
    "GMM-1": "batch_matmul:b=1,m=512,n=32,k=512",
    "GMM-2": "batch_matmul:b=1,m=512,n=512,k=512",
    "GMM-3": "batch_matmul:b=1,m=1024,n=1024,k=1024",
    "GRP-0": "conv2d:n=1,h=56,w=56,ci=64,co=128,kernel=3,stride=2,padding=1,groups=4,channels_last=1",
    "GRP-1": "conv2d:n=1,h=56,w=56,ci=64,co=64,kernel=1,groups=4,channels_last=1",
    "GRP-2": "conv2d:n=1,h=14,w=14,ci=256,co=256,kernel=3,padding=1,groups=4,channels_last=1",
    "GRP-3": "conv2d:n=1,h=7,w=7,ci=512,co=512,kernel=3,padding=1,groups=4,channels_last=1",
    "DIL-0": "conv2d:n=1,h=224,w=224,ci=3,co=64,kernel=7,stride=2,padding=3,dilation=2,channels_last=1",
    "DIL-1": "conv2d:n=1,h=56,w=56,ci=64,co=64,kernel=1,dilation=2,channels_last=1",
    "DIL-2": "conv2d:n=1,h=14,w=14,ci=256,co=256,kernel=3,padding=1,dilation=2,channels_last=1",
    "DIL-3": "conv2d:n=1,h=7,w=7,ci=512,co=512,kernel=3,padding=1,dilation=2,channels_last=1",
    "DEP-0": "depthwise_conv2d:n=1,h=112,w=112,c=32,kernel=3,padding=1,channels_last=1",
    "DEP-1": "depthwise_conv2d:n=1,h=112,w=112,c=64,kernel=3,stride=2,padding=1,channels_last=1",
    "DEP-2": "depthwise_conv2d:n=1,h=14,w=14,c=512,kernel=3,stride=2,padding=1,channels_last=1",
    "DEP-3": "depthwise_conv2d:n=1,h=7,w=7,c=1024,kernel=3,padding=1,channels_last=1",
    "T2D-0": "conv_transpose2d:n=1,h=4,w=4,ci=512,co=256,kernel=4,stride=2,padding=1,channels_last=1",
    "T2D-1": "conv_transpose2d:n=1,h=8,w=8,ci=256,co=128,kernel=4,stride=2,padding=1,channels_last=1",
    "T2D-2": "conv_transpose2d:n=1,h=16,w=16,ci=128,co=64,kernel=4,stride=2,padding=1,channels_last=1",
    "T2D-3": "conv_transpose2d:n=1,h=32,w=32,ci=64,co=3,kernel=4,stride=2,padding=1,channels_last=1",
    "CAP-0": "capsule_conv2d:n=1,h=16,w=16,ci=32,co=32,kernel=3,stride=2,padding=1",
    "CAP-1": "capsule_conv2d:n=1,h=8,w=8,ci=32,co=32,kernel=3,padding=1",
    "CAP-2": "capsule_conv2d:n=1,h=16,w=16,ci=8,co=16,kernel=3,stride=2,padding=1",
    "CAP-3": "capsule_conv2d:n=1,h=8,w=8,ci=16,co=16,kernel=3,padding=1",
    "NRM-0": "matrix_norms:b=1,m=256,n=256",
    "NRM-1": "matrix_norms:b=1,m=512,n=512",
    "NRM-2": "matrix_norms:b=1,m=1024,n=1024",
    "NRM-3": "matrix_norms:b=1,m=4096,n=1024",
    "SFM-0": "softmax:m=256,n=256",
    "SFM-1": "softmax:m=512,n=512",
    "SFM-2": "softmax:m=1024,n=1024",
    "SFM-3": "softmax:m=2048,n=2048",
    "CBR-0": f"conv2d:n=1,h=224,w=224,ci=3,co=64,kernel=7,stride=2,padding=3,{_BN_RELU}",
    "CBR-1": f"conv2d:n=1,h=56,w=56,ci=64,co=128,kernel=3,stride=2,padding=1,{_BN_RELU}",
    "CBR-2": f"conv2d:n=1,h=28,w=28,ci=128,co=256,kernel=1,stride=2,{_BN_RELU}",
    "CBR-3": f"conv2d:n=1,h=7,w=7,ci=512,co=512,kernel=3,padding=1,{_BN_RELU}",
    "TBG-0": "head_scores:b=1,seq=128,heads=12,dim=64",
    "TBG-1": "head_scores:b=1,seq=128,heads=16,dim=64",
    "TBG-2": "head_scores:b=1,seq=64,heads=12,dim=128",
    "TBG-3": "head_scores:b=1,seq=128,heads=12,dim=128",
}
