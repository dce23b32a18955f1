// The matrix instruction of NVIDIA's tensor cores since Ampere, for 16-bit elements in registers.
#pragma once

#include <opforge/gpu.h>

#include <type_traits>

namespace gpu = opforge::gpu;

namespace tensor_cores {

using Piece = gpu::Pack<uint32_t, 4>;

template <typename T>
constexpr bool is_half = std::is_same_v<T, opforge::half>;

template <typename T>
__device__ Piece load_piece(const T* address) {
  return *reinterpret_cast<const Piece*>(address);
}

// Words hold pairs of T. Lane 4g + t gives four columns of one matrix's rows g (upper) and g + 8
// (lower), and of row g of x. It gets the sums of upper and then lower with rows 2t and 2t + 1 of
// x.
template <typename T>
__device__ void mma(float (&sums)[4], const uint32_t* upper, const uint32_t* lower,
                    const uint32_t* x) {
#if __CUDA_ARCH__ >= 800
#define MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(x[0]), "r"(x[1]))
  if constexpr (is_half<T>) {
    MMA("f16");
  } else {
    MMA("bf16");
  }
#undef MMA
#endif
}

// Whether the code that this device would run for the kernel has the instruction.
template <typename Kernel>
bool available(Kernel kernel) {
  cudaFuncAttributes traits;
  return cudaFuncGetAttributes(&traits, kernel) == gpu::success && traits.ptxVersion >= 80;
}

}  // namespace tensor_cores
