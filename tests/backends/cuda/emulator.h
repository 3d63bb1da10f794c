// What a kernel needs from CUDA, for a C++ compiler. It includes no system header, which keeps compiling quick.
#pragma once

namespace emulator {
struct Triple {
  unsigned x, y, z;
};
using Size = decltype(sizeof(0));

void barrier(int line);
unsigned long long shuffle(unsigned mask, unsigned long long bits, int gap, int line);
void poison_shared(void* start, Size bytes);  // has an effect once in each block
char* dynamic_shared();
// A copy's destination holds NaN until the thread awaits its group.
void start_copy(void* to, const void* from, Size bytes);
void commit_copies();
void await_copies(int pending);
void load_matrices(int count, bool transposes, int* to, const void* row);
enum Type { bf16, f16, tf32, s8, u8 };
void multiply(Type, Type, void* d, const int* a, const int* b);
// A wgmma reads shared memory and adds to its accumulators only when the thread awaits it.
void begin_products();
struct Tile {
  unsigned long long descriptor;
  bool transposes;
};
void start_product(Type, Type, int columns, void* d, Tile a, const int* words_of_a, Tile b);
void commit_products();
void await_products(int pending);
void launch(Triple grid, Triple block, Size shared_bytes, void (*kernel)());
void run_launches();  // written by the driver
extern void** buffers;

// Converts to whichever pointer the kernel's parameter is, or to a size.
struct Argument {
  int position;
  template <class T>
  operator T*() const {
    return static_cast<T*>(buffers[position]);
  }
  operator long long() const { return *static_cast<long long*>(buffers[position]); }
};

template <class T>
T shuffle_xor(unsigned mask, T value, int gap, int line) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = shuffle(mask, bits, gap, line);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}
}  // namespace emulator

extern emulator::Triple threadIdx, blockIdx;

#define __global__
#define __device__
#define __forceinline__ inline
#define __cvta_generic_to_shared(place) ((const char*)(place) - emulator::dynamic_shared())
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(n) __attribute__((aligned(n)))
#define __syncthreads() emulator::barrier(__LINE__)
#define __shfl_xor_sync(mask, value, gap) emulator::shuffle_xor(mask, value, gap, __LINE__)

template <int bytes>
void copy_async(void* to, const void* from, bool on, int read) {
  if (!on) return;
  struct alignas(bytes) Piece {
    char all[bytes];
  };
  // Both ends are touched here, where the sanitizers check their bounds and alignment.
  Piece piece{};
  for (int n = 0; n < read; ++n) piece.all[n] = static_cast<const Piece*>(from)->all[n];
  *static_cast<Piece*>(to) = piece;
  emulator::start_copy(to, &piece, bytes);
}
template <int count, int transposes>
void load_matrices(int* to, const void* row) {
  to[count - 1] = 0;
  emulator::load_matrices(count, transposes, to, row);
}
template <int pending>
void await_products() {
  emulator::await_products(pending);
}
using emulator::begin_products;
using emulator::commit_products;
inline void publish_shared() {}
template <int count, class T>
void pin(T*) {}
inline short to_float16(float x) { return __builtin_bit_cast(short, (_Float16)x); }
inline float from_float16(short bits) { return __builtin_bit_cast(_Float16, bits); }
using emulator::commit_copies;
template <int pending>
void await_copies() {
  emulator::await_copies(pending);
}

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

#define UNARY(name) extern "C" float name##f(float) noexcept; extern "C" double name(double) noexcept;
UNARY(exp) UNARY(log) UNARY(tanh) UNARY(erf) UNARY(sqrt) UNARY(sin) UNARY(cos) UNARY(floor) UNARY(fabs)
#undef UNARY
inline float __fsub_rn(float a, float b) { return a - b; }
extern "C" float fmodf(float, float) noexcept;
extern "C" double fmod(double, double) noexcept;
extern "C" float powf(float, float) noexcept;
extern "C" double pow(double, double) noexcept;
