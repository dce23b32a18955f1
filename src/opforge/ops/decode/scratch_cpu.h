// Floats that last for one launch. A few are kept on the stack, since a decoding step makes
// hundreds of calls and a workspace costs each of them an allocation.
#pragma once

#include <opforge/simd.h>

#include "op.h"

class Scratch {
 public:
  static void reserve(Plan& plan, int64_t floats) {
    if (floats > capacity) plan.set_workspace(floats * sizeof(float));
  }

  // The distance between rows of this width that keeps each one aligned.
  static int64_t padded(int64_t width) {
    return opforge::ceil_div(width, opforge::simd::max_lanes) * opforge::simd::max_lanes;
  }

  // `floats` is what the plan reserved.
  Scratch(const Context& context, int64_t floats)
      : data(floats > capacity ? context.workspace<float>() : nearby_) {}
  Scratch(const Scratch&) = delete;

  float* const data;

 private:
  static constexpr int64_t capacity = 4096;
  alignas(64) float nearby_[capacity];
};
