// The sums of a softmax over one token's logits.
#pragma once

#include <math.h>
#include <opforge/simd.h>

// GCC 12 for aarch64 can crash on vectorising a loop of fmaxf.
inline float larger(float a, float b) { return b > a ? b : a; }

// The sum of exp(logit - largest).
template <typename Vec, typename T>
OPFORGE_INLINE inline float exponential_sum(const T* logits, int64_t count, float largest) {
  const int64_t whole = count - count % Vec::lanes;
  float sum = opforge::simd::sum<Vec>(whole, [=](auto at, const Vec& sum) OPFORGE_INLINE {
    return sum + opforge::simd::exp(at.load(logits) - Vec(largest));
  });
  for (int64_t index = whole; index < count; ++index) sum += expf(logits[index] - largest);
  return sum;
}

template <typename Vec, typename T>
OPFORGE_INLINE inline float largest_of(const T* logits, int64_t count) {
  Vec most(-INFINITY);
  int64_t index = 0;
  for (; index + Vec::lanes <= count; index += Vec::lanes)
    most = most.max(Vec::load(logits + index));
  float largest = most.largest();
  for (; index < count; ++index) largest = larger(largest, logits[index]);
  return largest;
}
