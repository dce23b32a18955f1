// A token's scores and the weights of its choices, on the CPU.
#pragma once

#include <math.h>
#include <opforge/simd.h>

#include "scores.h"

// GCC 12 for aarch64 can crash on vectorising a loop of fmaxf.
inline float larger(float a, float b) { return b > a ? b : a; }

// Room for `count` floats in whole vectors.
inline int64_t padded(int64_t count) {
  return (count + opforge::simd::max_lanes - 1) & -opforge::simd::max_lanes;
}

// One thread's floats, which are on the stack if they are few.
class Scratch {
 public:
  explicit Scratch(int64_t count) : heap_(count > few ? new Line[count / line + 1] : nullptr) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { delete[] heap_; }

  float* data() { return reinterpret_cast<float*>(heap_ ? heap_ : stack_); }

 private:
  static constexpr int few = 2048, line = opforge::simd::max_lanes;
  struct alignas(line * sizeof(float)) Line {
    float items[line];
  };
  Line* heap_;
  Line stack_[few / line];
};

// The largest in the vectors that hold `count` floats, at least one.
template <typename Vec>
OPFORGE_INLINE inline float largest_in(const float* values, int64_t count) {
  Vec most = Vec::load(values);
  for (int64_t at = Vec::lanes; at < count; at += Vec::lanes)
    most = most.max(Vec::load(values + at));
  return most.largest();
}

// Fills the last vector with a logit that ranks last, and whose score of either kind is zero.
inline void pad(float* logits, int64_t count) {
  for (int64_t index = count; index < padded(count); ++index) logits[index] = -INFINITY;
}

// The same for floats that are yet to be written, in one store, and only as far as a Vec reads.
template <typename Vec>
OPFORGE_INLINE inline void pad_ahead(float* logits, int64_t count) {
  Vec(-INFINITY).store(logits + ((count - 1) & -Vec::lanes));
}

// Copies a row into padded floats.
template <typename Vec, typename T>
OPFORGE_INLINE inline void widen(const T* logits, int64_t count, float* wide) {
  int64_t index = 0;
  for (; index + Vec::lanes <= count; index += Vec::lanes) {
    Vec::load(logits + index).store(wide + index);
  }
  for (; index < count; ++index) wide[index] = logits[index];
  pad(wide, count);
}

// The logits of the chosen experts, padded in the same way.
template <typename Vec, typename T>
OPFORGE_INLINE inline void gather(const T* logits, const int64_t* ids, int64_t k, float* chosen) {
  pad_ahead<Vec>(chosen, k);
  for (int64_t choice = 0; choice < k; ++choice) chosen[choice] = logits[ids[choice]];
}

template <typename Vec>
OPFORGE_INLINE inline Vec sigmoid_of(const Vec& logit) {
  return Vec(1.0f) / (Vec(1.0f) + opforge::simd::exp(Vec(0.0f) - logit));
}

// A score is the sigmoid, or else exp(logit - largest), over the divisor.
struct Scores {
  float largest, divisor;
};

// Writes each padded logit's score before its division, and gives their sum.
template <typename Vec>
OPFORGE_INLINE inline float undivided(const float* logits, int64_t count, bool sigmoid,
                                      float largest, float* scores) {
  Vec sum(0.0f);
  for (int64_t at = 0; at < count; at += Vec::lanes) {
    const Vec logit = Vec::load(logits + at);
    const Vec score = sigmoid ? sigmoid_of(logit) : opforge::simd::exp(logit - Vec(largest));
    score.store(scores + at);
    sum = sum + score;
  }
  return sum.sum();
}

// The same for a softmax.
template <typename Vec>
OPFORGE_INLINE inline Scores undivided_softmax(const float* logits, int64_t count, float* scores) {
  const float largest = largest_in<Vec>(logits, count);
  return {largest, undivided<Vec>(logits, count, false, largest, scores)};
}

// Writes the weights of the chosen logits before their division, and gives the divisor.
// `row` is the whole row's softmax, which is read only if the weights are a plain part of that.
template <typename Vec>
OPFORGE_INLINE inline float undivided_weights(const float* chosen, int64_t k, bool sigmoid,
                                              bool normalize, Scores row, float* weights) {
  if (normalize && !sigmoid) return undivided_softmax<Vec>(chosen, k, weights).divisor;
  const float sum = undivided<Vec>(chosen, k, sigmoid, row.largest, weights);
  return normalize ? sum + sigmoid_epsilon : sigmoid ? 1.0f : row.divisor;
}
