// How the CPU kernels here take their inputs and give their results. They compute on rows of
// floats, so that only these conversions are compiled for every dtype and instruction set.
#pragma once

#include <initializer_list>

#include "../norm/row_cpu.h"

// The kernels are strided, because a weight in a mapped file need not be aligned, and must not be
// copied for that. This asks for a copy only of a tensor whose last axis is not dense.
inline Status require_dense(Plan& plan, std::initializer_list<Input> tensors) {
  for (const Input& tensor : tensors) {
    if (tensor && tensor.size(-1) > 1 && tensor.stride(-1) != 1 && tensor.numel() > 0) {
      return plan.copy(tensor);
    }
  }
  return ok;
}

// Widens a row to floats: the row itself, or with a weight what rms_norm would make of it.
template <typename T>
__attribute__((noinline)) void widen(const T* x, int64_t width, float* out,
                                     const T* weight = nullptr, float eps = 0.0f,
                                     float offset = 0.0f, bool round_first = false) {
  simd::run([=](auto isa) OPFORGE_INLINE {
    using Vec = typename decltype(isa)::Vec;
    if (!weight) {
      return simd::for_each<Vec>(width, [=](auto at) OPFORGE_INLINE { at.store(out, at.load(x)); });
    }
    const NormedRow<Vec, T, Norm::rms> normed(x, width, eps);
    simd::for_each<Vec>(width, [=](auto at) OPFORGE_INLINE {
      const Vec value = normed.load(at), factor = at.load(weight) + Vec(offset);
      at.store(out, ((round_first ? value.rounded(T{}) : value) * factor).rounded(T{}));
    });
  });
}

template <typename T>
__attribute__((noinline)) void narrow(const float* x, int64_t width, T* out) {
  simd::run([=](auto isa) OPFORGE_INLINE {
    using Vec = typename decltype(isa)::Vec;
    simd::for_each<Vec>(width, [=](auto at) OPFORGE_INLINE { at.store(out, at.load(x)); });
  });
}
