// Vector code written once, with the instruction set chosen at run time.
//
//   simd::parallel_for(context, rows, grain, [&](auto isa, int64_t begin, int64_t end)
//   OPFORGE_INLINE {
//     using Vec = typename decltype(isa)::Vec;
//     ...
//   });
//
// The body is compiled once for each instruction set by being inlined into a function that
// targets it. Mark lambdas and helpers that handle a Vec with OPFORGE_INLINE: without it they are
// still right, but may be slow.
#pragma once

#include <opforge/kernel.h>
#include <stdlib.h>
#include <string.h>

#define OPFORGE_INLINE __attribute__((always_inline))

#include <opforge/simd/scalar.h>
#if defined(__x86_64__)
#include <opforge/simd/avx2.h>
#include <opforge/simd/avx512.h>
#elif defined(__aarch64__)
#include <opforge/simd/neon.h>
#endif

namespace opforge::simd {

// The most lanes that any instruction set has.
inline constexpr int max_lanes = 16;

enum class Level { scalar, neon, avx2, avx512 };

// The best that this processor has. OPFORGE_CPU_ISA=scalar or avx2 lowers it.
inline Level level() {
  static const Level chosen = [] {
    const char* limit = getenv("OPFORGE_CPU_ISA");
    if (limit && strcasecmp(limit, "scalar") == 0) return Level::scalar;
#if defined(__x86_64__)
    if (Avx512::supported() && !(limit && strcasecmp(limit, "avx2") == 0)) return Level::avx512;
    return Avx2::supported() ? Level::avx2 : Level::scalar;
#elif defined(__aarch64__)
    return Level::neon;
#else
    return Level::scalar;
#endif
  }();
  return chosen;
}

// Calls body(isa) on this thread.
template <typename Body>
void run(const Body& body) {
#if defined(__x86_64__)
  if (level() == Level::avx512) return Avx512::run(body);
  if (level() == Level::avx2) return Avx2::run(body);
#elif defined(__aarch64__)
  if (level() == Level::neon) return Neon::run(body);
#endif
  Scalar::run(body);
}

// Calls body(isa, begin, end) over [0, count) on the host's threads.
template <typename Body>
void parallel_for(const Context& context, int64_t count, int64_t grain, const Body& body) {
  context.parallel_for(count, grain, [&](int64_t begin, int64_t end) {
    run([&](auto isa) OPFORGE_INLINE { body(isa, begin, end); });
  });
}

// A grain that gives a thread enough rows to repay waking it.
inline int64_t grain_for(int64_t row_elements) { return ceil_div(32768, row_elements + 1); }

// e to the power of each lane, within a few units in the last place. Results that would be
// subnormal may be 0, those above 2.4e38 are infinity, and NaN stays NaN.
template <typename Vec>
OPFORGE_INLINE inline Vec exp(const Vec& exponent) {
  const Vec x = Vec(88.8f).min(Vec(-88.0f).max(exponent));
  const Vec rounder(12582912.0f);  // 1.5 * 2^23: adding it leaves no bits for a fraction.
  const Vec whole = x.fma(Vec(1.44269504f), rounder) - rounder;
  // ln 2 in two parts, so that the first product is exact.
  const Vec rest = whole.fma(Vec(2.12194440e-4f), whole.fma(Vec(-0.693359375f), x));
  Vec series = rest.fma(Vec(1.0f / 720), Vec(1.0f / 120)).fma(rest, Vec(1.0f / 24));
  series = series.fma(rest, Vec(1.0f / 6)).fma(rest, Vec(0.5f));
  return series.fma(rest, Vec(1.0f)).fma(rest, Vec(1.0f)) * whole.power_of_two();
}

// A whole vector's worth of a row, starting at `index`.
template <typename Vec>
struct Whole {
  int64_t index;
  static constexpr int count = Vec::lanes;

  template <typename T>
  OPFORGE_INLINE Vec load(const T* row) const {
    return Vec::load(row + index);
  }
  template <typename T>
  OPFORGE_INLINE void store(T* row, const Vec& value) const {
    value.store(row + index);
  }
};

// The last few elements of a row. The other lanes load as zero and are not stored.
template <typename Vec>
struct Part {
  int64_t index;
  int count;

  template <typename T>
  OPFORGE_INLINE Vec load(const T* row) const {
    T padded[Vec::lanes] = {};
    memcpy(padded, row + index, count * sizeof(T));
    return Vec::load(padded);
  }
  template <typename T>
  OPFORGE_INLINE void store(T* row, const Vec& value) const {
    T padded[Vec::lanes];
    value.store(padded);
    memcpy(row + index, padded, count * sizeof(T));
  }
};

// Calls step(at) along a row of `size` elements, `at` being a Whole or the final Part.
template <typename Vec, typename Step>
OPFORGE_INLINE inline void for_each(int64_t size, const Step step) {
  int64_t index = 0;
  for (; index + Vec::lanes <= size; index += Vec::lanes) step(Whole<Vec>{index});
  if (index < size) step(Part<Vec>{index, static_cast<int>(size - index)});
}

// Adds up a row through sum = step(at, sum). Four running sums hide the latency of addition.
template <typename Vec, typename Step>
OPFORGE_INLINE inline float sum(int64_t size, const Step step) {
  constexpr int lanes = Vec::lanes;
  Vec a(0.0f), b(0.0f), c(0.0f), d(0.0f);
  int64_t index = 0;
  for (; index + 4 * lanes <= size; index += 4 * lanes) {
    a = step(Whole<Vec>{index}, a);
    b = step(Whole<Vec>{index + lanes}, b);
    c = step(Whole<Vec>{index + 2 * lanes}, c);
    d = step(Whole<Vec>{index + 3 * lanes}, d);
  }
  for (; index + lanes <= size; index += lanes) a = step(Whole<Vec>{index}, a);
  if (index < size) b = step(Part<Vec>{index, static_cast<int>(size - index)}, b);
  return ((a + b) + (c + d)).sum();
}

}  // namespace opforge::simd
