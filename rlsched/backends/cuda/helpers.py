"""The functions that generated kernels call, most of them one PTX instruction. A source file has those that it uses."""

from collections.abc import Iterable

from rlsched.ir.dtypes import DTYPE_BYTES, is_float
from rlsched.targets.tensor_cores import TENSOR_CORES

_INLINE = "__device__ __forceinline__"

_DEFINITIONS = {
    "Vector": """\
template <class T, int lanes>
struct __align__(sizeof(T) * lanes) Vector { T at[lanes]; };
""",
    # Rows that would share banks have their 16-byte pieces in different orders. wgmma undoes the same permutation.
    "swizzled": f"""\
template <int mask>
{_INLINE} int swizzled(int index) {{ return index ^ (index >> 3 & mask); }}
""",
    "to_bfloat16": f"""\
{_INLINE} short to_bfloat16(float x) {{
#if __CUDA_ARCH__ >= 800
  short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  const unsigned bits = __float_as_int(x);
  return x != x ? 0x7fff : (short)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
#endif
}}
""",
    "to_tfloat32": f"""\
{_INLINE} int to_tfloat32(float x) {{
#if __CUDA_ARCH__ >= 900
  int bits;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
#else
  const unsigned bits = __float_as_int(x);
  return x != x ? 0x7fffe000 : (int)((bits + 0xfff + (bits >> 13 & 1)) & 0xffffe000);
#endif
}}
""",
    "to_float16": f"""\
{_INLINE} short to_float16(float x) {{
  short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}}
""",
    "from_float16": f"""\
{_INLINE} float from_float16(short bits) {{
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}}
""",
    # A copy that is not `on` does nothing, and zeros follow the bytes that are `read`. A predicate costs less than the
    # branch that C++ would put around the instruction. Only copies of 16 bytes can bypass the L1 cache.
    "copy_async": f"""\
template <int bytes>
{_INLINE} void copy_async(void* to, const void* from, bool on, int read) {{
  const unsigned place = (unsigned)__cvta_generic_to_shared(to);
  if (bytes == 16)
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }}"
                 ::"r"(place), "l"(from), "r"(read), "r"((int)on));
  else
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.ca.shared.global [%0], [%1], %4, %2; }}"
                 ::"r"(place), "l"(from), "r"(read), "r"((int)on), "n"(bytes));
}}
""",
    "commit_copies": f"""\
{_INLINE} void commit_copies() {{ asm volatile("cp.async.commit_group;"); }}
""",
    "await_copies": f"""\
template <int pending>
{_INLINE} void await_copies() {{ asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory"); }}
""",
    "load_matrices": f"""\
template <int count, int transposes>
{_INLINE} void load_matrices(int* to, const void* from) {{
  const unsigned row = (unsigned)__cvta_generic_to_shared(from);
"""
    + "".join(
        f"""\
  if (count == {count} && transposes == {transposes})
    asm volatile("ldmatrix.sync.aligned.m8n8.x{count}{".trans" * transposes}.shared.b16 \
{{{", ".join(f"%{n}" for n in range(count))}}}, [%{count}];"
                 : {", ".join(f'"=r"(to[{n}])' for n in range(count))} : "r"(row) : "memory");
"""
        for count in (2, 4)
        for transposes in (0, 1)
    )
    + "}\n",
    # The thread with the bit `gap` in its number gives its first value for the other thread's second.
    "trade": f"""\
template <int gap, class T>
{_INLINE} void trade(T* first, T* second) {{
  const bool is_later = threadIdx.x & gap;
  const T other = __shfl_xor_sync(0xffffffffu, is_later ? *first : *second, gap);
  *first = is_later ? other : *first;
  *second = is_later ? *second : other;
}}
""",
    "begin_products": f"""\
{_INLINE} void begin_products() {{ asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }}
""",
    "commit_products": f"""\
{_INLINE} void commit_products() {{ asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }}
""",
    "await_products": f"""\
template <int pending>
{_INLINE} void await_products() {{ asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory"); }}
""",
    "described": f"""\
template <int runs_across, int row_bytes, int panel_bytes>
{_INLINE} unsigned long long described(const void* tile) {{
  const unsigned long long swizzle = row_bytes == 128 ? 1 : row_bytes == 64 ? 2 : 3, eight_rows = 8 * row_bytes >> 4;
  const unsigned start = (unsigned)__cvta_generic_to_shared(tile) >> 4, panel = runs_across ? panel_bytes >> 4 : 1;
  return swizzle << 62 | eight_rows << 32 | ((start & 0x3fff) + (panel << 16));
}}
""",
    # wgmma reads shared memory by a path of its own, which sees a thread's stores only after this.
    "publish_shared": f"""\
{_INLINE} void publish_shared() {{ asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }}
""",
    # The compiler does not know that wgmma runs on, so this keeps it from moving a use of the accumulators past here.
    "pin": f"""\
{_INLINE} void pin_one(float& x) {{ asm volatile("" : "+f"(x) :: "memory"); }}
{_INLINE} void pin_one(int& x) {{ asm volatile("" : "+r"(x) :: "memory"); }}
template <int count, class T>
{_INLINE} void pin(T* values) {{
  #pragma unroll
  for (int n = 0; n < count; ++n) pin_one(values[n]);
}}
""",
}


