"""A lowered program as one self-contained file of CUDA C++, with one `extern "C"` kernel for each launch."""

import math
from collections.abc import Mapping
from typing import Any

from rlsched.backends.artifact import Launch
from rlsched.backends.cuda.bounds import without_divisions
from rlsched.backends.cuda.helpers import definitions
from rlsched.backends.cuda.values import SUM, Writer, c_type, expanded, is_vector, lanes_on
from rlsched.errors import Error
from rlsched.ir.buffer import GLOBAL, SHARED, Buffer
from rlsched.ir.dtypes import DTYPE_BYTES, is_float
from rlsched.ir.expr import INDEX, TRUE, Call, Expr, Hole, Load, Symbol, Var, const
from rlsched.ir.rewrite import children, loads, nodes, rewrite, substituter
from rlsched.lower.program import (
    Allocate,
    AllReduce,
    Await,
    Barrier,
    Body,
    Commit,
    For,
    If,
    Invoke,
    Program,
    Store,
    expressions,
    map_expressions,
    walk,
)
from rlsched.schedule.state import BLOCKS, PARALLEL, THREADS, UNROLLED, VIRTUAL, Kind, note
from rlsched.schedule.tile import exchange_slots
from rlsched.targets import CudaTarget
from rlsched.targets.usage import Usage, check_kernels, shared_size

_STATIC_SHARED_BYTES = 48 << 10
_WARP = 32


def generate(program: Program, target: CudaTarget) -> tuple[str, tuple[Launch, ...]]:
    arguments = program.inputs + program.outputs + program.symbols + program.folded + program.temporaries
    texts: list[str] = []
    launches: list[Launch] = []
    usages: list[Usage] = []
    swizzled = dict(program.swizzled)
    kernels = [_Kernel(without_divisions(body), target, swizzled) for body in (*program.setup, *program.kernels)]
    # All kernels use dynamic shared memory or none does: one dynamic array makes the compiler pad every static one.
    dynamic = bool(swizzled) or any(kernel.shared_bytes > _STATIC_SHARED_BYTES for kernel in kernels)
    for n, kernel in enumerate(kernels):
        is_setup = n < len(program.setup)
        text, launch = kernel.write(f"{'setup' if is_setup else 'kernel'}{n}", is_setup, arguments, dynamic)
        texts.append(text)
        launches.append(launch)
        usages.append(Usage(launch.name, kernel.grid, kernel.threads, kernel.shared_bytes))
    # The schedule was verified, but a custom pass may have changed its launches since.
    check_kernels(usages, target)
    helpers = definitions(helper for kernel in kernels for helper in kernel.helpers)
    return "\n".join([*helpers, *texts]), tuple(launches)


