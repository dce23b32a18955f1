// What the GPU kernels of the gates and their backward passes share. Each thread takes one pack.
#pragma once

#include <opforge/gpu.h>

#include <initializer_list>

#include "op.h"

namespace gpu = opforge::gpu;

constexpr int threads = 256;

#define GATE_INLINE __device__ inline

// A float with the members of a simd Vec that the activations use.
struct Lane {
  float value;

  GATE_INLINE explicit Lane(float each) : value(each) {}
  GATE_INLINE Lane operator+(Lane other) const { return Lane(value + other.value); }
  GATE_INLINE Lane operator-(Lane other) const { return Lane(value - other.value); }
  GATE_INLINE Lane operator*(Lane other) const { return Lane(value * other.value); }
  GATE_INLINE Lane fma(Lane factor, Lane addend) const {
    return Lane(fmaf(value, factor.value, addend.value));
  }
  GATE_INLINE Lane max(Lane other) const { return Lane(fmaxf(value, other.value)); }
  GATE_INLINE Lane min(Lane other) const { return Lane(fminf(value, other.value)); }
};

GATE_INLINE Lane exponential(Lane x) { return Lane(__expf(x.value)); }
GATE_INLINE Lane reciprocal(Lane x) { return Lane(__fdividef(1.0f, x.value)); }

#include "activations.h"

// activation(gate) * up, with the activation rounded first, as PyTorch's two operators do.
template <typename Activation, typename T, int Size>
GATE_INLINE gpu::Pack<T, Size> gated(const gpu::Pack<T, Size>& gate, const gpu::Pack<T, Size>& up) {
  gpu::Pack<T, Size> result;
#pragma unroll
  for (int i = 0; i < Size; ++i) {
    const Lane x(gate[i]);
    result[i] = T(Activation::at(x).value(x).value) * up[i];
  }
  return result;
}

template <typename T, int Size>
struct Gradients {
  gpu::Pack<T, Size> gate, up, result;  // The last is the forward pass's, which costs little here.
};

template <typename Activation, typename T, int Size>
GATE_INLINE Gradients<T, Size> gradients(const gpu::Pack<T, Size>& dy,
                                         const gpu::Pack<T, Size>& gate,
                                         const gpu::Pack<T, Size>& up) {
  Gradients<T, Size> found;
#pragma unroll
  for (int i = 0; i < Size; ++i) {
    const Lane x(gate[i]);
    const Opening<Lane> opening = Activation::at(x);
    found.gate[i] = dy[i] * opening.slope(x).value * up[i];
    found.up[i] = dy[i] * opening.value(x).value;
    found.result[i] = T(opening.value(x).value) * up[i];
  }
  return found;
}

// An input whose rows may be spaced apart, as the halves of one packed projection are.
template <typename T>
struct Rows {
  const T* data;
  int64_t gap;  // Elements between the end of a row and the start of the next.

  explicit Rows(const Input& tensor)
      : data(tensor.data<T>()), gap(tensor.ndim() ? tensor.row_stride() - tensor.size(-1) : 0) {}

  template <int Size>
  __device__ gpu::Pack<T, Size> load(int64_t index, unsigned row) const {
    return gpu::load<Size>(data + index + row * gap);
  }
};

struct Extent {
  int64_t packs;
  unsigned packs_per_row;  // Zero if no input has gaps.

  __device__ unsigned row_of(int64_t pack) const {
    return packs_per_row ? static_cast<unsigned>(pack) / packs_per_row : 0;
  }
};

__device__ inline int64_t own_pack() { return int64_t{blockIdx.x} * threads + threadIdx.x; }

template <typename T>
struct Layout {
  static constexpr bool strided = true;
  Extent extent;
  bool packed;

  unsigned blocks() const { return opforge::ceil_div(extent.packs, threads); }

  Status arrange(Plan& plan, std::initializer_list<const Input*> tensors) {
    const Input& first = **tensors.begin();
    bool dense = true, aligned = true, rows_packable = first.ndim() > 0;
    for (const Input* tensor : tensors) {
      const bool has_gaps = !tensor->contiguous();
      if (has_gaps && (tensor->row_stride() < 0 || first.numel() > UINT32_MAX)) {
        return plan.copy(*tensor);
      }
      dense &= !has_gaps;
      aligned &= tensor->alignment() >= 16;
      rows_packable = rows_packable && gpu::packable(*tensor);
    }
    packed = dense ? aligned && first.numel() % gpu::widest<T> == 0 : rows_packable;
    const int size = packed ? gpu::widest<T> : 1;
    extent = {first.numel() / size, dense ? 0 : static_cast<unsigned>(first.size(-1) / size)};
    return extent.packs / threads < INT32_MAX ? ok : plan.decline("has too large a grid");
  }
};
