// opforge::simd with faults in it, for kernels that are otherwise the library's own. One build
// holds them all: PLANTED_FAULT="NUMBER SIZE COLUMN" chooses one at each launch.
#pragma once

#include <math.h>
#include <opforge/simd.h>
#include <stdio.h>

namespace faulty {

using namespace opforge::simd;

enum Fault {
  none,
  scales_a_column,
  scales_the_tail,
  zeroes_small_results,
  adds_an_offset,
  rounds_through_half,
  flushes_small_inputs,
  saturates_large_inputs,
  misses_the_last_input,
  pads_with_rubbish,
  sums_in_bfloat16,
  cuts_long_sums_short,
  exp_is_rough,
  exp_underflows_early,
  leaves_the_last_result,
  writes_one_too_many,
};

inline int fault;
inline float size;
inline long column;

inline void choose_fault() {
  const char* text = getenv("PLANTED_FAULT");
  if (!text || sscanf(text, "%d %f %ld", &fault, &size, &column) != 3) fault = none;
}

__attribute__((noinline)) inline void spoil_inputs(float* lanes, int count, int width) {
  for (int lane = 0; lane < count; ++lane) {
    float& value = lanes[lane];
    if (fault == flushes_small_inputs && fabsf(value) < size) value = 0;
    if (fault == saturates_large_inputs && fabsf(value) > size) value = copysignf(size, value);
  }
  if (fault == misses_the_last_input && count < width) lanes[count - 1] = 0;
  if (fault == pads_with_rubbish && count < width) lanes[count] = size;
}

__attribute__((noinline)) inline void spoil_results(float* lanes, int count, int64_t index,
                                                    bool tail) {
  for (int lane = 0; lane < count; ++lane) {
    float& value = lanes[lane];
    if (fault == scales_a_column && index + lane == column) value *= 1 + size;
    if (fault == scales_the_tail && tail) value *= 1 + size;
    if (fault == zeroes_small_results && fabsf(value) < size) value = 0;
    if (fault == adds_an_offset) value += size;
    if (fault == rounds_through_half) value = opforge::half(value);
  }
}

template <typename Vec, typename At>
struct Spoilt : At {
  template <typename T>
  OPFORGE_INLINE Vec load(const T* row) const {
    float lanes[Vec::lanes];
    At::load(row).store(lanes);
    spoil_inputs(lanes, this->count, Vec::lanes);
    return Vec::load(lanes);
  }

  template <typename T>
  OPFORGE_INLINE void store(T* row, const Vec& value) const {
    const bool tail = this->count < Vec::lanes;
    const int extra = (fault == writes_one_too_many) - (fault == leaves_the_last_result);
    float lanes[Vec::lanes];
    value.store(lanes);
    spoil_results(lanes, this->count, this->index, tail);
    Part<Vec>{this->index, this->count + tail * extra}.store(row, Vec::load(lanes));
  }
};

template <typename Vec, typename Step>
OPFORGE_INLINE inline void for_each(int64_t count, const Step step) {
  opforge::simd::for_each<Vec>(
      count, [&](auto at) OPFORGE_INLINE { step(Spoilt<Vec, decltype(at)>{at}); });
}

template <typename Vec, typename Step>
OPFORGE_INLINE inline float sum(int64_t count, const Step step) {
  if (fault == cuts_long_sums_short && count > 64) count -= 1;
  return opforge::simd::sum<Vec>(count, [&](auto at, const Vec& before) OPFORGE_INLINE {
    const Vec after = step(Spoilt<Vec, decltype(at)>{at}, before);
    return fault == sums_in_bfloat16 ? after.rounded(opforge::bfloat16{}) : after;
  });
}

template <typename Vec>
OPFORGE_INLINE inline Vec exp(const Vec& exponent) {
  float given[Vec::lanes], lanes[Vec::lanes];
  exponent.store(given);
  opforge::simd::exp(exponent).store(lanes);
  for (int lane = 0; lane < Vec::lanes; ++lane) {
    if (fault == exp_is_rough && isfinite(given[lane])) lanes[lane] *= 1 + size * sinf(given[lane]);
    if (fault == exp_underflows_early && given[lane] < -size) lanes[lane] = 0;
  }
  return Vec::load(lanes);
}

template <typename Body>
void parallel_for(const opforge::Context& context, int64_t count, int64_t grain, const Body& body) {
  choose_fault();
  opforge::simd::parallel_for(context, count, grain, body);
}

}  // namespace faulty
