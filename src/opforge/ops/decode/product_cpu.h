// A few rows of floats times a matrix that is read from memory once.
#pragma once

#include <opforge/simd.h>

#include <type_traits>
#include <utility>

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

// Three rows of four sums, and their operands, fill AVX2's sixteen registers.
constexpr int tile_rows = 3;

// Sums for the compiler to keep in registers.
template <typename Vec, int Rows, int Columns>
struct Tile {
  Vec sums[Rows][Columns];

  OPFORGE_INLINE Tile() : Tile(std::make_index_sequence<Rows * Columns>{}) {}
  template <size_t... Each>
  OPFORGE_INLINE Tile(std::index_sequence<Each...>) : sums{(void(Each), Vec(0.0f))...} {}
};

// Where to prefetch: `ahead` bytes into each stream's row, and `step` more for each line that a
// tile reads. Several tiles read one row, so they share the fetching of the next, and memory stays
// busy.
struct Prefetcher {
  static constexpr int lead = 320;  // Tuned on Zen 3, as are the numbers of streams.
  int64_t ahead, step;

  Prefetcher(int64_t tiles, int64_t row_bytes)
      : ahead(tiles > 1 ? lead + row_bytes : lead), step(opforge::ceil_div(cache_line, tiles)) {}
};

// Calls body(first, size) on tiles that cover two or more rows, with the size as a constant. Four
// rows go as two and two, so that no tile has just one.
template <typename Body>
OPFORGE_INLINE inline void for_each_tile(int64_t rows, const Body& body) {
  int64_t row = 0;
  for (; rows - row == tile_rows || rows - row > tile_rows + 1; row += tile_rows) {
    body(row, std::integral_constant<int, tile_rows>{});
  }
  for (; row < rows; row += 2) body(row, std::integral_constant<int, 2>{});
}

// Sets sums[r][at[s]] to the product of x[r] and weights[at[s]] over `width`, a number of whole
// vectors.
template <typename Vec, int Rows, int Streams, typename W>
OPFORGE_INLINE inline void multiply_tile(Matrix<const float> x, Matrix<const W> weights,
                                         const int64_t (&at)[Streams], int64_t width,
                                         Prefetcher& prefetcher, Matrix<float> sums) {
  Tile<Vec, Rows, Streams> tile;
  const W* weight[Streams];
  for (int stream = 0; stream < Streams; ++stream) weight[stream] = weights[at[stream]];
  const auto step = [&](int64_t column) OPFORGE_INLINE {
#pragma GCC unroll 6
    for (int stream = 0; stream < Streams; ++stream) {
      const Vec part = Vec::load(weight[stream] + column);
#pragma GCC unroll 3
      for (int row = 0; row < Rows; ++row) {
        tile.sums[row][stream] = part.fma(Vec::load(x[row] + column), tile.sums[row][stream]);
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
#pragma GCC unroll 6
    for (int stream = 0; stream < Streams; ++stream) {
      sums[row][at[stream]] = tile.sums[row][stream].sum();
    }
  }
}

// Cuts the rows into equal streams, and calls body(at) with the next row of each. The last row
// repeats to fill them. A Zen 3 core reads such streams about 1.6 times as fast as it reads tiles
// of neighbouring rows.
template <int Streams, typename Body>
OPFORGE_INLINE inline void in_streams(int64_t rows, const Body& body) {
  const int64_t length = opforge::ceil_div(rows, Streams);
  for (int64_t first = 0; first < length; ++first) {
    int64_t at[Streams];
    for (int stream = 0; stream < Streams; ++stream) {
      at[stream] = opforge::clamp(first + stream * length, 0, rows - 1);
    }
    body(at);
  }
}

// Sets sums[r][n] to the product of x[r] and weights[n] over `width` columns. It is not inlined, so
// that it is compiled once for each W.
template <typename W>
__attribute__((noinline)) void multiply(Matrix<const float> x, Matrix<const W> weights,
                                        int64_t width, Matrix<float> sums) {
  simd::run([=](auto isa) OPFORGE_INLINE {
    using Vec = typename decltype(isa)::Vec;
    const int64_t whole = width - width % Vec::lanes;
    if (x.rows == 1) {
      in_streams<6>(weights.rows, [&](const auto& at) OPFORGE_INLINE {
        Prefetcher prefetcher(1, 0);
        multiply_tile<Vec, 1>(x, weights, at, whole, prefetcher, sums);
      });
    } else {
      const Prefetcher start(opforge::ceil_div(x.rows, tile_rows), weights.stride * sizeof(W));
      in_streams<4>(weights.rows, [&](const auto& at) OPFORGE_INLINE {
        Prefetcher prefetcher = start;
        for_each_tile(x.rows, [&](int64_t row, auto size) OPFORGE_INLINE {
          multiply_tile<Vec, size()>(x.slice(row, size), weights, at, whole, prefetcher,
                                     sums.slice(row, size));
        });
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
