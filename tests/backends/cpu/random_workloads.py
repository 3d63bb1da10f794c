"""Small random workloads with awkward sizes and indices, each with inputs that suit it."""

import contextlib
import math
import re

import numpy as np

from rlsched.errors import Error
from rlsched.ir.expr import ZERO, call, cast, lookup, select
from rlsched.ir.sizes import varying
from rlsched.ir.workload import GeneratedGraph
from rlsched.workloads.operators import MAY_VARY
from rlsched.workloads.specs import parse_spec
from tests.backends.cpu.harness import random_inputs, random_sizes

_SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 9, 12, 13, 16, 17, 23, 31, 32, 33, 48, 64, 67)
_CONVOLUTION = "ci={c},co={d},kernel={r},stride={s},padding={p},channels_last={flag}"
_SPECS = (
    "matmul:m={m},n={n},k={k}",
    "matmul:m={m},n={n},k={long}",
    "batch_matmul:b=1,m={large},n={larger},k={large},transposed={flag}",
    "linear:m={m},n={larger},k={large},bias={flag}",
    "batch_matmul:b={s},m={m},n={n},k={k},transposed={flag}",
    "linear:m={m},n={n},k={k},bias={flag},activation=gelu",
    "linear_relu:m={m},n={n},k={k}",
    "row_sum:m={m},n={long}",
    "softmax:b={s},m={m},n={n}",
    "layer_norm:m={m},n={wide}",
    "rms_norm:m={m},n={n}",
    "norm:m={m},n={long}",
    "matrix_norms:b={r},m={m},n={n}",
    "attention:b={s},seq={m},dim={c},causal={flag}",
    "attention:b={s},seq={n},keys={k},dim={c},causal={flag}",
    "conv2d:n={s},h={side},w={m},ci={deep},co={deep},kernel=3,padding={p},bias={flag},channels_last={dynamic}",
    "conv1d:n=1,w={large},ci=12,co={deep},kernel={odd},padding={p},channels_last={flag}",
    "head_scores:b={s},seq={m},heads={r},dim={k}",
    "conv1d:n={s},w={n},dilation={r}," + _CONVOLUTION,
    "conv2d:n=1,h={h},w={n},bias=1,activation=relu," + _CONVOLUTION,
    "conv2d:n={s},h={h},w={h},groups=2,residual=1,scale_shift=1," + _CONVOLUTION,
    "conv3d:n=1,d={r},h={h},w={h}," + _CONVOLUTION,
    "conv_transpose2d:n=1,h={h},w={h}," + _CONVOLUTION,
    "depthwise_conv2d:n=1,h={h},w={n},c={c},kernel={r},stride={s},padding={p},channels_last={flag}",
    "capsule_conv2d:n=1,h={h},w={h},ci={r},co={d},kernel={r},padding={p},capsule=2",
    "max_pool2d:n=1,h={h},w={n},c={c},kernel={r},stride={s},padding={p}",
    "avg_pool2d:n=1,h={h},w={n},c={c},kernel={r},stride={s},padding={p}",
)
_OF_INTEGERS = (
    *(spec for spec in _SPECS if "matmul" in spec or spec.startswith(("conv1d", "conv3d", "max_pool", "row_sum"))),
    "quantized_linear:m={m},n={n},k={k},dynamic={dynamic},bias={flag}",
    *("quantized_linear:m={m},n={n},k={groups},dynamic={dynamic},group=16,bits=" + bits for bits in "4448"),
)


def random_workload(rng):
    """(workload, inputs)."""
    if rng.random() < 0.35:
        workload = _library_workload(rng)
        return workload, random_inputs(workload, rng.getrandbits(32))
    # A comparison or an argmax would magnify rounding errors, so those graphs get small whole numbers.
    exact = rng.random() < 0.7
    workload = _stencils(rng) if rng.random() < 0.2 else _GraphMaker(rng, exact).workload()
    generator = np.random.default_rng(rng.getrandbits(32))
    fixed = workload.at(random_sizes(workload, generator))
    if not exact:
        return workload, [np.asarray(generator.uniform(-1, 1, b.shape), np.float32) for b in fixed.inputs]
    inputs = [np.asarray(generator.integers(-3, 4, b.shape), np.float32) for b in fixed.inputs]
    if rng.random() < 0.15:
        array = rng.choice(inputs)
        array.flat[rng.randrange(array.size)] = np.nan
    return workload, inputs


def with_ranges(spec, rng):
    """Some of its sizes become the high ends of ranges, where it can still be written so."""
    for key, size in re.findall(r"(\w+)=(\d+)", spec):
        if key in MAY_VARY and rng.random() < 0.7:
            least = rng.choice([1, 1, rng.randint(1, int(size))])
            with contextlib.suppress(Error):
                parse_spec(wider := re.sub(rf"\b{key}=", f"{key}={least}..", spec))
                spec = wider
    return spec


