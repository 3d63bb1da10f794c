"""The GPU rule for products of narrow types: tiles of blocks and warps, computed by tensor cores."""

import functools
import math
from collections.abc import Mapping, Sequence
from math import log2

from rlsched.ir.expr import Load
from rlsched.schedule import Schedule, annotate, fuse, reorder, split, tensorize, unroll, vectorize
from rlsched.space import facts
from rlsched.space.decisions import Chooser, Topic, nearest
from rlsched.space.facts import Axis, Block, Cut, Instruction, Jobs, Order, Steps, Tile
from rlsched.space.rules.cuda_binding import fuse_and_bind, is_untouched, powers_of_two
from rlsched.space.rules.cuda_operands import repack, stage_operands, tile_bytes
from rlsched.space.rules.cuda_products import Product, ends_in_zeros, products_of
from rlsched.targets import CudaTarget
from rlsched.targets.cuda import REGISTER_FILE

_MOST_HELD = 128  # accumulators of a thread
_OTHER_REGISTERS = 40
_MOST_TAPS = 9  # that one fetch covers
_MOST_BATCHED = 32  # registers for the first operands of the wgmma's that run at once
_MOST_UNROLLED = 320  # products in a loop's body
_GROUP = 8  # rows of blocks that run together, and so share their columns in the L2 cache