class _Kernel(Writer):
    def __init__(self, body: Body, target: CudaTarget, swizzled: Mapping[str, int]) -> None:
        # Addresses are written without `bound`, and a lookup brings arithmetic on values into them.
        body = map_expressions(body, lambda expr: rewrite(expr, expanded) if expr.looks_up else expr)
        indices = [node for node in nodes(expressions(body)) if node.dtype == INDEX]
        # Bounds count padded tails too. With a margin, no partial sum of an index overflows either.
        super().__init__("long long" if any(max(-n.lo, n.hi) >= 1 << 30 for n in indices) else "int", swizzled)
        self.body = body
        # The buffers that asynchronous copies fill. On a target without such copies, plain stores fill them.
        commits = [own.buffers for own in walk(body) if isinstance(own, Commit) and target.copies_asynchronously]
        self.copied = frozenset[str]().union(*commits)
        self._positions: dict[Kind, str] = {}
        loops = [loop for loop in walk(body) if isinstance(loop, For)]
        extents = {loop.kind: loop.extent.hi for loop in loops}
        self.grid, self.block = (tuple(extents.get(kind, 1) for kind in kinds) for kinds in (BLOCKS, THREADS))
        self.threads = tuple(
            tuple(None if loop.extent.vars else loop.extent.hi for loop in loops if loop.kind is kind) or (1,)
            for kind in THREADS
        )
        self._shared = self._shared_buffers()
        self.shared_bytes = sum([shared_size(buffer.nbytes) for buffer in self._shared])

    def write(
        self, name: str, is_setup: bool, arguments: tuple[Buffer | Var, ...], is_dynamic: bool
    ) -> tuple[str, Launch]:
        touched = {load.buffer.name for load in loads(expressions(self.body))}
        written = {store.place.buffer.name for store in walk(self.body) if isinstance(store, Store)}
        touched |= {var.name for expr in expressions(self.body) for var in expr.vars if isinstance(var, Symbol)}
        used = [n for n, argument in enumerate(arguments) if argument.name in touched]
        parameters = ", ".join(
            f"long long {b.name}_given"
            if isinstance(b, Var)
            else f"{'' if b.name in written else 'const '}{c_type(b.dtype)}* __restrict__ {self.names.declare(b.name)}"
            for b in (arguments[n] for n in used)
        )
        dynamic = self.shared_bytes if is_dynamic else 0
        self._declare_shared(bool(dynamic))
        for size in (own for n in used if isinstance(own := arguments[n], Var)):
            self.names[size] = self.define(self.index_type, f"({self.index_type}){size.name}_given", size.name)
        self._declare_positions()
        self._statements(self.body)
        # Promising room for several blocks on a multiprocessor makes the compiler use fewer registers.
        resident = max([note(loop.notes, "resident") for loop in walk(self.body) if isinstance(loop, For)], default=0)
        bounds = f"{math.prod(self.block)}" + (f", {resident}" if resident > 1 else "")
        memory = f", {dynamic} bytes of dynamic shared memory" if dynamic else ""
        head = [
            f"// Launch with grid {self.grid}, block {self.block}{memory}. Pointers must be 16-byte aligned.",
            f'extern "C" __global__ void __launch_bounds__({bounds})',
            f"{name}({parameters}) {{",
        ]
        launch = Launch(
            name,
            is_setup,
            self.grid,
            self.block,
            dynamic,
            tuple(used),
            tuple(n for n in used if isinstance(arguments[n], Var)),
        )
        return "\n".join([*head, *self.lines, "}", ""]), launch

    def _declare_positions(self) -> None:
        """Every loop bound to thread.x, in whichever stage, is `tx`, and so on."""
        used = frozenset().union(*[expr.vars for expr in expressions(self.body)])
        kinds = {loop.kind for loop in walk(self.body) if isinstance(loop, For) and loop.var in used}
        for kind in BLOCKS + THREADS:
            if kind in kinds:
                self._positions[kind] = self.define(self.index_type, kind.replace(".", "Idx."), kind[0] + kind[-1])

    def _shared_buffers(self) -> list[Buffer]:
        buffers: dict[str, Buffer] = {}
        for statement in walk(self.body):
            if isinstance(statement, Allocate) and statement.buffer.scope == SHARED:
                buffers[statement.buffer.name] = statement.buffer
            elif isinstance(statement, AllReduce) and (slots := exchange_slots(self.block)):
                for n, place in enumerate(statement.places):
                    name = f"exchange{n}_{place.dtype}"
                    buffers[name] = Buffer.dense(name, [slots], place.dtype)
        # The most strictly aligned go first, which leaves no gaps.
        return sorted(buffers.values(), key=lambda buffer: -self._alignment(buffer))

    def _alignment(self, buffer: Buffer) -> int:
        return 8 * self.swizzled.get(buffer.name, 0) or min(16, shared_size(buffer.nbytes))

    def _declare_shared(self, dynamic: bool) -> None:
        sizes = [shared_size(buffer.nbytes) for buffer in self._shared]
        if dynamic:
            self.line(f"extern __shared__ __align__({1024 if self.swizzled else 16}) char arena[];")
        for n, (buffer, size) in enumerate(zip(self._shared, sizes, strict=True)):
            kind, name = c_type(buffer.dtype), self.names.declare(buffer.name)
            static = f"__shared__ __align__({min(16, size)}) {kind} {name}[{size // DTYPE_BYTES[buffer.dtype]}];"
            self.line(f"{kind}* const {name} = ({kind}*)(arena + {sum(sizes[:n])});" if dynamic else static)

    def _statements(self, body: Body) -> None:
        for statement in body:
            match statement:
                case Store(place, value, None):
                    self._store(place, value)
                case Store(place, value, Var() as lane):
                    self._store_lanes(place, value, lane)
                case Allocate(buffer, inner):
                    if buffer.scope != SHARED:
                        self.line(f"{c_type(buffer.dtype)} {self.names.declare(buffer.name)}[{buffer.elements}];")
                    self._statements(inner)
                case If():
                    self._branch(statement, "if")
                case For():
                    self._loop(statement)
                case Invoke(helper, constants, places):
                    self.line(f"{self.helper(helper, *constants)}({', '.join(f'&{self.element(x)}' for x in places)});")
                case Barrier():
                    self.line("__syncthreads();")
                case Commit() if self.copied:
                    self.line(f"{self.helper('commit_copies')}();")
                case Await(pending) if self.copied:
                    self.line(f"{self.helper('await_copies', pending)}();")
                case AllReduce():
                    self._all_reduce(statement)
            self.known = {}  # The statement may have overwritten memory that the known values were read from.

    def _branch(self, branch: If, keyword: str) -> None:
        with self.braces(f"{keyword} ({self.text(branch.condition)})"):
            self._statements(branch.then)
        if len(branch.otherwise) == 1 and isinstance(branch.otherwise[0], If):
            self._branch(branch.otherwise[0], "else if")
        elif branch.otherwise:
            with self.braces("else"):
                self._statements(branch.otherwise)

    def _loop(self, loop: For) -> None:
        if loop.kind is PARALLEL:
            raise Error("this schedule has a parallel loop; use bind on a GPU")
        if loop.kind in BLOCKS + THREADS:
            self.names[loop.var] = self._positions.get(loop.kind, "")
            self._statements(loop.body)
            return
        factor = "" if loop.kind in (UNROLLED, VIRTUAL) else f" {max(1, note(loop.notes, 'unroll'))}"
        self.line(f"#pragma unroll{factor}")
        self.names.enter()
        extent, name = self.text(loop.extent, SUM), self.names.declare(loop.var)
        with self.braces(f"for ({self.index_type} {name} = 0; {name} < {extent}; ++{name})"):
            self._statements(loop.body)
        self.names.leave()

    def _assign(self, mask: Expr, place: str, value: str) -> None:
        self.line(("" if mask is TRUE else f"if ({self.text(mask)}) ") + f"{place} = {value};")

    def _store(self, place: Expr, value: Expr) -> None:
        if not isinstance(place, Load):  # A lane that is always off has folded to a constant.
            return
        if self._can_copy(place, value, 1):
            self._copy(place, value, 1, const(1))
        else:
            self._assign(place.mask, self.element(place), self.bound(value))

    def _can_copy(self, place: Load, value: Expr, lanes: int) -> bool:
        is_global = isinstance(value, Load) and value.buffer.scope == GLOBAL
        return place.buffer.name in self.copied and is_global and lanes * place.buffer.itemsize >= 4

    def _copy(self, place: Any, source: Any, lanes: int, wanted: Expr) -> None:
        """Emit an asynchronous copy from the element that one load names. Zeros follow the `wanted` elements."""
        size = place.buffer.itemsize
        read = self.choice(TRUE if source.mask is place.mask else source.mask, self.text(wanted * size, SUM), "0")
        ends = f"{self.address(place)}, {self.address(source)}"
        self.line(f"{self.helper('copy_async', lanes * size)}({ends}, {self.text(place.mask)}, {read});")

    def _vector_type(self, load: Load, lane: Var) -> str | None:
        """If one access can serve all the lanes."""
        if lane in load.mask.vars or not is_vector(load, lane):
            return None
        is_built_in = load.dtype == "float32"
        return f"float{lane.extent}" if is_built_in else self.helper("Vector", c_type(load.dtype), lane.extent)

    def _store_lanes(self, place: Load, value: Expr, lane: Var) -> None:
        each = [substituter({lane: const(n)}) for n in range(lane.extent)]

        def first(load: Load, mask: Expr = TRUE) -> Load:
            return Load(load.buffer, (each[0](load.indices[0]),), mask)

        def made(kind: str, parts: list[str]) -> str:
            return (
                f"make_{kind}({', '.join(parts)})" if kind.startswith("float") else f"{kind}{{{{{', '.join(parts)}}}}}"
            )

        if isinstance(value, Load) and self._can_copy(place, value, lane.extent):
            on = lanes_on(value.mask, lane)
            if on and lane not in place.mask.vars and is_vector(place, lane) and is_vector(value, lane):
                return self._copy(first(place, place.mask), first(value, on[0]), lane.extent, on[1])
            if self._can_copy(place, value, 1):
                for at in each:
                    self._store(at(place), at(value))
                return
        for load in loads([value]):
            if kind := self._vector_type(load, lane):
                zeros = made(kind, ["0"] * lane.extent)
                name = self.define(kind, self.choice(load.mask, f"*(const {kind}*)&{self.element(first(load))}", zeros))
                parts = "xyzw" if kind.startswith("float") else [f"at[{n}]" for n in range(lane.extent)]
                self.known[load] = name
                self.known.update({at(load): f"{name}.{part}" for at, part in zip(each, parts, strict=False)})
            elif lane not in load.vars and load.buffer.scope in (GLOBAL, SHARED):
                self.known[load] = self.define(c_type(load.dtype), self.text(load))
        for part in dict.fromkeys(child for node in nodes([value]) if lane in node.vars for child in children(node)):
            if isinstance(part, Call) and is_float(part.dtype) and lane not in part.vars and part not in self.known:
                self.known[part] = self.define(c_type(part.dtype), self.bound(part))
        if kind := self._vector_type(place, lane):
            if isinstance(value, Load) and self._vector_type(value, lane):
                whole = self.known[value]
            else:
                cast = "" if kind.startswith("float") else f"({c_type(place.dtype)})"
                whole = made(
                    kind, [f"{cast}({own})" if cast else own for own in (self.bound(at(value)) for at in each)]
                )
            self._assign(place.mask, f"*({kind}*)&{self.element(first(place))}", whole)
        else:
            for at in each:
                self._store(at(place), at(value))

    def _combine(self, statement: AllReduce, others: list[str]) -> None:
        """Merge another thread's accumulators into this one's."""
        places = statement.places
        for n, (place, other) in enumerate(zip(places, others, strict=True)):
            kind, own = c_type(place.dtype), self.element(place)
            # A tuple's new values all depend on the old ones.
            self.known[Hole(n, place.dtype)] = self.define(kind, own, "mine") if len(places) > 1 else own
            self.known[Hole(len(places) + n, place.dtype)] = self.define(kind, other, "other")
        for place, value in zip(places, statement.reducer.combine, strict=True):
            self._store(place, value)

    def _all_reduce(self, statement: AllReduce) -> None:
        """Shuffles within each warp, and then shared memory between the warps of a row."""
        across, threads = self.block[0], math.prod(self.block)
        own = [self.element(place) for place in statement.places]
        rank = "threadIdx.x"
        if threads > across:
            row = f"(threadIdx.z * {self.block[1]} + threadIdx.y)" if self.block[2] > 1 else "threadIdx.y"
            rank = f"{row} * {across} + threadIdx.x"

        by_warps = _WARP % across == 0 or across % _WARP == 0
        if by_warps and across > 1:
            # The block's last warp may be short, and a shuffle must name only the lanes that exist.
            full, rest = divmod(threads, _WARP)
            lanes = f"{(1 << (rest or _WARP)) - 1:#x}u"
            if full and rest:
                lanes = f"{rank} < {full * _WARP} ? 0xffffffffu : {lanes}"
            self.line("#pragma unroll")
            with self.braces(f"for (int gap = {min(across, _WARP) // 2}; gap > 0; gap /= 2)"):
                self._combine(statement, [f"__shfl_xor_sync({lanes}, {element}, gap)" for element in own])
        if exchange_slots(self.block):
            exchange = [self.names[f"exchange{n}_{place.dtype}"] for n, place in enumerate(statement.places)]
            warp = f"({rank}) / {_WARP}" if threads > across else f"{rank} / {_WARP}"
            slot = self.define("int", warp if by_warps else rank, "slot")
            self.line("__syncthreads();")  # An earlier reduction may still be reading the slots.
            guard = f"if (threadIdx.x % {_WARP} == 0) " if by_warps else ""
            for name, element in zip(exchange, own, strict=True):
                self.line(f"{guard}{name}[{slot}] = {element};")
            self.line("__syncthreads();")
            count = across // _WARP if by_warps else across
            with self.braces("if (threadIdx.x == 0)"), self.braces(f"for (int step = 1; step < {count}; ++step)"):
                self._combine(statement, [f"{name}[{slot} + step]" for name in exchange])