def _library_workload(rng):
    while True:
        sizes = {name: rng.choice(_SIZES) for name in "mnk"}
        sizes |= {name: rng.choice((1, 2, 3, 4, 6, 17)) for name in "cd"}
        sizes |= {"h": rng.randint(1, 7), "r": rng.randint(1, 3), "s": rng.randint(1, 2), "p": rng.randint(0, 1)}
        sizes |= {"flag": rng.randint(0, 1), "wide": rng.randint(5, 70), "long": rng.choice((97, 128, 1009, 8209))}
        sizes |= {"large": rng.randint(90, 140), "larger": rng.choice((128, 131, 200, 257))}
        sizes |= {"side": rng.randint(3, 13), "deep": rng.randint(12, 20), "odd": rng.choice((3, 5))}
        try:
            spec, dtype = rng.choice(_SPECS), rng.choice(["float32"] * 6 + ["bfloat16", "float16"])
            if rng.random() < 0.25:
                spec, dtype = rng.choice(_OF_INTEGERS), rng.choice(["int8", "uint8"])
                dtype = rng.choice(["float32", "bfloat16"]) if "quantized" in spec else dtype
            spec = spec.format(**sizes, dynamic=rng.randint(0, 1), groups=16 * sizes["c"]) + f",dtype={dtype}"
            return parse_spec(with_ranges(spec, rng) if rng.random() < 0.35 else spec)
        except Error:
            continue  # The window was larger than the image, or the groups did not divide.


def _stencils(rng):
    """Stages that read several earlier ones at nearby points: small regions that overlap, and many consumers."""
    graph, shape = GeneratedGraph(), [rng.choice(_SIZES[3:-2]) for _ in range(rng.randint(1, 2))]
    shape = [varying(n, 1, size) if rng.random() < 0.3 else size for n, size in enumerate(shape)]
    tensors = [graph.input(shape)]

    def read(*axes):
        index = [axis + rng.randint(-2, 2) for axis in axes[: len(shape)]]
        dim = rng.randrange(len(shape))
        index[dim] = rng.choice([index[dim]] * 6 + [shape[dim] - index[dim], index[dim] * 2]) + sum(axes[len(shape) :])
        return rng.choice(tensors[-3:])[index[::-1] if rng.random() < 0.1 else index]

    for _ in range(rng.randint(3, 5)):
        if rng.random() < 0.3:
            tensors.append(graph.reduce(rng.choice(["sum", "max"]), shape, (3,), lambda *x: read(*x) - read(*x)))
        else:
            tensors.append(graph.compute(shape, lambda *x: read(*x) - read(*x) * 0.5 + 1.0))
    return graph.workload(tensors[-1])


