// A few rows of floats times a matrix that is read from memory once.
#pragma once

#include <opforge/simd.h>

#include <type_traits>

namespace simd = opforge::simd;

// Dense rows that may be spaced apart.
template <typename T>
struct Matrix {
  T* data;
  int64_t rows, stride;

  T* operator[](int64_t row) const { return data + row * stride; }
  Matrix slice(int64_t first, int64_t count) const { return {(*this)[first], count, stride}; }
  operator Matrix<const T>() const { return {data, rows, stride}; }
};

constexpr int cache_line = 64;

// The address need not be valid.
OPFORGE_INLINE inline void prefetch(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes));
}

// A tile of 4 by 3 sums and its operands fill AVX2's sixteen registers.
constexpr int streams = 4, tile_rows = 3;

// Where to prefetch: `ahead` bytes into each stream's row, and `step` more for each line that a
// tile reads. Several tiles read one row, so they share the fetching of the next, and memory stays
// busy.
struct Prefetcher {
  static constexpr int lead = 512;  // On Zen 3, 256 does as well, and 1024 is up to 10% slower.
  int64_t ahead, step;

  Prefetcher(int64_t tiles, int64_t row_bytes)
      : ahead(tiles > 1 ? lead + row_bytes : lead), step(opforge::ceil_div(cache_line, tiles)) {}
};

// Calls body(first, size) on tiles that cover `rows`, with the size as a constant. Four rows go
// as two and two, which is faster than three and one.
template <typename Body>
OPFORGE_INLINE inline void for_each_tile(int64_t rows, const Body& body) {
  if (rows == 1) return body(0, std::integral_constant<int, 1>{});
  int64_t row = 0;
  for (; rows - row == tile_rows || rows - row > tile_rows + 1; row += tile_rows) {
    body(row, std::integral_constant<int, tile_rows>{});
  }
  for (; row < rows; row += 2) body(row, std::integral_constant<int, 2>{});
}

// Sets sums[r][at[s]] to the product of x[r] and weights[at[s]] over `width`, a number of whole
// vectors.
template <typename Vec, int Rows, typename W>
OPFORGE_INLINE inline void multiply_tile(Matrix<const float> x, Matrix<const W> weights,
                                         const int64_t (&at)[streams], int64_t width,
                                         Prefetcher& prefetcher, Matrix<float> sums) {
  const Vec zero(0.0f);
  Vec total[tile_rows][streams] = {
      {zero, zero, zero, zero}, {zero, zero, zero, zero}, {zero, zero, zero, zero}};
  const W* weight[streams] = {weights[at[0]], weights[at[1]], weights[at[2]], weights[at[3]]};
  const auto step = [&](int64_t column) OPFORGE_INLINE {
#pragma GCC unroll 4
    for (int stream = 0; stream < streams; ++stream) {
      const Vec part = Vec::load(weight[stream] + column);
#pragma GCC unroll 3
      for (int row = 0; row < Rows; ++row) {
        total[row][stream] = part.fma(Vec::load(x[row] + column), total[row][stream]);
      }
    }
  };

  constexpr int line = cache_line / sizeof(W);
  int64_t column = 0;
  if constexpr (Vec::lanes > 1) {
    for (; column + line <= width; column += line) {
      for (const W* each : weight) prefetch(each, prefetcher.ahead);
      prefetcher.ahead += prefetcher.step;
#pragma GCC unroll 2
      for (int offset = 0; offset < line; offset += Vec::lanes) step(column + offset);
    }
  }
#pragma GCC unroll 1
  for (; column < width; column += Vec::lanes) step(column);

#pragma GCC unroll 3
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int stream = 0; stream < streams; ++stream) {
      sums[row][at[stream]] = total[row][stream].sum();
    }
  }
}

// Sets sums[r][n] to the product of x[r] and weights[n] over `width` columns. x has a row or more.
//
// A tile takes one row from each quarter of the weights, so that memory is read as four sequential
// streams: on Zen 3, 1.7 times as fast as four neighbouring rows. The function is not inlined, so
// that it is compiled once for each W.
template <typename W>
__attribute__((noinline)) void multiply(Matrix<const float> x, Matrix<const W> weights,
                                        int64_t width, Matrix<float> sums) {
  simd::run([=](auto isa) OPFORGE_INLINE {
    using Vec = typename decltype(isa)::Vec;
    const int64_t quarter = opforge::ceil_div(weights.rows, streams);
    const int64_t whole = width - width % Vec::lanes;
    const Prefetcher start(opforge::ceil_div(x.rows, tile_rows), weights.stride * sizeof(W));
    for (int64_t first = 0; first < quarter; ++first) {
      Prefetcher prefetcher = start;
      int64_t at[streams];
      for (int stream = 0; stream < streams; ++stream) {
        at[stream] = opforge::clamp(first + stream * quarter, 0, weights.rows - 1);
      }
      for_each_tile(x.rows, [&](int64_t row, auto size) OPFORGE_INLINE {
        multiply_tile<Vec, size()>(x.slice(row, size), weights, at, whole, prefetcher,
                                   sums.slice(row, size));
      });
    }
    if (whole == width) return;
    for (int64_t index = 0; index < weights.rows; ++index) {
      const simd::Part<Vec> rest{whole, static_cast<int>(width - whole)};
      const Vec part = rest.load(weights[index]);
      for (int64_t row = 0; row < x.rows; ++row) {
        sums[row][index] += (part * rest.load(x[row])).sum();
      }
    }
  });
}
