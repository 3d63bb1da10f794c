"""The tensor core instructions of NVIDIA GPUs, as data. `tensorize` puts one in a loop nest."""

from typing import NamedTuple

from rlsched.ir.dtypes import DTYPE_BYTES, wide
from rlsched.targets.cuda import CudaTarget

_PTX_TYPES = {
    "bfloat16": "bf16",
    "float16": "f16",
    "tfloat32": "tf32",
    "int8": "s8",
    "uint8": "u8",
    "float32": "f32",
    "int32": "s32",
}


class TensorCore(NamedTuple):
    """Adds the product of `a`, `rows` by `depth`, and `b`, `depth` by some eights of columns, to its accumulators.

    "mma" is one warp's, and takes both operands from registers. "wgmma" is four warps', reads `b` from shared memory,
    and runs on while they do other work.
    """

    family: str
    a: str
    b: str

    @property
    def name(self) -> str:
        return ".".join([self.family, *dict.fromkeys(self.ptx_types[1:])])

    @property
    def ptx_types(self) -> tuple[str, ...]:
        return tuple(_PTX_TYPES[dtype] for dtype in (wide(self.a), self.a, self.b))

    @property
    def is_asynchronous(self) -> bool:
        return self.family == "wgmma"

    @property
    def threads(self) -> int:
        return 128 if self.is_asynchronous else 32

    @property
    def rows(self) -> int:
        return self.threads // 2

    @property
    def depth(self) -> int:
        return 32 // DTYPE_BYTES[self.a]

    def takes_columns(self, count: int) -> bool:
        """Whether a tile of this width is one wgmma, or a whole number of mma's."""
        step = 16 if self.is_asynchronous and count > 24 and wide(self.a) == "int32" else 8
        return count % step == 0 and (count <= 256 or not self.is_asynchronous)

    def runs_on(self, target: CudaTarget) -> bool:
        return target.capability == 90 if self.is_asynchronous else target.capability >= 80


_OPERANDS = (
    ("bfloat16",) * 2,
    ("float16",) * 2,
    ("tfloat32",) * 2,
    ("int8",) * 2,
    ("uint8", "int8"),
    ("int8", "uint8"),
    ("uint8",) * 2,
)
TENSOR_CORES = {own.name: own for family in ("mma", "wgmma") for own in (TensorCore(family, *x) for x in _OPERANDS)}
