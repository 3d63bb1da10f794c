"""Asynchronous copies from global to shared memory, which sm_80 and later have."""

from rlsched.ir.buffer import GLOBAL
from rlsched.ir.dtypes import DTYPE_BYTES
from rlsched.ir.expr import Expr, Load

# A copy that is not `on` does nothing, and one that is not `wanted` writes zeros. A predicate costs less than the
# branch that C++ would put around the instruction. Only copies of 16 bytes can bypass the L1 cache.
PRELUDE = """\
template <int bytes>
__device__ __forceinline__ void copy_async(void* to, const void* from, bool on, bool wanted) {
  const unsigned place = (unsigned)__cvta_generic_to_shared(to);
  const int read = wanted ? bytes : 0;
  if (bytes == 16)
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }"
                 ::"r"(place), "l"(from), "r"(read), "r"((int)on));
  else
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.ca.shared.global [%0], [%1], %4, %2; }"
                 ::"r"(place), "l"(from), "r"(read), "r"((int)on), "n"(bytes));
}
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;"); }
template <int pending>
__device__ __forceinline__ void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory"); }
"""


def can_copy(value: Expr) -> bool:
    return isinstance(value, Load) and value.buffer.scope == GLOBAL and DTYPE_BYTES[value.dtype] in (4, 8)
