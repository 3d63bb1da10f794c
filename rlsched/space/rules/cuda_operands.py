"""How tensor cores are fed: the layouts of their operands in global and in shared memory, and the copies between."""

import functools
import math
from collections.abc import Mapping, Sequence
from math import log2

from rlsched.ir.buffer import SHARED, Buffer
from rlsched.ir.dtypes import DTYPE_BYTES
from rlsched.schedule import Schedule, annotate, cache_read, compute_at, reorder, swizzle, transform_layout
from rlsched.schedule.access import Access
from rlsched.schedule.placement import why_not_swizzled
from rlsched.schedule.stages import copy_name
from rlsched.schedule.state import Nest
from rlsched.schedule.tensor_cores import descriptor
from rlsched.schedule.tile import storage_of
from rlsched.space import facts
from rlsched.space.decisions import Chooser, Topic
from rlsched.space.facts import Block, Copy, Order
from rlsched.space.postprocs.cuda_usage import vector_widths
from rlsched.space.rules.cuda_binding import is_untouched
from rlsched.space.rules.cuda_products import Product
from rlsched.space.rules.cuda_staging import MAX_PREFETCHED, deal
from rlsched.targets import CudaTarget

_DEPTHS = (2, 3, 4, 5, 7)  # of a pipeline
_SWIZZLED_ROW = 128  # bytes


def _depth_dim(product: Product, read: Access) -> int:
    return max(dim for dim, terms in enumerate(read.dims) if product.depth in dict(terms))


def _by_depth(product: Product, side: int, read: Access) -> list[int]:
    """The dimensions in the order that suits an instruction: the depth last, after those that its rows go through."""
    own, depth = (product.rows, product.columns)[side], _depth_dim(product, read)
    return sorted(range(len(read.dims)), key=lambda dim: (dim == depth, any(axis in own for axis, _ in read.dims[dim])))


def _stored_order(schedule: Schedule, buffer: Buffer) -> tuple[list[int], bool]:
    """A buffer's dimensions with the adjacent one last, and whether its rows start on 16 bytes."""
    source = schedule.flow.producer.get(buffer)
    stored = storage_of(schedule.nests[source.name], buffer) if source else buffer
    finest = sorted(
        [digit for digit in stored.layout if digit.block == 1], key=lambda digit: buffer.shape[digit.dim] > 1
    )
    row = stored.dims[finest[-1].dim] if stored.varies else finest[-2].stride if len(finest) > 1 else 16
    return [digit.dim for digit in finest], isinstance(row, int) and row * buffer.itemsize % 16 == 0


def _runs_across(product: Product, side: int, read: Access, dim: int, tile: Mapping[str, int]) -> bool:
    """Whether an instruction can load an operand whose rows run along this dimension, which is not the depth."""
    axis = (product.rows, product.columns)[side][-1]
    least = 16 if side and product.core.is_asynchronous else 8
    is_whole = read.plain_axis(dim) == axis and tile[axis] % least == 0
    return is_whole and DTYPE_BYTES[product.core.a] == 2 and product.element(side) is not None


