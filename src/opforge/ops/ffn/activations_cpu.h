// The gates' activations on a CPU's vectors.
#pragma once

#include <opforge/simd.h>

namespace simd = opforge::simd;

#define GATE_INLINE OPFORGE_INLINE inline

template <typename Vec>
GATE_INLINE Vec exponential(const Vec& x) {
  return simd::exp(x);
}

template <typename Vec>
GATE_INLINE Vec reciprocal(const Vec& x) {
  return Vec(1.0f) / x;
}

#include "activations.h"