class _GraphMaker:
    def __init__(self, rng, exact):
        self.rng, self.exact, self.graph = rng, exact, GeneratedGraph()
        self.sizes = [rng.choice(_SIZES) for _ in range(3)]  # Few, so that shapes often match.
        self.inputs = [self.graph.input(self.shape()) for _ in range(rng.randint(1, 3))]
        self.tensors, self.updated = [], []

    def shape(self, ranks=(0, 1, 1, 2, 2, 2, 2, 3), most=1500):
        while math.prod(shape := [self.rng.choice([*self.sizes, 3]) for _ in range(self.rng.choice(ranks))]) > most:
            pass
        return shape

    def workload(self):
        for _ in range(self.rng.choice((1, 2, 3, 4, 4, 5, 6))):
            self.tensors += self.stage()
        outputs = [self.tensors[-1], *(tensor for tensor in self.tensors[:-1] if self.rng.random() < 0.12)]
        outputs += [tensor for tensor in self.updated if tensor not in outputs]
        constants = [n for n in range(len(self.inputs)) if self.rng.random() < 0.25]
        return self.graph.workload(*outputs, constants=constants)

    def stage(self):
        rng, graph = self.rng, self.graph
        if self.exact and rng.random() < 0.12:
            return [self.scatter()]
        if self.tensors and rng.random() < 0.25:
            last = self.tensors[-1]
            # Element for element, so that it can be an epilogue, with or without the dimensions of size 1.
            kept = [dim for dim, size in enumerate(last.shape) if size > 1 or rng.random() < 0.5]

            def following(*axes):
                index = [axes[kept.index(dim)] if dim in kept else 0 for dim in range(len(last.shape))]
                return cast(last[index], "float32") + self.value(axes, 0, False)

            return [graph.compute([last.shape[dim] for dim in kept], following)]
        shape = self.shape()
        if self.exact and rng.random() < 0.08:
            dtype = rng.choice(["bool", "int32", "float64", "bfloat16", "float16", "int8", "uint8"])
            return [graph.compute(shape, lambda *axes: cast(self.value_of(*axes) > 0.0, dtype))]
        if rng.random() < 0.5:
            return [graph.compute(shape, self.value_of)]
        over = self.shape((1, 1, 2), 70)
        reducer = rng.choice(["sum", "sum", "max", "min", "argmax" if self.exact else "sum"])
        if reducer == "argmax":
            return graph.reduce_tuple(reducer, shape, over, lambda *axes: [self.value_of(*axes), axes[-1]])
        # Scaling keeps sums small enough to stay exact, or well conditioned.
        scale = 0.5 ** (math.prod(over).bit_length() // 2) if reducer == "sum" else 1.0
        return [graph.reduce(reducer, shape, over, lambda *axes: self.value_of(*axes) * scale)]

    def scatter(self):
        """Into a stage of its own, or in place. Along some dimensions, it looks up where to write."""
        rng, graph, shape = self.rng, self.graph, self.shape((1, 2, 2, 3))
        is_in_place, ordered = rng.random() < 0.4, self.shape((0, 1, 1, 2), 40)
        base = graph.input(shape) if is_in_place else graph.compute(shape, self.value_of)
        free = [dim for dim in range(len(shape)) if rng.random() < 0.6]
        starts = {dim: rng.randrange(shape[dim]) * (rng.random() < 0.3) for dim in free}

        def values(*axes):
            places = [
                axes[free.index(dim)] + starts[dim] if dim in free else self.looked_up(axes, size)
                for dim, size in enumerate(shape)
            ]
            return [self.value_of(*axes), rng.random() < 0.5 or self.value(axes, 0, False) > -1.0, *places]

        op = rng.choice(["set", "set", "add", "add", "min", "max"])
        result = graph.scatter(base, op, [shape[dim] - starts[dim] for dim in free], ordered, values)
        self.updated += [result] * is_in_place
        return result

    def looked_up(self, axes, size):
        """It is often out of range, and is then held at an end."""
        source = self.rng.choice(self.tensors[-2:] + self.inputs)
        number = cast(source[[self.index(axes, length, False) for length in source.shape]], "float32")
        number = select(call("abs", number) < 100.0, number * float(1 + size // 6), 0.0)
        return lookup(cast(number, "int64") + size // 2, size)

    def value_of(self, *axes):
        return self.value(axes, self.rng.randint(0, 2), True)

    def value(self, axes, depth, chained):
        rng = self.rng
        if depth == 0:
            source = rng.choice(self.tensors[-2:] if chained and self.tensors else self.tensors + self.inputs)
            return self.read(source, axes)
        a, b = self.value(axes, depth - 1, chained), self.value(axes, depth - 1, rng.random() < 0.4)
        kind = rng.choice(["add", "sub", "max", "min", "product", "constant", "position", "other"])
        if kind == "product":
            return a * self.read(rng.choice(self.inputs), axes)
        if kind == "constant":
            return a + rng.choice([1.0, *axes] if self.exact else [1.0])
        if kind == "position":
            return select(self.index(axes, 4) < rng.randint(1, 5), a, b + self.index(axes, 4) % 3)
        if kind == "other":
            return select(a < b, -a, b) if self.exact else call(rng.choice(["tanh", "erf"]), a) + b
        return call(kind, a, b)

    def read(self, source, axes):
        return cast(source[[self.index(axes, size) for size in source.shape]], "float32")

    def index(self, axes, size, may_look_up=True):
        rng = self.rng
        if self.exact and may_look_up and rng.random() < 0.06:
            return self.looked_up(axes, size) + rng.choice([0, 0, 0, 1, -2, *axes[:1]])
        if not axes:
            return ZERO + rng.randrange(size)
        fitting = [axis for axis in axes if axis.extent == size]
        a, b = rng.choice(fitting if fitting and rng.random() < 0.8 else axes), rng.choice(axes)
        if rng.random() < 0.55:
            return a
        n, shift = rng.randint(2, 5), rng.randint(-3, 3)
        forms = [
            size - 1 - a, a + shift, a * 2 + shift, a * n, a + b - 1, a - b, a // n, a % n, (a + shift) // n,
            (a + shift) % size, (a * n + b) % size, (a + b) // 2, ZERO + rng.randrange(size), shift - a * 2 + size,
            call("min", call("max", a + shift, 0), size - 1), a // n * n + b % n,
        ]  # fmt: skip
        return rng.choice(forms)
