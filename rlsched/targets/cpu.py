"""CPUs: vector width, registers, caches and cores, read from the host."""

import functools
import platform
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from rlsched.errors import Error, suggest
from rlsched.targets.threads import SYSFS, thread_count, usable_cpus

# Name: architecture, LLVM's CPU name, float32 lanes, vector registers.
INSTRUCTION_SETS = {
    "avx512": ("x86_64", "x86-64-v4", 16, 32),
    "avx2": ("x86_64", "x86-64-v3", 8, 16),
    "sse": ("x86_64", "x86-64", 4, 16),
    "neon": ("aarch64", "generic", 4, 32),
}


@dataclass(frozen=True)
class CpuTarget:
    """A CPU and the number of threads to use. The `max_` fields are the verifier's limits, all inclusive."""

    kind: ClassVar[str] = "cpu"
    model: str
    isa: str
    llvm_cpu: str
    llvm_features: str
    caches: tuple[int, int, int]  # bytes of L1 and L2 for each core, and of L3
    threads: int
    runnable: bool = True
    max_scratch_bytes: int = 8 << 20  # for each thread
    max_unrolled: int = 256  # copies of one statement
    max_vectors: int = 8  # registers in one vectorised loop

    @functools.cached_property
    def lanes(self) -> int:
        return INSTRUCTION_SETS[self.isa][2]

    @functools.cached_property
    def registers(self) -> int:
        return INSTRUCTION_SETS[self.isa][3]

    @property
    def triple(self) -> str:
        return f"{INSTRUCTION_SETS[self.isa][0]}-unknown-linux-gnu"

    @property
    def most_lanes(self) -> int:
        """In one store of the lowered code."""
        return self.lanes

    @property
    def key(self) -> str:
        """Timings are comparable only between targets with the same key."""
        return f"{self}|{self.model}|{self.llvm_cpu}|{self.caches}"

    def __str__(self) -> str:
        return f"cpu:{self.isa},threads={self.threads}"


def cpu_target(options: str) -> CpuTarget:
    """The host, narrowed by options such as "avx2,threads=1"."""
    target = host = replace(_host(), threads=thread_count())
    for option in filter(None, options.split(",")):
        if option in INSTRUCTION_SETS:
            arch, llvm_cpu, lanes, _ = INSTRUCTION_SETS[option]
            if option != host.isa:
                runnable = host.triple.startswith(arch) and lanes <= host.lanes
                target = replace(target, isa=option, llvm_cpu=llvm_cpu, llvm_features="", runnable=runnable)
        elif option.startswith("threads="):
            count, most = option.removeprefix("threads="), len(usable_cpus())
            if not count.isdecimal() or not 1 <= int(count) <= most:
                raise Error(f"{option} is not possible here; give a whole number from 1 to {most}")
            target = replace(target, threads=int(count))
        else:
            raise Error(f"unknown CPU option {option!r}; {suggest(option, [*INSTRUCTION_SETS, 'threads=N'])}")
    return target


@functools.cache
def _host() -> CpuTarget:
    import llvmlite.binding as llvm

    if platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise Error(f"rlsched runs on Linux, on x86-64 or AArch64; this is {platform.system()} {platform.machine()}")
    features = llvm.get_host_cpu_features()
    if platform.machine() == "aarch64":
        isa = "neon"
    else:
        isa = "avx512" if features["avx512vl"] else "avx2" if features["avx2"] and features["fma"] else "sse"
    info = [line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines()]
    model = next((value.strip() for name, _, value in info if name.strip() in ("model name", "CPU part")), "unknown")
    # On Arm, LLVM reports only a few of the features that Linux lists.
    listed = next((value.split() for name, _, value in info if name.strip() == "Features"), [])
    features.update({ours: True for theirs, ours in (("asimddp", "dotprod"), ("bf16", "bf16")) if theirs in listed})
    return CpuTarget(model, isa, llvm.get_host_cpu_name(), features.flatten(), _caches(), threads=1)


def _caches() -> tuple[int, int, int]:
    sizes = {1: 32 << 10, 2: 512 << 10, 3: 8 << 20}  # Some virtual machines list no caches.
    for size in SYSFS.glob("cpu0/cache/index*/size"):
        if (size.parent / "type").read_text().strip() != "Instruction":
            sizes[int((size.parent / "level").read_text())] = int(size.read_text().strip().rstrip("K")) << 10
    return sizes[1], sizes[2], sizes[3]
