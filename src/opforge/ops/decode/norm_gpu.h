// rms_norm, for kernels that apply it to their input.
#pragma once

#include <opforge/gpu.h>

struct Norm {
  float eps, offset;
  bool round_first;

  template <typename Arguments>
  static Norm of(const Arguments& args) {
    return {static_cast<float>(args.eps), static_cast<float>(args.offset), args.round_first};
  }

  __device__ float factor(float squares, int width) const { return rsqrtf(squares / width + eps); }

  template <typename T>
  __device__ T apply(T x, float factor, T weight) const {
    const float normed = float{x} * factor;
    return (round_first ? float{T(normed)} : normed) * (offset + float{weight});
  }
};