def repack(
    schedule: Schedule, product: Product, tile: Mapping[str, int], choose: Chooser
) -> tuple[Schedule, dict[str, str]]:
    """Offer to store an operand anew, where 16-byte copies could not fetch it. Also returns what stands for each."""
    stage, names = product.work.name, {}
    for side, read in product.reads:
        name = names[read.buffer.name] = read.buffer.name
        (*_, last), is_aligned = _stored_order(schedule, read.buffer)
        suits = last == _depth_dim(product, read) or _runs_across(product, side, read, last, tile)
        source, is_constant = schedule.nests.get(name), name in schedule.constant_buffers()
        dtype, is_read_in_place = product.operands[side].dtype, bool(side) and product.core.is_asynchronous
        rounds = dtype == "tfloat32" and product.element(side) is not None and read.buffer.dtype == "float32"
        if suits and is_aligned and not rounds:
            continue
        # An operand that wgmma reads in place must be rounded by a copy. Any other can be in its registers.
        is_own = source is not None and _serves_only(schedule, source) and not (rounds and is_read_in_place)
        if suits and is_aligned and is_own:
            continue
        rereads = log2(product.work.points / read.buffer.size) / 5
        describe = functools.partial(_describe_copy, read, rereads, is_constant, is_own, suits + is_aligned / 2, side)
        is_needed = not (suits and is_aligned) or is_read_in_place
        default = int(is_constant or is_own or (is_needed and product.work.points > 1e8))
        if choose(Topic.LAYOUT, stage, f"repack.{name}", (0, 1), default, 0, describe):
            order = _stored_order(schedule, read.buffer)[0] if suits else _by_depth(product, side, read)
            if not is_own:
                names[name], schedule = (
                    copy_name(schedule, name),
                    cache_read(schedule, stage, name, dtype=dtype if rounds else None),
                )
            padding = -read.buffer.shape[order[-1]] % (16 // read.itemsize)
            schedule = transform_layout(schedule, names[name], [(dim, 1) for dim in order], padding)
    return schedule, names


def _serves_only(schedule: Schedule, nest: Nest) -> bool:
    """Whether it is an elementwise stage with one reader, such as padding, which may be stored in any layout."""
    stage = nest.stage
    is_plain = is_untouched(nest) and not (stage.reducer or stage.into or schedule.is_output(stage))
    return is_plain and len(schedule.flow.consumers[stage.name]) == 1


def _describe_copy(
    read: Access, rereads: float, is_constant: bool, is_own: bool, suits: float, side: int, is_made: int
) -> tuple[Copy]:
    size = log2(read.buffer.nbytes) / 5 - 4
    flags = {"is_constant": is_constant, "is_strided": 1 - suits, "is_in_lanes": side, "is_masked": is_own}
    return (Copy(is_made, 0, size, 0, rereads, suits_an_instruction=is_made, **flags),)


def tile_bytes(product: Product, counts: Mapping[str, int]) -> int:
    """About what one fetch puts in shared memory, when each axis takes `counts[axis]` values."""
    total = 0
    for side, read in product.reads:
        lengths = [1 + sum(abs(step) * (counts.get(axis, 1) - 1) for axis, step in terms) for terms in read.dims]
        is_padded = _slides(product, read)
        lengths[_depth_dim(product, read)] += is_padded * 16 // read.itemsize
        total += math.prod(lengths) * max(read.itemsize, DTYPE_BYTES[product.operands[side].dtype])
    return total


def _slides(product: Product, read: Access) -> bool:
    """Whether a window moves over it. Padded rows then give every tap a constant offset, which a swizzle would not."""
    return any(len(terms) > 1 and dict(terms).keys() & {*product.window} for terms in read.dims)


def stage_operands(
    schedule: Schedule,
    product: Product,
    sources: Mapping[str, str],
    loop: str,
    tile: Mapping[str, int],
    block: Sequence[int],
    choose: Chooser,
) -> Schedule:
    """Fetch each operand's tile into shared memory at `loop`, and offer to do that some iterations ahead."""
    stage, target, used, staged, is_plain = product.work.name, choose.target, 0, 0, True
    assert isinstance(target, CudaTarget)
    for side, read in product.reads:
        name, operand = sources[read.buffer.name], product.operands[side]
        (buffer,) = (own for own in schedule.nests[stage].stage.inputs if own.name == name)
        is_read_in_place, dtype = bool(side) and product.core.is_asynchronous, None
        if operand.dtype != buffer.dtype and product.element(side) is not None:
            describe = functools.partial(_describe_converting, side)
            widens = is_read_in_place or choose(Topic.CACHE_READ, stage, f"convert.{name}", (0, 1), 0, None, describe)
            dtype = operand.dtype if widens else None
        order, _ = _stored_order(schedule, buffer)
        copy = copy_name(schedule, name)
        schedule = compute_at(cache_read(schedule, stage, name, dtype=dtype), copy, stage, loop, SHARED)
        is_across = _runs_across(product, side, read, order[-1], tile)
        schedule = _laid_out(schedule, copy, product, side, read, order[-1] if is_across else None)
        nest = schedule.nests[copy]
        loops, is_direct = [nest.loops[dim].name for dim in order], nest.packing[-1][0] == order[-1]
        widths = vector_widths(nest.stage, target, loops[-1], int(not is_direct))
        width = max(n for n in widths if nest.sizes[order[-1]] % n == 0)
        schedule = deal(reorder(schedule, copy, loops), copy, loops, block, width)
        used, staged = used + storage_of(nest, nest.stage.outputs[0]).nbytes + 16, staged + math.prod(nest.sizes)
        is_plain &= is_direct and dtype is None
    nest = schedule.nests[stage]
    trips, room = nest.loops[nest.position(loop)].extent, target.max_shared_bytes
    options = [0] + [1] * (trips > 1 and 0 < staged <= MAX_PREFETCHED * math.prod(block) and 2 * used <= room)
    options += [depth for depth in _DEPTHS if staged and depth <= trips and depth * used <= room]
    # Two blocks on a multiprocessor hide each other's barriers, which is worth more than a deeper pipeline.
    default = max(n for n in options if n <= (4 if 8 * used <= room or 6 * used > room else 3))
    default = default if is_plain or 1 not in options else 1
    describe_depth = functools.partial(_describe_pipeline, used, room, trips, is_plain)
    if depth := choose(Topic.PIPELINE, stage, "pipeline", options, default, 0, describe_depth):
        schedule = annotate(schedule, stage, loop, "pipeline", depth)
    if depth < 2:
        return schedule
    # The copies go before the work, after it, or after it while it runs on.
    can_overlap = product.core.is_asynchronous and depth > 2 and not isinstance(descriptor(schedule, nest, 0), str)
    orders = range(2 + can_overlap)
    default = int(product.core.is_asynchronous or depth > 2)
    overlap = choose(Topic.ORDER, stage, "overlap", orders, default, 0, functools.partial(_describe_order, depth))
    for key in ("fetch_last", "overlap")[:overlap]:
        schedule = annotate(schedule, stage, loop, key, 1)
    return schedule


def _describe_converting(side: int, widens: int) -> tuple[Copy]:
    return (Copy(1, 1, 0, 0, 0, is_in_lanes=side, widens=widens),)


def _describe_pipeline(used: int, room: int, trips: int, is_plain: bool, depth: int) -> tuple[Block]:
    nbytes = used * (max(2, depth) if depth else 1)
    blocks = log2(min(8, room // max(1, nbytes)) or 1) / 2
    return (
        Block(
            depth == 0,
            depth == 1,
            facts.over(used, room),
            is_plain,
            0,
            facts.over(nbytes, room),
            blocks,
            0,
            log2(trips) / 3,
            0,
        ),
    )


def _describe_order(depth: int, overlap: int) -> tuple[Order]:
    return (Order(overlap == 0, overlap == 2, depth / 2, 0, 0),)


def _laid_out(schedule: Schedule, copy: str, product: Product, side: int, read: Access, across: int | None) -> Schedule:
    """In rows that eight lanes can read without sharing a bank. They run along the depth, or else along `across`."""
    nest, order = schedule.nests[copy], _by_depth(product, side, read)
    if across is not None:
        order = [*(dim for dim in order if dim != across), across]
    size, length = nest.stage.outputs[0].itemsize, nest.sizes[order[-1]]
    packing = [(dim, 1) for dim in order]
    # One wgmma must cover whole rows, and a block may have several side by side.
    covered = length if across is None else schedule.nests[product.work.name].loops[side - 2].extent
    panel = math.gcd(covered if product.core.is_asynchronous else length, _SWIZZLED_ROW // size)
    if (side and product.core.is_asynchronous) or not _slides(product, read):
        cut = transform_layout(schedule, copy, [(order[-1], panel)] * (1 < panel < length) + packing)
        if not why_not_swizzled(cut.nests[copy]):
            return swizzle(cut, copy)
    return transform_layout(schedule, copy, packing, (16 - length * size) % 32 // size)
