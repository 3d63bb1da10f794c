"""Loads and stores as LLVM instructions: scalar, adjacent, strided and masked."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rlsched.backends.cpu.interleaving import chains_of, interleaved
from rlsched.backends.cpu.strides import has_sizes, outer_terms
from rlsched.backends.cpu.transpose import Quads, find_quads, lane_stride
from rlsched.backends.cpu.values import Value, ValueWriter, stored_type
from rlsched.ir.buffer import REGISTER, Buffer
from rlsched.ir.dtypes import DTYPE_BYTES, is_narrow
from rlsched.ir.expr import FALSE, TRUE, Expr, Load, Symbol, Var, affine, const, terms_of
from rlsched.ir.rewrite import substitute
from rlsched.lower.program import Store
from rlsched.targets.cpu import INSTRUCTION_SETS

Address = tuple[tuple[tuple[Expr, int], ...], int]  # an index as (terms, offset)

_AVX2_BYTES = 32
# A masked-off load reads this constant in place of its buffer.
_ZERO_BYTES = 128
ZEROS = f"@zero = private constant [{_ZERO_BYTES // 8} x i64] zeroinitializer, align 8"
LINE_BYTES = 64


class Prefetching(NamedTuple):
    """Vector loads prefetch what they will read `distance` steps of `var` later. `lines` were already asked for."""

    var: Var
    distance: int
    lines: set[tuple[str, Address]]


class MemoryWriter(ValueWriter):
    def __init__(self, declarations: set[str], isa: str) -> None:
        super().__init__(declarations, isa)
        self.pointers: dict[str, str] = {}
        self.addresses: dict[tuple[str, Address], str] = {}
        self._isa = isa
        self._splits_stores = isa != "avx512"  # AMD's AVX2 takes a dozen cycles over a masked store.
        self._quads: Quads = {}
        self.prefetching: Prefetching | None = None

    def _has_masks(self, buffer: Buffer) -> bool:
        """Without masked loads, LLVM would branch for each lane."""
        return self._isa == "avx512" or (self._isa == "avx2" and not is_narrow(buffer.dtype))

    def stores(self, run: Sequence[Store]) -> None:
        """Emit consecutive stores that have the same lanes. Scalar stores must have no mask."""
        lane = run[0].lane
        self._quads, quads = ({}, {}) if lane is None else find_quads(run, lane)
        waiting: dict[Load, Value] = {}
        for place, value in (
            pair for own in chains_of(run, INSTRUCTION_SETS[self._isa][3]) for pair in self._values(own)
        ):
            if place.dtype == "bool":
                wide = value._replace(scalar="i8")
                value = wide._replace(name=self.emit(f"zext {value} to {wide.type}"))
            if place not in quads:
                self._write(place, value)
            else:
                waiting[place] = value
                if all(member in waiting for member in quads[place]):
                    self._write_quad(quads[place][0], [waiting[member] for member in quads[place]])
            self.loaded.pop(place.buffer, None)
        self._quads = {}

    def _values(self, stores: Sequence[Store]) -> list[tuple[Load, Value]]:
        start, blocks, found = len(self.lines), [], []
        for place, expr, lane in stores:
            found.append((place, self.splat(self.statement_value(expr, lane), 1 if lane is None else lane.extent)))
            if len(stores) > 1:
                blocks.append(self.lines[start:])
                del self.lines[start:]
        self.lines += interleaved(blocks)
        return found

    def _pointer(self, buffer: Buffer, address: Address) -> str:
        """A typed pointer to the address: a vector of pointers if the address differs between lanes."""
        terms, offset = address
        key = (self.pointers[buffer.name], address)
        if not terms and not offset:
            return f"ptr {key[0]}"
        # What is looked up may change between statements.
        if key not in self.addresses or any(atom.looks_up for atom, _ in terms):
            shared = terms if offset else outer_terms(terms, self.indices) if has_sizes(terms) else ()
            base = self._pointer(buffer, (shared, 0))
            step = Value(str(offset), "i64") if offset else self.value(affine(terms) - affine(shared))
            holder = base.rsplit(" ", 1)[0] if step.lanes == 1 else f"<{step.lanes} x ptr>"
            self.addresses[key] = f"{holder} {self.emit(f'getelementptr {stored_type(buffer.dtype)}, {base}, {step}')}"
        return self.addresses[key]

    def hoist_access(self, access: Load, lane: Var | None) -> None:
        """Before a loop, compute what it does not change of an address or a mask that depends on a size."""
        self.lane, self.computed, terms = lane, {}, terms_of(access.indices[0])[0]
        if Symbol in map(type, access.mask.vars):
            self.hoist(access.mask)
        if has_sizes(terms) and not access.looks_up:
            fixed = tuple([term for term in terms if all(var in self.indices for var in term[0].vars)])
            self._pointer(access.buffer, (fixed, 0))
            self.hoist(affine([term for term in terms if term not in fixed]))

    def _in_lane(self, mask: Expr, number: int) -> Expr:
        return mask if self.lane is None or mask is TRUE else substitute(mask, {self.lane: const(number)})

    def _address(self, index: Expr, number: int = 0) -> Address:
        """The address that lane `number` accesses.

        Substitution would dominate the build time, so it is used only where the lanes have no constant stride.
        """
        terms, offset = terms_of(index)
        lane = self.lane
        if lane is None or lane not in index.vars:
            return terms, offset
        if (stride := lane_stride(index, lane)) is None:
            return terms_of(substitute(index, {lane: const(number)}))
        return tuple([term for term in terms if term[0] is not lane]), offset + stride * number

    def _fetch(self, buffer: Buffer, address: Address, lanes: int, on: Value | None = None) -> Value:
        """Load `lanes` adjacent elements. `on` is one mask bit for all of them, or one for each."""
        result, align = Value("", stored_type(buffer.dtype), lanes), DTYPE_BYTES[buffer.dtype]
        pointer = self._pointer(buffer, address)
        if self.prefetching and lanes > 1 and buffer.scope != REGISTER:
            self._prefetch(buffer, address, *self.prefetching)
        if on is not None and lanes > 1 and (on.lanes > 1 or self._has_masks(buffer) or lanes * align > _ZERO_BYTES):
            name, idle = f"llvm.masked.load.{result.suffix}.p0", f"{result.type} zeroinitializer"
            on = self.splat(on, lanes)
            on = self._opaque(on) if self._isa == "avx2" and lanes * align > _AVX2_BYTES else on
            name = self.intrinsic(name, result.type, pointer, f"i32 {align}", on, idle)
            # LLVM 22 folds a masked load into an operation with the same mask, and may split it off again unmasked.
            return self.fenced(result._replace(name=name))
        if on is not None:
            pointer = f"ptr {self.emit(f'select {on}, {pointer}, ptr @zero')}"
        return result._replace(name=self.emit(f"load {result.type}, {pointer}, align {align}"))

    def _opaque(self, mask: Value) -> Value:
        """LLVM 22 splits a wide masked load in two, and may load a half whole if it finds all its lanes to be off."""
        wide = mask._replace(scalar="i32")
        wide = self.fenced(wide._replace(name=self.emit(f"sext {mask} to {wide.type}")))
        return mask._replace(name=self.emit(f"icmp slt {wide}, zeroinitializer"))

    def _prefetch(
        self, buffer: Buffer, address: Address, var: Var, distance: int, lines: set[tuple[str, Address]]
    ) -> None:
        """A prefetch never faults, so it may reach past the buffer's end."""
        terms, offset = address
        line = buffer.name, (terms, offset * DTYPE_BYTES[buffer.dtype] // LINE_BYTES)
        if (step := dict(terms).get(var)) and line not in lines:
            lines.add(line)
            self.prefetch(self._pointer(buffer, (terms, offset + step * distance)))

    def prefetch(self, pointer: str, level: int = 1) -> None:
        """Into the data cache of that level."""
        self.intrinsic("llvm.prefetch.p0", "void", pointer, "i32 0", f"i32 {4 - level}", "i32 1")

    def load(self, load: Load) -> Value:
        known = self.computed if load.looks_up else self.loaded.setdefault(load.buffer, {})
        if load not in known:
            quad = self._quads.get(load)
            values = (
                self._read_quad(quad[0], len(quad)) if quad else [self._read(load.buffer, load.indices[0], load.mask)]
            )
            for member, value in zip(quad or [load], values, strict=True):
                known[member] = (
                    self.instruction("icmp ne", [value, Value("0", "i8")]) if load.dtype == "bool" else value
                )
        return known[load]

    def _read(self, buffer: Buffer, index: Expr, mask: Expr) -> Value:
        lane = self.lane
        if lane is None or lane not in index.vars:
            return self._read_one(buffer, terms_of(index), mask)
        result, stride = Value("zeroinitializer", stored_type(buffer.dtype), lane.extent), lane_stride(index, lane)
        if stride == 1 and (self._has_masks(buffer) or lane not in mask.vars):
            return self._fetch(buffer, self._address(index), lane.extent, None if mask is TRUE else self.value(mask))
        if stride == 2 and (self._has_masks(buffer) or mask is TRUE):
            return self._read_even(buffer, self._address(index), lane.extent, mask)
        if (self._has_masks(buffer) and mask.vars - {lane}) or (stride is None and index.looks_up):
            name, align = f"llvm.masked.gather.{result.suffix}.v{lane.extent}p0", DTYPE_BYTES[buffer.dtype]
            pointers, on = self._pointer(buffer, terms_of(index)), self.splat(self.value(mask), lane.extent)
            return result._replace(name=self.intrinsic(name, result.type, pointers, f"i32 {align}", on, result))
        if is_narrow(buffer.dtype) and stride in (None, 1):
            return self._read_runs(buffer, index, mask, result)
        # Scalar loads are quicker than a gather on most CPUs.
        for n in range(lane.extent):
            if (own := self._in_lane(mask, n)) is not FALSE:
                one = self._read_one(buffer, self._address(index, n), own)
                result = result._replace(name=self.emit(f"insertelement {result}, {one}, i32 {n}"))
        return result

    def _read_runs(self, buffer: Buffer, index: Expr, mask: Expr, result: Value) -> Value:
        """Load each run of adjacent elements that have one mask, and shuffle them into their lanes."""
        lanes = result.lanes
        wanted: dict[tuple[Expr, tuple[tuple[Expr, int], ...]], dict[int, int]] = {}  # the offset for each lane
        for n in range(lanes):
            if (own := self._in_lane(mask, n)) is not FALSE:
                terms, offset = self._address(index, n)
                wanted.setdefault((own, terms), {})[n] = offset
        for (own, terms), offsets in wanted.items():
            for _, group in itertools.groupby(enumerate(sorted({*offsets.values()})), lambda pair: pair[1] - pair[0]):
                run = [offset for _, offset in group]
                value = self._fetch(buffer, (terms, run[0]), len(run), None if own is TRUE else self.value(own))
                places = {n: offset - run[0] for n, offset in offsets.items() if run[0] <= offset <= run[-1]}
                if len(run) == 1:
                    for n in places:
                        result = result._replace(name=self.emit(f"insertelement {result}, {value}, i32 {n}"))
                    continue
                spread = self._shuffle(value, value, [places.get(n, 0) for n in range(lanes)])
                result = self._shuffle(result, spread, [n + lanes * (n in places) for n in range(lanes)])
        return result

    def _read_one(self, buffer: Buffer, address: Address, mask: Expr) -> Value:
        """One element, for all the lanes that the mask leaves on."""
        on = None if mask is TRUE else self.value(mask)
        if on is None or on.lanes == 1:
            return self._fetch(buffer, address, 1, on)
        some = Value(self.intrinsic(f"llvm.vector.reduce.or.{on.suffix}", "i1", on), "i1")
        value = self.splat(self._fetch(buffer, address, 1, some), on.lanes)
        return value._replace(name=self.emit(f"select {on}, {value}, {value.type} zeroinitializer"))

    def _read_even(self, buffer: Buffer, start: Address, lanes: int, mask: Expr) -> Value:
        """Every second element. The two loads overlap by one, so that the second ends at the last lane's element."""
        on = None if mask is TRUE else self.splat(self.value(mask), lanes)
        halves = []
        for first in (0, lanes - 1):
            wanted = [lanes if n % 2 else n // 2 for n in range(first, first + lanes)]
            own = on and self._shuffle(on, on._replace(name="zeroinitializer"), wanted)
            halves.append(self._fetch(buffer, (start[0], start[1] + first), lanes, own))
        return self._shuffle(halves[0], halves[1], [2 * n + (2 * n >= lanes) for n in range(lanes)])

    def _shuffle(self, a: Value, b: Value, picks: Iterable[int]) -> Value:
        each = [f"i32 {pick}" for pick in picks]
        return Value(self.emit(f"shufflevector {a}, {b}, <{len(each)} x i32> <{', '.join(each)}>"), a.scalar, len(each))

    def _lanes_of(self, value: Value, picks: Sequence[int]) -> Value:
        if len(picks) > 1:
            return self._shuffle(value, value, picks)
        return Value(self.emit(f"extractelement {value}, i32 {picks[0]}"), value.scalar)

    def _transposed(self, rows: Sequence[Value]) -> list[Value]:
        """Transpose each 4x4 block of four vectors. No element leaves its block, which keeps the shuffles cheap."""
        lanes = rows[0].lanes

        def mix(a: Value, b: Value, picks: Sequence[int]) -> Value:
            return self._shuffle(a, b, [at + n % 4 + n // 4 * lanes for at in range(0, lanes, 4) for n in picks])

        pairs = [(mix(rows[0], rows[1], p), mix(rows[2], rows[3], p)) for p in ((0, 4, 1, 5), (2, 6, 3, 7))]
        return [mix(a, b, picks) for a, b in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]

    def _read_quad(self, first: Load, count: int) -> list[Value]:
        assert self.lane is not None
        runs = [self._fetch(first.buffer, self._address(first.indices[0], n), count) for n in range(self.lane.extent)]
        runs = runs if count == 4 else [self._shuffle(run, run, range(4)) for run in runs]
        rows = []
        for row in range(4):
            parts = runs[row::4]
            while len(parts) > 1:
                parts = [self._shuffle(a, b, range(2 * a.lanes)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
            rows += parts
        return self._transposed(rows)[:count]

    def _write_quad(self, first: Load, values: Sequence[Value]) -> None:
        rows = self._transposed([*values, *values][:4])
        for n in range(values[0].lanes):
            run = self._shuffle(rows[n % 4], rows[n % 4], range(n - n % 4, n - n % 4 + len(values)))
            self._put(first.buffer, self._address(first.indices[0], n), run)

    def _put(self, buffer: Buffer, address: Address, value: Value) -> None:
        self.lines.append(f"  store {value}, {self._pointer(buffer, address)}, align {DTYPE_BYTES[buffer.dtype]}")

    def _write(self, place: Load, value: Value) -> None:
        buffer, (index,), mask, lane = place.buffer, place.indices, place.mask, self.lane
        if lane is None:
            return self._put(buffer, terms_of(index), value)
        if lane not in index.vars:
            raise TypeError("the lanes of a vector store must differ")
        adjacent = lane_stride(index, lane) == 1
        if adjacent and mask is TRUE:
            return self._put(buffer, self._address(index), value)
        if adjacent and self._splits_stores and mask.vars == {lane}:
            left = [n for n in range(lane.extent) if self._in_lane(mask, n) is not FALSE]
            while left:
                count = next(n for n in (8, 4, 2, 1) if left[0] % n == 0 and left[n - 1 : n] == [left[0] + n - 1])
                self._put(buffer, self._address(index, left[0]), self._lanes_of(value, left[:count]))
                left = left[count:]
            return None
        if adjacent or mask.vars - {lane}:
            name = f"store.{value.suffix}.p0" if adjacent else f"scatter.{value.suffix}.v{lane.extent}p0"
            pointer = self._pointer(buffer, self._address(index) if adjacent else terms_of(index))
            on = self.splat(self.value(mask), lane.extent)
            self.intrinsic(f"llvm.masked.{name}", "void", value, pointer, f"i32 {DTYPE_BYTES[buffer.dtype]}", on)
            return None
        for n in range(lane.extent):
            if self._in_lane(mask, n) is not FALSE:
                self._put(buffer, self._address(index, n), self._lanes_of(value, [n]))
        return None
