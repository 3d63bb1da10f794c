"""A lowered program as LLVM IR.

The module has two entry points, `rlsched_setup` and `rlsched_run`. Each takes one array of pointers: the inputs, the
outputs, the value of each size that varies, the folded buffers, and last a scratch area. So a kernel holds no state,
and any thread may call it.
"""

import itertools
import re
from collections.abc import Mapping, Sequence

from rlsched.backends.cpu.memory import ZEROS, Prefetching
from rlsched.backends.cpu.prefetching import PrefetchWriter
from rlsched.backends.cpu.pressure import BARRIER, pieces
from rlsched.backends.cpu.values import Value, stored_type
from rlsched.errors import Error
from rlsched.ir.buffer import REGISTER, Buffer
from rlsched.ir.expr import TRUE, Expr, Load, Var, all_of
from rlsched.ir.rewrite import loads
from rlsched.lower.program import (
    Allocate,
    Body,
    For,
    If,
    Instruction,
    Program,
    Statement,
    Store,
    expressions,
    walk,
    when,
)
from rlsched.schedule.state import PARALLEL, SERIAL, note
from rlsched.targets import CpuTarget

ALIGNMENT = 64
# Anything larger lives in the scratch area, as a worker thread's stack may be small.
_MAX_STACK_BYTES = 4096


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def generate(program: Program, target: CpuTarget) -> tuple[str, int]:
    """The module's text, and the bytes of scratch that a call needs."""
    module = _Module(target, bool(program.symbols))
    for is_setup in (True, False):
        module.entry("rlsched_setup" if is_setup else "rlsched_run", program, program, is_setup)
    return module.text(), module.scratch_bytes


def _scratch_bytes(body: Body, threads: int) -> int:
    need = 0
    for statement in body:
        match statement:
            case Allocate(buffer, inner):
                need = max(need, _own_bytes(buffer) + _scratch_bytes(inner, threads))
            case For(_, _, kind, inner, _):
                need = max(need, _scratch_bytes(inner, threads) * (threads if kind is PARALLEL else 1))
            case If(_, then, otherwise):
                need = max(need, _scratch_bytes(then + otherwise, threads))
    return need


def _own_bytes(buffer: Buffer) -> int:
    return 0 if buffer.scope == REGISTER or buffer.nbytes <= _MAX_STACK_BYTES else aligned(buffer.nbytes)


class _Module:
    def __init__(self, target: CpuTarget, has_sizes: bool) -> None:
        self.target, self.has_sizes = target, has_sizes
        self.functions: list[str] = []
        self.declarations: set[str] = set()
        self.scratch_bytes = 0
        self.count = 0
        self.folded: set[str] = set()  # the names of the buffers that the entry being written finds packed
        # The ABI aligns the stack to 16 bytes, so a wider vector could be spilled across a cache line or a page.
        # The kernel's speed would then depend on its caller's depth.
        self.aligns_stack = target.lanes > 4

    def entry(self, name: str, whole: Program, program: Program, is_setup: bool) -> None:
        """The function for one of the versions of `whole`. The frame has the folded buffers of them all."""
        function, versions = _Function(self), whole.versions()
        body = tuple(statement for own in (program.setup if is_setup else program.kernels) for statement in own)
        arguments = program.inputs + program.outputs + program.symbols
        starts = list(itertools.accumulate([len(own.folded) for own in versions], initial=len(arguments)))
        first = next(start for start, own in zip(starts, versions, strict=False) if own is program)
        for position, argument in (*enumerate(arguments), *enumerate(program.folded, first)):
            if isinstance(argument, Var):
                function.indices[argument] = Value(function.field("i64", position), "i64")
            else:
                function.pointers[argument.name] = function.field("ptr", position)
        function.scratch = function.field("ptr", starts[-1])

        def hand_over(other: Program, condition: Expr) -> None:
            self.count += 1
            self.entry(callee := f"version{self.count}", whole, other, is_setup)
            function.hand_over(callee, None if is_setup else condition)

        if smaller := program.smaller:
            hand_over(smaller, all_of(a <= b.hi for a, b in zip(program.symbols, smaller.symbols, strict=True)))
        if program.is_small.vars and not is_setup:
            function.is_small = function.statement_value(program.is_small)
        for buffer in program.temporaries:
            function.pointers[buffer.name] = function.take(aligned(buffer.nbytes))
        for intrinsic in dict.fromkeys(own.intrinsic for own in walk(body) if isinstance(own, Instruction)):
            function.paste(intrinsic.prologue, {})
            self.declarations.update(f"; needs {feature}" for feature in intrinsic.features)  # for an export's header
        self.folded = set() if is_setup else {buffer.name for buffer in program.folded}
        function.block(body)
        if program.fallback:
            hand_over(program.fallback, program.has_failed)
        self.scratch_bytes = max(self.scratch_bytes, function.used + _scratch_bytes(body, self.target.threads))
        function.finish(f"{'' if program is whole else 'internal '}void @{name}(ptr %frame)")

    def text(self) -> str:
        # Without these, LLVM splits 512-bit vectors in two on CPUs that prefer 256.
        bits = self.target.lanes * 32
        attributes = f'attributes #0 = {{ nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}" }}'
        header = [f'target triple = "{self.target.triple}"', ZEROS]
        if self.aligns_stack:
            header += ["!llvm.module.flags = !{!0}", f'!0 = !{{i32 1, !"override-stack-alignment", i32 {bits // 8}}}']
        return "\n".join([*header, *self.functions, *sorted(self.declarations), attributes, ""])


