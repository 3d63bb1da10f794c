// What an exported launch function needs from CUDA's runtime, on the emulator.
#pragma once

typedef int cudaError_t;
typedef void* cudaStream_t;
enum { cudaSuccess, cudaFuncAttributeMaxDynamicSharedMemorySize };

inline emulator::Triple dim3(unsigned x, unsigned y, unsigned z) { return {x, y, z}; }

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel, int, int) {
  return cudaSuccess;
}

template <class... Pointers>
cudaError_t cudaLaunchKernel(void (*kernel)(Pointers...), emulator::Triple grid, emulator::Triple block,
                             void** arguments, int shared_bytes, cudaStream_t) {
  // A list in braces is evaluated from left to right.
  struct Call {
    Call(void (*kernel)(Pointers...), Pointers... pointers) { kernel(pointers...); }
  };
  static void (*launched)(Pointers...);
  static void** given;
  launched = kernel, given = arguments;
  emulator::launch(grid, block, shared_bytes, [] {
    void** next = given;
    Call{launched, *static_cast<Pointers*>(*next++)...};
  });
  return cudaSuccess;
}