def identifier(helper: str) -> str:
    return helper.replace(".", "_")


def definitions(helpers: Iterable[str]) -> list[str]:
    """A product's name is its tensor core's, with its columns and where `a` is, as in "wgmma.bf16.n128.shared"."""
    needed = [own for helper in helpers for own in ("described",) * helper.startswith("wgmma") + (helper,)]
    return [_DEFINITIONS.get(helper) or _product(helper) for helper in dict.fromkeys(needed)]


def _registers(start: int, count: int) -> str:
    return "{" + ", ".join(f"%{n}" for n in range(start, start + count)) + "}"


def _product(helper: str) -> str:
    name, _, columns = helper.removesuffix(".shared").rpartition(".n")
    core, held, is_shared = TENSOR_CORES[name], int(columns) // 2, helper.endswith(".shared")
    kind, constraint = ("float", "+f") if is_float(core.a) else ("int", "+r")
    (total, a, b), shape, d = core.ptx_types, f"m{core.rows}n{columns}k{core.depth}", _registers(0, held)
    outputs = ", ".join(f'"{constraint}"(d[{n}])' for n in range(held))
    words = ", ".join(f'"r"(a[{n}])' for n in range(4))
    if not core.is_asynchronous:
        return f"""\
{_INLINE} void {identifier(helper)}({kind}* d, const int* a, const int* b) {{
  asm("mma.sync.aligned.{shape}.row.col.{total}.{a}.{b}.{total} {d}, {_registers(4, 4)}, {_registers(8, 2)}, {d};"
      : {outputs} : {words}, "r"(b[0]), "r"(b[1]));
}}
"""
    sides, second = "ab"[not is_shared :], held + (1 if is_shared else 4)
    parameters = ", ".join(f"int {side}_across, int {side}_row, int {side}_panel" for side in sides)
    inputs = [words] * (not is_shared) + [f'"l"(described<{x}_across, {x}_row, {x}_panel>({x}))' for x in sides]
    inputs += [f'"n"({side}_across)' for side in sides]
    # Floats take a sign for each operand. Those of 16 bits also take whether each one in shared memory is transposed.
    options = ", 1, 1" * is_float(core.a)
    options += "".join(f", %{second + 1 + n}" for n in range(len(sides))) * (DTYPE_BYTES[core.a] == 2)
    first = f"%{held}" if is_shared else _registers(held, 4)
    return f"""\
template <{parameters}>
{_INLINE} void {identifier(helper)}({kind}* d, const {"void" if is_shared else "int"}* a, const void* b) {{
  asm volatile("wgmma.mma_async.sync.aligned.{shape}.{total}.{a}.{b} {d}, {first}, %{second}, 1{options};"
               : {outputs}
               : {", ".join(inputs)});
}}
"""