class _Function(PrefetchWriter):
    def __init__(self, module: _Module) -> None:
        super().__init__(module.declarations, module.target.isa)
        self.module = module
        self.scratch, self.used = "", 0
        self.is_small: Value | None = None  # whether a range's call runs on one thread
        self._stack: dict[Buffer, str] = {}
        self._allocas: list[str] = []
        self._loops: list[For] = []  # those around the statement being written
        self._pasted: dict[tuple[str, str], str] = {}

    def finish(self, signature: str, is_worker: bool = False) -> None:
        """A worker is only called from this module, so it finds the stack aligned and needs no frame pointer."""
        attributes = '#0 "stackrealign"' if self.module.aligns_stack and not is_worker else "#0"
        lines = [f"\ndefine {signature} {attributes} {{", "entry:", *self._allocas, *self.lines, "  ret void", "}"]
        self.module.functions.append("\n".join(lines))

    def field(self, kind: str, position: int) -> str:
        return self.emit(f"load {kind}, ptr {self.emit(f'getelementptr i64, ptr %frame, i64 {position}')}")

    def take(self, nbytes: int) -> str:
        self.used += nbytes
        return self.emit(f"getelementptr i8, ptr {self.scratch}, i64 {self.used - nbytes}")

    def _alloca(self, element: str, count: int) -> str:
        name = "%" + self.fresh("local")
        self._allocas.append(f"  {name} = alloca [{count} x {element}], align {ALIGNMENT}")
        return name

    def _enter(self, label: str, branch: str) -> None:
        self.lines += [f"  br {branch}", f"{label}:"]
        self.label, self.loaded = label, {}

    def hand_over(self, callee: str, condition: Expr | None) -> None:
        """Call another version with the same frame. With a condition, do so where it holds, and then return."""
        call = f"  call void @{callee}(ptr %frame)"
        if condition is None:
            self.lines.append(call)
            return
        then, otherwise = self.fresh("then"), self.fresh("else")
        self._enter(then, f"{self.statement_value(condition)}, label %{then}, label %{otherwise}")
        self.lines += [call, "  ret void", f"{otherwise}:"]
        self.label = otherwise

    def block(self, body: Body) -> None:
        """Emit a block. Values computed inside it are not reused afterwards, since it may not have run."""
        outside = dict(self.indices), dict(self.addresses), dict(self.splats)
        self._statements(body)
        self.indices, self.addresses, self.splats = outside

    def _statements(self, body: Body) -> None:
        for lane, run in itertools.groupby(body, lambda statement: getattr(statement, "lane", None)):
            if lane is not None:
                first, *others = pieces([s for s in run if isinstance(s, Store)], self.module.target.registers)
                self.stores(first)
                for piece in others:
                    self.lines.append(BARRIER)
                    self.loaded = {}
                    self.stores(piece)
            else:
                for statement in run:
                    self._statement(statement)

    def _statement(self, statement: Statement) -> None:
        match statement:
            case Store(place, value, _) if place.mask is not TRUE:
                self._statements(when(place.mask, (Store(Load(place.buffer, place.indices, TRUE), value),)))
            case Store():
                self.stores([statement])
            case Instruction():
                self._instruction(statement)
            case Allocate():
                self._allocate((statement,))
            case If():
                self._branch(statement)
            case For(kind=kind) if kind is PARALLEL and self.module.target.threads > 1:
                self._parallel(statement)
            case For(var, extent, kind, _, notes) if kind is SERIAL or kind is PARALLEL:
                around, distance = self.prefetching, note(notes, "prefetch")
                self.prefetching = Prefetching(var, min(distance, var.extent), set()) if distance > 0 else around
                self._loop(statement, "0", self.statement_value(extent).name)
                self.prefetching = around
            case _:
                raise Error("this schedule binds GPU threads or shares memory among them; use a CUDA target")

    def _instruction(self, statement: Instruction) -> None:
        intrinsic, place, operands, lanes = statement
        pairs = zip((place, *operands), lanes, strict=True)
        total, a, b = (self.splat(self.statement_value(value, lane), lane.extent) for value, lane in pairs)
        names = self.paste(intrinsic.llvm, {"%acc": total.name, "%a": a.name, "%b": b.name})
        self.lane = lanes[0]
        self._write(place, total._replace(name=names["%result"]))
        self.loaded.pop(place.buffer, None)

    def paste(self, llvm: str, given: Mapping[str, str]) -> dict[str, str]:
        """Emit an intrinsic's lines, except those that this block has had. Returns the new name of each value."""
        names = dict(given)
        for line in filter(None, map(str.strip, llvm.splitlines())):
            if line.startswith("declare "):
                self.module.declarations.add(line)
                continue
            name, _, text = map(str.strip, line.partition("="))
            text = re.sub(r"%[\w.]+", lambda found: names[found[0]], text)
            if (key := (self.label, text)) not in self._pasted:
                self._pasted[key] = self.emit(text)
            names[name] = self._pasted[key]
        return names

    def _allocate(self, body: Body) -> None:
        before = self.used
        # Iterate: a loop can have hundreds of attached stages, each a nested Allocate, too many to recurse through.
        while len(body) == 1 and isinstance(body[0], Allocate):
            buffer, body = body[0]
            if _own_bytes(buffer):
                self.pointers[buffer.name] = self.take(_own_bytes(buffer))
            else:
                # Each tile gets its own accumulators, so that LLVM sees no value as live from one tile to the next.
                if buffer.scope == REGISTER or buffer not in self._stack:
                    self._stack[buffer] = self._alloca(stored_type(buffer.dtype), buffer.elements)
                self.pointers[buffer.name] = self._stack[buffer]
            self.loaded.pop(buffer, None)
        if buffer.scope == REGISTER:
            self.fetch_tile_end(body)
        self._statements(body)
        self.used = before

    def _branch(self, statement: If) -> None:
        then, otherwise, end = self.fresh("then"), self.fresh("else"), self.fresh("end")
        self._enter(then, f"{self.statement_value(statement.condition)}, label %{then}, label %{otherwise}")
        self.block(statement.then)
        self._enter(otherwise, f"label %{end}")
        self.block(statement.otherwise)
        self._enter(end, f"label %{end}")

    def _loop(self, loop: For, start: str, stop: str, step: str = "1", gap: tuple[str, str] | None = None) -> None:
        """The counter jumps from the start of `gap` to its end."""
        var, body = loop.var, loop.body
        if self.module.has_sizes:
            self._hoist(body)
        self._loops.append(loop)
        ahead = self.share_of_next_panel(self._loops, self.module.folded)
        head, latch, end, before = self.fresh("loop"), self.fresh("next"), self.fresh("end"), self.label
        self._enter(head, f"i1 {self.emit(f'icmp slt i64 {start}, {stop}')}, label %{head}, label %{end}")
        counter = self.emit(f"phi i64 [{start}, %{before}], [%{latch}.i, %{latch}]")
        self.indices[var] = Value(counter, "i64")
        if ahead:
            self.fetch_share(ahead, counter)
        self.block(body)
        del self.indices[var], self._loops[-1]
        self._enter(latch, f"label %{latch}")
        following = f"add nuw nsw i64 {counter}, {step}"
        if gap:
            plain = self.emit(following)
            following = f"select i1 {self.emit(f'icmp eq i64 {plain}, {gap[0]}')}, i64 {gap[1]}, i64 {plain}"
        self.lines.append(f"  %{latch}.i = {following}")
        self._enter(end, f"i1 {self.emit(f'icmp slt i64 %{latch}.i, {stop}')}, label %{head}, label %{end}")

    def _hoist(self, body: Body) -> None:
        """Not from inside a tile's version or buffer, since a value that stays live across a loop takes a register."""
        for statement in body:
            if isinstance(statement, For) and statement.kind is SERIAL:
                self._hoist(statement.body)
            elif isinstance(statement, If) and not any(isinstance(own, For) for own in walk((statement,))):
                self._hoist(statement.then)
            elif isinstance(statement, Store | Instruction):
                for access in loads(expressions((statement,))):
                    self.hoist_access(access, getattr(statement, "lane", None))

    def _parallel(self, loop: For) -> None:
        """Outline the loop. Each OpenMP thread takes one run of iterations, and its own part of the scratch.

        Iterations whose work grows, as along a diagonal, are dealt out in turn. The last "light_jobs" are those of a
        tile that a size cuts short, so each thread takes a second run, of those.
        """
        module = self.module
        names = _outside_buffers(loop.body)
        variables = [var for var, value in self.indices.items() if isinstance(var, Var) and value.lanes == 1]
        captured = [f"ptr {self.pointers[name]}" for name in names] + [str(self.indices[var]) for var in variables]
        captured.append(f"ptr {self.take(0)}")
        frame = self._alloca("i64", len(captured))
        for position, value in enumerate(captured):
            self.lines.append(f"  store {value}, ptr {self.emit(f'getelementptr i64, ptr {frame}, i64 {position}')}")

        worker = _Function(module)
        worker.pointers = {name: worker.field("ptr", position) for position, name in enumerate(names)}
        worker.indices = {var: Value(worker.field("i64", len(names) + n), "i64") for n, var in enumerate(variables)}
        me, team = "%me", "%team"
        offset = worker.emit(f"mul i64 {me}, {_scratch_bytes(loop.body, 1)}")
        worker.scratch = worker.emit(f"getelementptr i8, ptr {worker.field('ptr', len(captured) - 1)}, i64 {offset}")
        jobs = worker.statement_value(loop.extent).name
        if note(loop.notes, "interleave"):
            worker._loop(loop, me, jobs, team)
        elif light := note(loop.notes, "light_jobs"):
            last = worker.intrinsic("llvm.umin.i64", "i64", f"i64 {jobs}", f"i64 {light}")
            start, stop = worker._run_of(whole := worker.emit(f"sub i64 {jobs}, {last}"))
            resumed, end = (worker.emit(f"add i64 {whole}, {own}") for own in worker._run_of(last))
            start = worker.emit(f"select i1 {worker.emit(f'icmp eq i64 {start}, {stop}')}, i64 {resumed}, i64 {start}")
            worker._loop(loop, start, end, gap=(stop, resumed))
        else:
            worker._loop(loop, *worker._run_of(jobs))
        module.count += 1
        name = f"parallel{module.count}"
        worker.finish(f"internal void @{name}(ptr %frame, i64 {me}, i64 {team})", is_worker=True)
        self._start_team(name, frame)

    def _run_of(self, jobs: str) -> tuple[str, str]:
        """In a worker, the start and the end of its share."""
        first = self.emit(f"mul i64 %me, {jobs}")
        last = self.emit(f"add i64 {first}, {jobs}")
        return self.emit(f"udiv i64 {first}, %team"), self.emit(f"udiv i64 {last}, %team")

    def _start_team(self, worker: str, frame: str) -> None:
        """A small call goes straight to the worker, as even a team of one takes a microsecond to start."""
        member, end = _Function(self.module), self.fresh("end")
        me, team = (
            member.emit(f"zext i32 {member.intrinsic(f'omp_get_{what}', 'i32')} to i64")
            for what in ("thread_num", "num_threads")
        )
        member.lines.append(f"  call void @{worker}(ptr %frame, i64 {me}, i64 {team})")
        member.finish(f"internal void @{worker}.member(ptr %frame)")
        if self.is_small:
            alone, together = self.fresh("then"), self.fresh("else")
            self._enter(alone, f"{self.is_small}, label %{alone}, label %{together}")
            self.lines.append(f"  call void @{worker}(ptr {frame}, i64 0, i64 1)")
            self._enter(together, f"label %{end}")
        threads = f"i32 {self.module.target.threads}"
        self.intrinsic("GOMP_parallel", "void", f"ptr @{worker}.member", f"ptr {frame}", threads, "i32 0")
        self._enter(end, f"label %{end}")


def _outside_buffers(body: Body) -> Sequence[str]:
    inside = {statement.buffer.name for statement in walk(body) if isinstance(statement, Allocate)}
    return list(dict.fromkeys(load.buffer.name for load in loads(expressions(body)) if load.buffer.name not in inside))
