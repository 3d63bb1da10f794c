"""Asynchronous copies from global to shared memory, which sm_80 and later have."""

from rlsched.ir.buffer import GLOBAL
from rlsched.ir.expr import DTYPE_BYTES, Expr, Load

# A copy that is not `wanted` reads nothing and writes zeros. Only those of 16 bytes can bypass the L1 cache.
PRELUDE = """\
template <int bytes>
__device__ __forceinline__ void copy_async(void* to, const void* from, bool wanted) {
  const unsigned place = (unsigned)__cvta_generic_to_shared(to);
  const int read = wanted ? bytes : 0;
  if (bytes == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(place), "l"(from), "r"(read));
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(place), "l"(from), "r"(read), "n"(bytes));
}
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;"); }
template <int pending>
__device__ __forceinline__ void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory"); }
"""


def can_copy(value: Expr) -> bool:
    return isinstance(value, Load) and value.buffer.scope == GLOBAL and DTYPE_BYTES[value.dtype] in (4, 8)
