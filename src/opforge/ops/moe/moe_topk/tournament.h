// The k best of n floats on the CPU, in n + k log n steps whatever their values.
//
// Each level of a tree holds the largest of every 64 floats in the level below. A choice walks down
// to the first float that equals the top, strikes it out, and mends the levels on the way back.
#pragma once

#include "../scores_cpu.h"

inline constexpr int fan = 64;

// The floats that a Tournament needs for `count` keys and their tree.
inline int64_t tournament_size(int64_t count) {
  return count <= fan
             ? padded(count)
             : opforge::ceil_div(count, fan) * fan + tournament_size(opforge::ceil_div(count, fan));
}

// The first of `count` floats that equals a finite value. One mask leaves no branch on where it is.
template <typename Vec>
OPFORGE_INLINE inline int place_of(float value, const float* keys, int count) {
  uint64_t differs = 0;
  for (int at = 0; at < count; at += Vec::lanes) {
    differs |= uint64_t{(Vec::load(keys + at) - Vec(value)).nonzero()} << at;
  }
  return __builtin_ctzll(~differs);
}

// Lowers one key by writing its whole vector. A vector load would wait for a narrower store.
template <typename Vec>
OPFORGE_INLINE inline void lower(float* keys, uint64_t place, float value) {
  constexpr float o = INFINITY;
  static constexpr float spared[] = {o, o, o, o, o, o, o, o, o, o, o, o, o, o, o, -o,
                                     o, o, o, o, o, o, o, o, o, o, o, o, o, o, o};
  const int lane = place % Vec::lanes;
  float* whole = keys + place - lane;
  Vec::load(whole).min(Vec::load(spared + 15 - lane).max(Vec(value))).store(whole);
}

// Writes the k best keys and their places, best first, in the order of a stable torch.sort.
class Tournament {
 public:
  // The keys are padded, and are overwritten. k calls of step() then make all the choices.
  template <typename Vec>
  OPFORGE_INLINE void start(float* keys, int64_t count, int k, float* best, int64_t* places) {
    const float unbounded =
        opforge::simd::sum<Vec>(padded(count), [=](auto at, const Vec& sum) OPFORGE_INLINE {
          return Vec(0.0f).max(at.load(keys)).fma(Vec(0.0f), sum);
        });
    levels_[0] = keys, best_ = best, places_ = places, k_ = k, made_ = 0;
    pad_ahead<Vec>(best, k);
    if (unbounded != 0.0f) choose_unbounded(count);
    for (depth_ = 0; count > fan; ++depth_) {
      const int64_t nodes = opforge::ceil_div(count, fan);
      float *below = levels_[depth_], *above = levels_[depth_ + 1] = below + nodes * fan;
      for (int64_t at = padded(count); at < nodes * fan; at += Vec::lanes) {
        Vec(-INFINITY).store(below + at);
      }
      for (int64_t at = 0; at < nodes; ++at) above[at] = largest_in<Vec>(below + at * fan, fan);
      pad(above, count = nodes);
    }
    width_ = count;
  }

  template <typename Vec>
  OPFORGE_INLINE void step() {
    if (made_ == k_) return;
    const int depth = depth_;
    float* top = levels_[depth];
    const float best = largest_in<Vec>(top, width_);
    if (best == -INFINITY) return choose_masked();
    uint64_t at = place_of<Vec>(best, top, width_);
    for (int level = depth - 1; level >= 0; --level) {
      at = at * fan + place_of<Vec>(best, levels_[level] + at * fan, fan);
    }
    best_[made_] = best, places_[made_++] = at;
    if (made_ == k_) return;
    float left = -INFINITY;
    for (int level = 0; level < depth; ++level) {
      lower<Vec>(levels_[level], at, left);
      at /= fan;
      left = largest_in<Vec>(levels_[level] + at * fan, fan);
    }
    lower<Vec>(top, at, left);
  }

 private:
  // The NaNs and then the infinities, which the tree cannot tell apart.
  __attribute__((noinline)) void choose_unbounded(int64_t count) {
    float* keys = levels_[0];
    for (int pass = 0; pass < 2; ++pass) {
      for (int64_t at = 0; at < count && made_ < k_; ++at) {
        if (pass == 0 ? !isnan(keys[at]) : keys[at] != INFINITY) continue;
        best_[made_] = keys[at], places_[made_++] = at, keys[at] = -INFINITY;
      }
    }
  }

  // All the remaining choices, when every key that is left is masked.
  __attribute__((noinline)) void choose_masked() {
    float* keys = levels_[0];
    for (int choice = 0; choice < made_; ++choice) keys[places_[choice]] = 0.0f;
    for (int64_t at = 0; made_ < k_; ++at) {
      best_[made_] = -INFINITY, places_[made_] = at;
      made_ += keys[at] == -INFINITY;
    }
  }

  float* levels_[5];  // 64^5 is the most experts.
  float* best_;
  int64_t* places_;
  int depth_, width_, k_, made_;
};
