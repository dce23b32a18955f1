// What the norms' GPU kernels, forward and backward, share. The threads along x take one row.
#pragma once

#include <opforge/gpu.h>

#include "operands.h"

namespace gpu = opforge::gpu;

template <typename Operands>
bool all_packable(const Args& args) {
  const auto check = [](const Input& tensor) {
    return gpu::packable(tensor) ? ok : Status{OPFORGE_DECLINED};
  };
  return !Operands::each_input(args, check).failed();
}

// A pack of a weight or bias. Only layer_norm's may be absent, and are then all `absent`.
template <Norm Kind, int Size, typename T>
__device__ gpu::Packed<T, Size> load_vector(const T* vector, int at, float absent) {
  gpu::Pack<T, Size> filled;
#pragma unroll
  for (int i = 0; i < Size; ++i) filled[i] = absent;
  auto packed = opforge::bit_cast<gpu::Packed<T, Size>>(filled);
  if (Kind != Norm::layer || vector) packed.load(vector + at);
  return packed;
}

// Subtracts a row's mean from its elements, for layer_norm. For the other norms it does nothing.
template <typename T, Norm Kind>
class Centre {
 public:
  // each(visit) calls visit(x) on this thread's elements. share is 1 / hidden, and `turn` is
  // gpu::row_sum's, as it was last used.
  template <typename Each>
  __device__ Centre(float first_element, float share, const Each& each, int& turn) {
    if constexpr (Kind == Norm::layer) {
      const auto remaining_mean = [&] {
        float sum[1] = {0.0f};  // Dividing each term keeps it from overflowing.
        each([&](float x) { sum[0] = fmaf((*this)(x), share, sum[0]); });
        gpu::row_sum(sum, turn ^= 1);
        return sum[0];
      };
      mean_ = first_element;
      mean_ += remaining_mean();
      if constexpr (refines_mean<T>) mean_error_ = remaining_mean();
    }
  }

  __device__ float operator()(float x) const { return x - mean_ - mean_error_; }

 private:
  float mean_ = 0.0f, mean_error_ = 0.0f;
};
