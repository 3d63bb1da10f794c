"""A seeded generator of spec strings in every operator family: half with real models' sizes, and half irregular."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from rlsched.errors import Error
from rlsched.workloads.sampler import RESERVED, Sampler
from rlsched.workloads.specs import parameters_of, parse_spec


class Scale(NamedTuple):
    """Size limits for workloads: large enough for the schedule to matter, small enough to measure several a second."""

    most_points: int
    most_bytes: int
    batches: tuple[int, ...]  # Each multiplies a workload's images, rows or heads.


CPU_SCALE, GPU_SCALE = Scale(400_000_000, 16 << 20, (1,)), Scale(12_000_000_000, 80 << 20, (1, 4, 8, 16, 32, 64))
REWRITE_SCALE = Scale(1_000_000_000, 16 << 20, (1,))  # The rewrites skip most of the points.
TENSOR_CORE_SCALE = Scale(40_000_000_000, 96 << 20, (1, 4, 8, 16, 32, 64))
_LEAST_POINTS = 30_000
_SIZE_KEYS = ("m", "n", "k", "d", "h", "w", "c", "ci", "co", "seq", "dim")
_TOKENS = (1, 4, 16, 32, 49, 50, 64, 77, 128, 196, 197, 256, 384, 512)
_WIDTHS = (64, 96, 128, 192, 256, 384, 512, 640, 768, 1000, 1024, 1280, 1536, 2048, 3072, 4096)
_CHANNELS = (16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 768, 1024)
_SIDES = (7, 8, 13, 14, 16, 19, 28, 32, 38, 56, 64, 112)


class _Sizes:
    """The sizes of one workload."""

    def __init__(self, sampler: Sampler, batches: tuple[int, ...]) -> None:
        self.sampler, self.pick, self.is_real = sampler, sampler.pick, sampler.pick(False, True)
        self.batch = self.pick(*batches) if len(batches) > 1 else batches[0]

    def like(self, *real: int) -> int:
        return self.pick(*real) if self.is_real else self.sampler.side(max(3, real[0] // 2), real[-1] * 3 // 4)

    def rows(self) -> str:
        return f"m={self.like(*_TOKENS) * self.pick(1, 1, 4, 12) * self.batch},n={self.like(*_WIDTHS)}"

    def image(self) -> str:
        side = self.like(*_SIDES)
        return f"n={self.pick(1, 1, 1, 2, 4) * self.batch},h={side},w={side if self.is_real else self.like(*_SIDES)}"

    def channels(self, unit: int = 1) -> int:
        return -(-self.like(*_CHANNELS) // unit) * unit

    def window(self, *kernels: int) -> str:
        kernel = self.pick(*kernels)
        return f"kernel={kernel},stride={self.pick(1, 1, 2)},padding={self.pick(kernel // 2, kernel // 2, 0)}"

    def layout(self) -> str:
        return f"channels_last={self.pick(0, 0, 1)}"

    def activation(self) -> str:
        return f"activation={self.pick('none', 'relu', 'relu', 'gelu', 'silu')}"

    def epilogue(self) -> str:
        return f"{self.pick('bias=0', 'bias=1', 'scale_shift=1', 'bias=1,residual=1')},{self.activation()}"


def _product(s: _Sizes) -> str:
    if s.pick(True, True, False):
        return f"matmul:m={s.like(*_TOKENS) * s.batch},n={s.like(*_WIDTHS)},k={s.like(*_WIDTHS)}"
    m, n, k = (s.like(*_TOKENS[2:]) for _ in range(3))
    return f"batch_matmul:b={s.like(2, 4, 8, 12, 16, 32) * s.batch},m={m},n={n},k={k},transposed={s.pick(0, 1)}"


def _linear(s: _Sizes) -> str:
    rows = s.pick(1, *[s.like(*_TOKENS)] * 4) * s.batch
    sizes = f"m={rows},n={s.like(*_WIDTHS)},k={s.like(*_WIDTHS)},{s.activation()}"
    return s.pick(f"linear:{sizes}", f"linear:{sizes},bias=1", f"linear:{sizes},bias=1", f"mlp:{sizes}")


def _convolution(s: _Sizes) -> str:
    inputs = s.pick(3, *[s.channels()] * 7)
    window = s.window(3, 5, 7) if inputs == 3 else s.window(1, 1, 3, 3, 3, 5)
    return f"conv2d:{s.image()},ci={inputs},co={s.channels()},{window},{s.epilogue()},{s.layout()}"


def _other_convolution(s: _Sizes) -> str:
    groups, options = s.pick(2, 4, 8, 32), f"{s.epilogue()},{s.layout()}"
    channels = f"ci={s.channels()},co={s.channels()}"
    return s.pick(
        f"conv1d:n={s.batch},w={s.like(50, 100, 199, 400, 1500)},{channels},{s.window(2, 3, 3, 5, 9)},{options}",
        f"conv2d:{s.image()},ci={s.channels(groups)},co={s.channels(groups)},{s.window(1, 3)},"
        f"groups={groups},{options}",
        f"conv2d:{s.image()},{channels},kernel=3,padding=2,dilation=2,{options}",
        f"conv3d:{s.image()},d={s.like(4, 8, 16)},{channels},{s.window(1, 3, 3)},{options}",
        f"capsule_conv2d:{s.image()},ci={s.like(8, 16, 32)},co={s.like(8, 16, 32)},{s.window(3)}",
    )


def _depthwise(s: _Sizes) -> str:
    return f"depthwise_conv2d:{s.image()},c={s.channels()},{s.window(3, 3, 5, 7)},{s.layout()}"


def _transposed_convolution(s: _Sizes) -> str:
    window = s.pick("kernel=4,padding=1", "kernel=4,padding=1", "kernel=2", "kernel=3,padding=1,output_padding=1")
    return f"conv_transpose2d:{s.image()},ci={s.channels()},co={s.channels()},stride=2,{window},{s.layout()}"


def _pooling(s: _Sizes) -> str:
    window = s.pick("kernel=2,stride=2", "kernel=3,stride=2,padding=1", "kernel=3,stride=1,padding=1")
    return f"{s.pick('max', 'avg')}_pool2d:{s.image()},c={s.channels()},{window}"


def _softmax(s: _Sizes) -> str:
    tokens = s.like(*_TOKENS[2:])
    return s.pick(f"softmax:{s.rows()}", f"softmax:b={s.like(4, 8, 12, 16) * s.batch},m={tokens},n={tokens}")


def _normalisation(s: _Sizes) -> str:
    groups = s.pick(4, 8, 32)
    return s.pick(
        f"layer_norm:{s.rows()},residual={s.pick(0, 1)}",
        f"layer_norm:{s.rows()},residual={s.pick(0, 1)}",
        f"rms_norm:{s.rows()}",
        f"group_norm:{s.image()},c={s.channels(groups)},groups={groups},{s.activation()}",
    )


def _reduction(s: _Sizes) -> str:
    return f"{s.pick('row_sum:', 'column_sum:', 'norm:', f'matrix_norms:b={s.pick(2, 3, 8)},')}{s.rows()}"


def _attention(s: _Sizes) -> str:
    heads = s.like(2, 4, 6, 8, 12, 16) * s.batch
    sizes = f"seq={s.like(*_TOKENS[2:])},dim={s.like(32, 40, 64, 80, 128)}"
    return s.pick(
        *[f"attention:b={heads},{sizes},causal={n}" for n in (0, 0, 1)], f"head_scores:b=1,heads={heads},{sizes}"
    )


def _elementwise(s: _Sizes) -> str:
    return s.pick(f"gated:{s.rows()},{s.activation()}", f"transpose:b={s.pick(1, 2, 8)},{s.rows()}")


def _narrow(s: _Sizes) -> str:
    make = s.pick(
        *[_product, _linear, _convolution] * 3, _attention, _normalisation, _depthwise, _softmax, _elementwise
    )
    has_integers = make in (_product, _convolution)
    return f"{make(s)},dtype={s.pick('bfloat16', 'bfloat16', 'float16', 'int8' if has_integers else 'bfloat16')}"


def _quantised(s: _Sizes) -> str:
    sizes = (
        f"m={s.pick(1, s.like(2, 4, 8, 16), s.like(*_TOKENS)) * s.batch},n={s.like(*_WIDTHS)},k={s.channels(32) * 2}"
    )
    form = f"{s.pick('bits=8', 'bits=4,group=32')},dynamic={s.pick(0, 1)}"
    return f"quantized_linear:{sizes},{form},bias={s.pick(0, 1)},dtype={s.pick('float32', 'bfloat16')}"


def _for_tensor_cores(s: _Sizes) -> str:
    make = s.pick(
        *[_product, _linear, _linear, _convolution] * 3, _other_convolution, _transposed_convolution, _attention
    )
    integers = "int8" if make in (_product, _convolution) else "bfloat16"
    return f"{make(s)},dtype={s.pick('bfloat16', 'bfloat16', 'float16', 'tfloat32', integers)}"


def _for_winograd(s: _Sizes) -> str:
    groups, options = s.pick(*[1] * 7, 2), f"{s.epilogue()},channels_last={s.pick(0, 1)}"
    sizes = f"ci={s.channels(groups)},co={s.channels(groups)},groups={groups}"
    kernel = s.pick(*[3] * 9, 5)
    window = f"kernel={kernel},padding={s.pick(kernel // 2, kernel // 2, kernel // 2, 0)}"
    image = s.pick(
        *[f"conv2d:{s.image()}"] * 10, f"conv1d:n=1,w={s.like(100, 400, 1500)}", f"conv3d:{s.image()},d={s.like(4, 8)}"
    )
    return f"{image},{sizes},{window},{options}"


def _with_a_stride(s: _Sizes) -> str:
    """Convolutions and transposed ones that Winograd or col2im applies to."""
    sizes = f"ci={s.channels()},co={s.channels()},stride=2,channels_last={s.pick(0, 1)}"
    spread = "kernel=3,padding=1,output_padding=1", "kernel=5,padding=2,output_padding=1"
    return s.pick(
        *[f"conv2d:{s.image()},{sizes},kernel={s.pick(3, 3, 3, 4)},padding=1,{s.epilogue()}"] * 2,
        f"conv1d:n={s.pick(1, 1, 4)},w={s.like(200, 800, 3000)},{sizes},kernel={s.pick(3, 3, 4, 5)},{s.epilogue()}",
        f"conv_transpose2d:{s.image()},{sizes},kernel=4,padding=1",
        f"conv_transpose2d:{s.image()},{sizes},{s.pick(spread[0], *spread)}",
    )


def _for_blocks(s: _Sizes) -> str:
    sizes = f"seq={s.like(8, 16, 32, 50, 77, 196, 256, 384, 512, 1024, 1536)},dim={s.like(32, 40, 64, 80, 128)}"
    keys = s.pick("causal=0", "causal=1", f"keys={s.like(*_TOKENS[2:])}")
    return f"attention:b={s.like(1, 2, 4, 6, 8, 12, 16)},{sizes},{keys},dtype={s.pick(*['float32'] * 5, 'bfloat16')}"


class Family(NamedTuple):
    make: Callable[[_Sizes], str]
    share: int  # how many of them to train on


FAMILIES = {
    "product": Family(_product, 44),
    "linear": Family(_linear, 44),
    "convolution": Family(_convolution, 64),
    "other convolution": Family(_other_convolution, 28),
    "depthwise": Family(_depthwise, 24),
    "transposed convolution": Family(_transposed_convolution, 16),
    "pooling": Family(_pooling, 12),
    "softmax": Family(_softmax, 16),
    "normalisation": Family(_normalisation, 24),
    "reduction": Family(_reduction, 16),
    "attention": Family(_attention, 20),
    "elementwise": Family(_elementwise, 12),
}
NARROW_FAMILIES = {"narrow": Family(_narrow, 80), "quantised": Family(_quantised, 80)}
REWRITE_FAMILIES = {
    "winograd": Family(_for_winograd, 110),
    "blocked attention": Family(_for_blocks, 60),
    "strides": Family(_with_a_stride, 100),
}
CPU_FAMILIES = FAMILIES | NARROW_FAMILIES | REWRITE_FAMILIES
TENSOR_CORE_FAMILIES = {"tensor cores": Family(_for_tensor_cores, 400)}


def sizes_of(spec: str) -> tuple[int, ...]:
    """A spec's sizes, sorted and without its batch or fusion.

    Workloads with equal sizes are too alike to train on one and evaluate on the other.
    """
    _, given = parameters_of(spec)
    sizes = [int(given[key]) for key in _SIZE_KEYS if key in given and not (key == "n" and "w" in given)]
    return tuple(sorted(size for size in sizes if size > 1))


class Generator:
    """No two of its workloads have the same sizes, and none has those of a spec in `reported`."""

    def __init__(self, seed: int, reported: Iterable[str], scale: Scale) -> None:
        self.sampler, self._scale = Sampler(seed), scale
        self._taken = {*map(sizes_of, reported), *(tuple(sorted(n for n in sizes if n > 1)) for sizes in RESERVED)}

    def draw(self, family: str) -> str:
        while True:
            spec = (CPU_FAMILIES | TENSOR_CORE_FAMILIES)[family].make(_Sizes(self.sampler, self._scale.batches))
            try:
                workload = parse_spec(spec)
            except Error:
                continue  # A window larger than its image, say.
            nbytes = sum(buffer.nbytes for buffer in workload.inputs + workload.outputs)
            fits = _LEAST_POINTS <= workload.points <= self._scale.most_points and nbytes <= self._scale.most_bytes
            if fits and sizes_of(spec) not in self._taken:
                self._taken.add(sizes_of(spec))
                return workload.name