def tile_for_tensor_cores(schedule: Schedule, stage: str, choose: Chooser) -> Schedule:
    nest, target = schedule.nests[stage], choose.target
    assert isinstance(target, CudaTarget)
    if not (is_untouched(nest) and (product := _chosen(products_of(nest.stage, target), choose))):
        return schedule
    held, warps = _warp_tiles(product, choose, target)
    block = product.core.threads, math.prod(warps)
    sides, tile = (product.rows, product.columns), dict[str, int]()
    for side, own, count in zip(sides, held, warps, strict=True):
        tile |= _box(product, side, own * count, choose)
    schedule, sources = repack(schedule, product, tile, choose)
    before, window, chunk = _chunk(product, tile, choose, target)

    blocks = [f"{axis.name}.0" if axis.name in tile else axis.name for axis in product.work.axes]
    for axis, size in tile.items():
        schedule = split(schedule, stage, axis, (None, size))
    depth, chunked = product.depth, product.chunked
    if chunked == depth:
        schedule = split(schedule, stage, depth, (None, chunk // product.core.depth, product.core.depth))
        fetched, steps = [*before, f"{depth}.0"], [*window, f"{depth}.1", f"{depth}.2"]
    else:
        schedule = split(schedule, stage, chunked, (None, chunk))
        if product.sizes[depth] % product.core.depth:  # It takes both halves of a group's bytes to fill an instruction.
            group = [*window, depth]
            schedule = fuse(reorder(schedule, stage, [f"{chunked}.0", f"{chunked}.1", *group]), stage, group)
            window, depth = [], "_".join(group)
        schedule = split(schedule, stage, depth, (None, product.core.depth))
        fetched, steps = [f"{chunked}.0"], [f"{chunked}.1", *window, f"{depth}.0", f"{depth}.1"]
    inner = [[f"{axis}.1" for axis in side] for side in sides]
    schedule = fuse(reorder(schedule, stage, [*blocks, *fetched, *steps, *inner[0], *inner[1]]), stage, fetched)
    names, loop = ["_".join(own) for own in inner], "_".join(fetched)
    for parts, name, size in zip(inner, names, held, strict=True):
        schedule = split(fuse(schedule, stage, parts), stage, name, (None, size))
    shared, (rows, columns) = [f"{name}.0" for name in names], [f"{name}.1" for name in names]
    schedule, blocks = _grouped(
        reorder(schedule, stage, [*shared, loop, *steps, rows, columns]), product, blocks, choose
    )
    schedule = fuse_and_bind(fuse_and_bind(schedule, stage, blocks, "block.x"), stage, shared, "thread.y")
    schedule = vectorize(unroll(_unrolled(schedule, product, steps, held), stage, rows), stage, columns)
    schedule = stage_operands(
        tensorize(schedule, stage, product.core.name), product, sources, loop, tile, block, choose
    )

    output = product.work.outputs[0]
    widths = [
        n for n in (2, 4, 8) if held[1] % (4 * n) == 0 and n * output.itemsize <= 16 and output.shape[-1] % n == 0
    ]
    widths = widths if widths and product.columns[-1] == product.work.axes[-1].name else [2]
    default = nearest(widths, 8 // output.itemsize)
    if (width := choose(Topic.VECTOR_WIDTH, stage, "write_width", widths, default, 2, facts.cuts(held[1]))) > 2:
        schedule = annotate(schedule, stage, columns, "write_width", width)
    wanted = _accumulators(product, held) + _OTHER_REGISTERS + 16
    fitting = min(REGISTER_FILE // (math.prod(block) * wanted), 4)
    if (resident := choose(Topic.RESIDENT, stage, "resident", sorted({1, max(1, fitting)}), 1, 1)) > 1:
        schedule = annotate(schedule, stage, "_".join(blocks), "resident", resident)
    return schedule


def _chosen(products: Mapping[str, Sequence[Product]], choose: Chooser) -> Product | None:
    if not products:
        return None
    first = next(iter(products.values()))[0]
    stage, lengths = first.work.name, [first.length(side) for side in (first.rows, first.columns)]
    is_large = "wgmma" in products and first.work.points >= 1 << 29 and min(lengths) >= 64
    default = "wgmma" if is_large else "mma" if first.sizes[first.depth] > 2 and max(lengths) >= 8 else "none"
    describe = functools.partial(_describe_family, products)
    if (
        family := choose(Topic.INSTRUCTION, stage, "instruction", ("none", *products), default, "none", describe)
    ) == "none":
        return None
    ways = {int(own.is_swapped): own for own in products[family]}
    # Few rows fit better across the columns, of which an instruction takes as few as eight.
    default_way = int(0 not in ways or (1 in ways and ways[0].length(ways[0].rows) <= ways[0].core.rows // 2))
    return ways[
        choose(
            Topic.VECTOR_AXIS, stage, "swapped", list(ways), default_way, None, functools.partial(_describe_way, ways)
        )
    ]


def _describe_family(products: Mapping[str, Sequence[Product]], family: str) -> tuple[Instruction]:
    if family == "none":
        return (Instruction(),)
    own = max(products[family], key=_fill)
    return (Instruction(1, log2(own.core.rows) / 3, own.core.is_asynchronous, 3 * _fill(own) - 2, own.is_swapped),)


def _fill(product: Product) -> float:
    """The share of the smallest tiles' products that are wanted."""
    lengths = product.length(product.rows), product.length(product.columns), product.sizes[product.depth]
    units = product.core.rows, 8, product.core.depth
    return math.prod(length / (length + -length % unit) for length, unit in zip(lengths, units, strict=True))


def _describe_way(ways: Mapping[int, Product], way: int) -> tuple[Axis, Instruction]:
    own = ways[way]
    is_computed = [not isinstance(operand, Load) for operand in own.operands]
    instruction = Instruction(1, log2(own.length(own.rows)) / 5, is_computed[0], 3 * _fill(own) - 2, is_computed[1])
    return _axis(own, own.columns[-1]), instruction


def _axis(product: Product, axis: str) -> Axis:
    return facts.axis(product.work, axis, product.sizes[axis], frozenset(), 8)


def _accumulators(product: Product, held: Sequence[int]) -> int:
    """Of a thread. The terms of a group are added apart."""
    return math.prod(held) // product.core.threads * (2 if product.work.group else 1)


def _warp_tiles(product: Product, choose: Chooser, target: CudaTarget) -> tuple[list[int], list[int]]:
    """Down the rows and across the columns: the size of a warp's tile, and the warps in a block."""
    core, stage, sides = product.core, product.work.name, (product.rows, product.columns)
    lengths = [product.length(side) for side in sides]
    # The default tile grows with the output, for as long as there is a block for every multiprocessor.
    area = min(128 * 256 if core.is_asynchronous else 128 * 128, product.work.outputs[0].size / target.multiprocessors)
    down = min(128, lengths[0], max(math.sqrt(area), area / lengths[1]))
    wanted = [down, min(lengths[1], area / down)]
    sizes = (
        [(64, 128), (8, 16, 32, 48, 64, 96, 128, 192, 256)]
        if core.is_asynchronous
        else [(16, 32, 64), (8, 16, 32, 48, 64, 128)]
    )
    held: list[int] = []
    warps: list[int] = []
    for n, name in enumerate(("rows", "columns")):
        options = [size for size in sizes[n] if size == sizes[n][0] or size < 2 * lengths[n]]
        options = [size for size in options if size & size - 1 == 0 or len(sides[n]) == 1]
        options = [size for size in options if not n or _accumulators(product, [held[0], size]) <= _MOST_HELD]
        size = (64, wanted[1])[n] if core.is_asynchronous else wanted[n] / 2
        default = nearest([own for own in options if own & own - 1 == 0], size)
        describe = functools.partial(_describe_tile, product, target, tuple(held), ())
        held.append(choose(Topic.REGISTER_TILE, stage, f"warp.{name}", options, default, options[0], describe))
    registers = _accumulators(product, held) + _OTHER_REGISTERS
    for n, name in enumerate(("rows", "columns")):
        most = min(512, target.max_threads, REGISTER_FILE // registers) // (core.threads * math.prod(warps))
        most = 1 if core.is_asynchronous and held[n] == 8 else most  # Their swizzled rows could not be cut so narrow.
        options = powers_of_two(max(1, most), -(-lengths[n] // held[n]))
        describe = functools.partial(_describe_tile, product, target, tuple(held), tuple(warps))
        default = nearest(options, wanted[n] / held[n])
        warps.append(choose(Topic.THREADS, stage, f"warps.{name}", options, default, 1, describe))
    return held, warps


def _describe_tile(
    product: Product, target: CudaTarget, held: tuple[int, ...], warps: tuple[int, ...], size: int
) -> tuple[Cut, Tile, Jobs]:
    """The block so far, with `size` as its next figure."""
    side, core = (len(held) + len(warps)) % 2, product.core
    figures = [*held, *warps, size]
    rows, columns, down, across = figures + [16, 1, 1][len(figures) - 1 :]
    tile = [rows * down, columns * across]
    lengths = [product.length(product.rows), product.length(product.columns)]
    batch = product.work.outputs[0].size // math.prod(lengths)
    blocks = batch * math.prod(-(-length // own) for length, own in zip(lengths, tile, strict=True))
    count = _accumulators(product, (rows, columns))
    reuse = [log2(a * b / (a + b)) / 3 - 1 for a, b in ((rows, columns), tile)]
    own = Tile(
        accumulators=log2(count) / 4,
        pressure=count / _MOST_HELD,
        spills=0,
        operations=log2(math.prod(tile)) / 4 - 3,
        vectors=log2(lengths[1 - side]) / 5,
        loads=reuse[0],
        broadcasts=reuse[1],
        strided=0,
        fill=0,
        vector_reduces=0,
        scatters=product.is_swapped,
        vector_is_constant=side,
        vector_in_window=len((product.rows, product.columns)[side]) > 1,
        expansions=not isinstance(product.operands[side], Load),
        products=core.is_asynchronous,
    )
    return (
        facts.cut(lengths[side], tile[side]),
        own,
        facts.jobs(blocks, product.work.points, target, core.threads * down * across),
    )


def _box(product: Product, axes: tuple[str, ...], points: int, choose: Chooser) -> dict[str, int]:
    """A block's extent along each axis of one side, such as an image's. Together they make `points`."""
    sizes, box = product.sizes, {}
    for n in range(len(axes) - 1, 0, -1):
        options = powers_of_two(points, sizes[axes[n]])

        def covered(
            size: int, length: int = sizes[axes[n]], rest: int = product.length(axes[:n]), points: int = points
        ) -> float:
            """Short runs count for more, as their halo is larger."""
            return (length + -length % size) * (rest + -rest % (points // size)) * (1 + 1 / min(size, 16))

        describe = functools.partial(_describe_box, product, axes[n], product.length(axes[:n]), points)
        box[axes[n]] = choose(
            Topic.CACHE_TILE, product.work.name, f"box.{axes[n]}", options, min(options, key=covered), None, describe
        )
        points //= box[axes[n]]
    return {axes[0]: points, **dict(reversed(box.items()))}


def _describe_box(product: Product, axis: str, rest: int, points: int, size: int) -> tuple[Cut, Axis, Order]:
    left = points // size
    return (
        facts.cut(product.sizes[axis], size),
        _axis(product, axis),
        Order(0, 0, log2(left) / 3, facts.cut(rest, left).waste, 0),
    )


def _chunk(
    product: Product, tile: Mapping[str, int], choose: Chooser, target: CudaTarget
) -> tuple[list[str], list[str], int]:
    """The window's axes that go outside a fetch and those inside it, and the steps of the chunked axis in each."""
    stage, core, sizes, window = product.work.name, product.core, product.sizes, list(product.window)
    length, room = sizes[product.chunked], target.max_shared_bytes

    def nbytes(outside: int, chunk: int) -> int:
        whole = {axis: sizes[axis] for axis in (*window[outside:], product.depth)}
        return tile_bytes(product, {**tile, **whole, product.chunked: chunk})

    if product.work.group:
        chunks, cuts, best = powers_of_two(8, length), [0], 4
    else:
        chunks, best = powers_of_two(16 * core.depth, length, core.depth), 4 * core.depth
        if not all(ends_in_zeros(product, side) for side in (0, 1)):
            chunks = [own for own in chunks if length % own == 0] or chunks[:1]
        cuts = [n for n in range(len(window) + 1) if product.length(product.window[n:]) <= _MOST_TAPS]
        cuts = [n for n in cuts if n == len(window) or (sizes[window[n]] > 1 and nbytes(n, chunks[0]) <= room)]
    default = next((n for n in cuts if 3 * nbytes(n, nearest(chunks, best // 2)) <= room), cuts[-1])
    describe = functools.partial(
        _describe_fetch, product, room, {n: (n, nearest(chunks, best), nbytes(n, nearest(chunks, best))) for n in cuts}
    )
    outside = choose(Topic.LOCATION, stage, "taps_outside", cuts, default, cuts[-1], describe)
    chunks = [own for own in chunks if own == chunks[0] or nbytes(outside, own) <= room]
    default = max(own for own in chunks if own == chunks[0] or (own <= best and 3 * nbytes(outside, own) <= room))
    describe = functools.partial(
        _describe_fetch, product, room, {own: (outside, own, nbytes(outside, own)) for own in chunks}
    )
    chunk = choose(Topic.REDUCTION_TILE, stage, f"chunk.{product.chunked}", chunks, default, chunks[0], describe)
    return window[:outside], window[outside:], chunk


def _describe_fetch(
    product: Product, room: int, fetches: Mapping[int, tuple[int, int, int]], option: int
) -> tuple[Cut, Block, Steps]:
    outside, chunk, nbytes = fetches[option]
    length, taps = product.sizes[product.chunked], product.length(product.window[outside:])
    trips = -(-length // chunk) * product.length(product.window[:outside])
    block = Block(0, 0, 0, 0, 0, facts.over(nbytes, room), min(8, room // max(1, nbytes)) / 4, 0, 0, 0)
    return (
        facts.cut(length, chunk),
        block,
        Steps(0, log2(taps) / 2, log2(trips) / 3, 0, log2(chunk / product.core.depth) / 2, 0),
    )


def _grouped(schedule: Schedule, product: Product, blocks: list[str], choose: Chooser) -> tuple[Schedule, list[str]]:
    """Offer to go through the blocks a few rows at a time, where a wave of them would otherwise span few rows."""
    stage = product.work.name
    *_, down, across = "", *blocks
    extents = {loop.name: loop.extent for loop in schedule.nests[stage].loops}
    if extents.get(down, 1) % _GROUP or extents[across] <= 2 * _GROUP:
        return schedule, blocks
    describe = functools.partial(_describe_group, extents[across])
    if not choose(Topic.PARALLEL, stage, "group_blocks", (0, 1), 1, 0, describe):
        return schedule, blocks
    order = [f"{down}.0", across, f"{down}.1"]
    return reorder(split(schedule, stage, down, (None, _GROUP)), stage, order), [*blocks[:-2], *order]


def _describe_group(count: int, is_grouped: int) -> tuple[Order]:
    return (Order(is_grouped, 1, log2(count) / 3, 0, 0),)


def _unrolled(schedule: Schedule, product: Product, steps: Sequence[str], held: Sequence[int]) -> Schedule:
    """The loops of one fetch. wgmma runs those that are unrolled in full as one batch, and waits between batches."""
    stage, core = product.work.name, product.core
    extents = {loop.name: loop.extent for loop in schedule.nests[stage].loops}
    products = held[0] // core.rows * (1 if core.is_asynchronous else held[1] // 8)
    schedule, is_whole = unroll(schedule, stage, steps[-1]), True
    for name in reversed(steps[:-1]):
        room = _MOST_UNROLLED // products
        products *= extents[name]
        is_whole &= 4 * products <= _MOST_BATCHED if core.is_asynchronous else products <= _MOST_UNROLLED
        is_whole &= not (product.work.group and name == steps[0])
        if is_whole or (room > 1 and extents[name] > 1):
            schedule = unroll(schedule, stage, name, None if is_whole else min(room, extents[name]))
    return schedule
