"""Random programs of views, writes in place and layers, compiled and compared with eager."""

import argparse
import random

import torch
import torch.nn.functional as F

from rlsched.graph.backend import finish_compiling
from tests.graph.common import check


def _step(draw, pool):
    """A function of the tensors so far, which may not apply to them."""
    a, b = (len(pool) - 1 if draw.random() < 0.65 else draw.randrange(len(pool)) for _ in range(2))
    b = b if b != a else draw.randrange(len(pool))
    shape, rank = pool[a].shape, pool[a].dim()
    dim, order, size = draw.randrange(rank), draw.sample(range(rank), rank), draw.choice([1, 1, 3])
    start, stride, channels = draw.randrange(2), draw.choice([1, 1, 2]), shape[min(1, rank - 1)]
    groups = draw.choice([1, 1, channels])
    taps = torch.nn.Parameter(torch.randn(channels if groups > 1 else 4, channels // groups, *[size] * (rank - 2)) / 3)
    rows, per_channel = torch.nn.Parameter(torch.randn(6, shape[-1]) / 3), torch.nn.Parameter(torch.rand(channels) + 1)
    places = torch.randperm(shape[dim])[:3]
    convolve = {3: F.conv1d, 4: F.conv2d}.get(rank, F.conv2d)
    steps = [
        *[lambda t: convolve(t[a], taps, None, stride, start, 1, groups)] * 4,
        lambda t: F.conv_transpose2d(t[a], taps.transpose(0, 1), stride=stride),
        lambda t: F.linear(t[a], rows, rows[:, 0]),
        lambda t: t[a] @ rows.t(),
        lambda t: t[a] @ t[b].transpose(-1, -2) / 4,
        lambda t: F.scaled_dot_product_attention(t[a], t[b], t[b]),
        lambda t: F.batch_norm(t[a], per_channel, per_channel, per_channel),
        lambda t: F.layer_norm(t[a], shape[-1:], None, rows[0], eps=0.1),
        lambda t: F.group_norm(t[a], 2, per_channel, per_channel, eps=0.1),
        lambda t: F.max_pool2d(t[a], 3, stride, 1),
        lambda t: F.interpolate(t[a], scale_factor=2),
        lambda t: F.pad(t[a], (1, start)),
        lambda t: t[a].softmax(dim),
        lambda t: t[a].mean(dim, keepdim=bool(start)),
        lambda t: t[a].cumsum(dim),
        lambda t: t[a].sort(dim).values,
        lambda t: F.interpolate(t[a], scale_factor=1.5, mode="bilinear"),
        lambda t: t[a].index_select(dim, places),
        lambda t: t[a].index_add(dim, places, t[b].index_select(dim, places.flip(0))),
        lambda t: t[a].index_copy_(dim, places, t[b].index_select(dim, places.flip(0)).tanh()),
        lambda t: t[a].select(dim, start).copy_(t[b].select(dim, 0).cos()),
        lambda t: t[a].permute(order),
        lambda t: t[a].narrow(dim, start, shape[dim] - 1),
        lambda t: t[a][..., start::2],
        lambda t: t[a].select(dim, start),
        lambda t: t[a].chunk(2, dim)[start],
        lambda t: t[a].flatten(dim),
        lambda t: t[a].reshape(shape[-1], -1),
        lambda t: t[a].unsqueeze(dim).expand(*shape[:dim], 2, *shape[dim:]),
        lambda t: t[a].contiguous(),
        lambda t: t[a].contiguous(memory_format=torch.channels_last),
        lambda t: torch.cat([t[a], t[b]], dim),
        lambda t: t[a] + t[b],
        lambda t: t[a] * t[b].tanh(),
        lambda t: torch.where(torch.arange(shape[-1]) > 1, t[a], 0.5),
        lambda t: F.gelu(t[a]),
        lambda t: t[a].relu_(),
        lambda t: t[a].add_(t[b].sigmoid()),
        lambda t: t[a].mul_(0.5),
    ]
    return draw.choice(steps)


def program(seed, varies=False):
    draw, steps = random.Random(seed), []
    torch.manual_seed(seed)
    shape = [draw.choice([1, 2]), draw.choice([2, 4]), *(draw.choice([4, 5, 6]) for _ in range(draw.choice([1, 2, 2])))]
    pool = [torch.randn(shape), torch.randn(shape[::-1]).permute(*range(len(shape))[::-1])]
    strides = [x.stride() for x in pool]
    while len(steps) < 10:
        try:
            with torch.no_grad():
                result = (step := _step(draw, pool))(pool)
        except (RuntimeError, ValueError, IndexError):
            continue
        if 1 < result.numel() < 4000 and result.dim() < 6:
            steps.append(step)
            pool.append(result)
    kept = draw.randrange(len(pool))

    def function(*inputs):
        tensors = list(inputs)
        for step in steps:
            tensors.append(step(tensors))
        return tensors[-1], tensors[kept]

    def resized(last):
        """With another size of one dimension, if the program takes that."""
        sizes = [*shape[:2], last, *shape[3:]]
        inputs = [torch.randn(sizes), torch.randn(sizes[::-1]).permute(*range(len(sizes))[::-1])]
        try:
            with torch.no_grad():
                function(*[x.clone() for x in inputs])
        except (RuntimeError, ValueError, IndexError):
            return resized(shape[2])
        for x in inputs:
            torch._dynamo.maybe_mark_dynamic(x, 2)
        return inputs

    if varies:
        return function, lambda: resized(int(torch.randint(4, 20, ())))
    return function, lambda: [torch.empty_strided(shape, own).normal_() for own in strides]


def check_program(seed, varies=False):
    torch.compiler.reset()
    try:
        check(*program(seed, varies), calls=2 + 2 * varies)
        finish_compiling()
    except UserWarning as warning:
        if "writes through a view from expand" not in str(warning):  # Such a graph is left to PyTorch.
            raise


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300)
    for number in range(parser.parse_args().count):
        print(number, end=" ", flush=True)
        check_program(number, varies=number % 3 == 2)
