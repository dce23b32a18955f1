// What the norms' CPU kernels, forward and backward, do to one row.
#pragma once

#include <math.h>
#include <opforge/simd.h>

#include "operands.h"

namespace simd = opforge::simd;

// Measures a row that is not empty, and then loads it normalised.
template <typename Vec, typename T, Norm Kind>
class NormedRow {
 public:
  OPFORGE_INLINE NormedRow(const T* x, int64_t hidden, float eps) : x_(x) {
    if constexpr (Kind == Norm::layer) {
      mean_ = x[0];
      mean_ += remaining_mean(hidden);
      if constexpr (refines_mean<T>) mean_error_ = remaining_mean(hidden);
    }
    const float squares = simd::sum<Vec>(hidden, [*this](auto at, const Vec& sum) OPFORGE_INLINE {
      const Vec value = centred(at);
      return value.fma(value, sum);
    });
    scale_ = 1.0f / sqrtf(squares / hidden + eps);
  }

  float scale() const { return scale_; }

  template <typename At>
  OPFORGE_INLINE Vec load(At at) const {
    return centred(at) * Vec(scale_);
  }

 private:
  // Lanes beyond the end of the row are zero.
  template <typename At>
  OPFORGE_INLINE Vec centred(At at) const {
    if constexpr (Kind != Norm::layer) return at.load(x_);
    static constexpr float inside[2 * simd::max_lanes] = {1, 1, 1, 1, 1, 1, 1, 1,
                                                          1, 1, 1, 1, 1, 1, 1, 1};
    const Vec rough = at.load(x_) - Vec(mean_);
    const Vec value = refines_mean<T> ? rough - Vec(mean_error_) : rough;
    return at.count == Vec::lanes ? value : value * Vec::load(inside + simd::max_lanes - at.count);
  }

  // Dividing each term keeps the sum from overflowing.
  OPFORGE_INLINE float remaining_mean(int64_t hidden) const {
    const float share = 1.0f / hidden;
    return simd::sum<Vec>(hidden, [*this, share](auto at, const Vec& sum)
                                      OPFORGE_INLINE { return centred(at).fma(Vec(share), sum); });
  }

  const T* x_;
  float mean_ = 0.0f, mean_error_ = 0.0f, scale_ = 1.0f;
};
