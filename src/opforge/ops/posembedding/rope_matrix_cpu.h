// Every launch reads the matrix. If no output column has more than one source, each output vector
// becomes a short sum of terms: a window of the row, permuted in a register and weighted. Rotary
// layouts need one term, or two where blocks meet. Any other matrix is multiplied out.
#pragma once

#include <opforge/simd.h>

#include "rope_matrix_layout.h"

namespace simd = opforge::simd;

struct Term {
  int32_t lane[simd::max_lanes];
  float weight[simd::max_lanes];
  int32_t window;    // The first input column that it loads.
  int32_t column;    // The first output column that it adds to.
  bool last;         // For this output vector.
  bool starts_four;  // It and the next three are each all of one of four adjacent vectors.
};

struct Sources {
  int32_t column[max_width];
  float weight[max_width];
};

// False if an output column has several sources.
template <typename Vec, Direction direction, typename T>
OPFORGE_INLINE inline bool find_sources(const Operands<T>& in, Sources& sources) {
  constexpr bool forward = direction == Direction::forward;
  for (int j = 0; j < in.width; ++j) sources.column[j] = j, sources.weight[j] = 0.0f;
  bool sparse = true;
  for (int i = 0; i < in.width && sparse; ++i) {
    const T* row = in.matrix + i * (forward ? in.from_stride : in.to_stride);
    simd::for_each<Vec>(in.width, [&](auto at) OPFORGE_INLINE {
      for (unsigned lanes = at.load(row).nonzero(); lanes != 0; lanes &= lanes - 1) {
        const int j = at.index + __builtin_ctz(lanes), to = forward ? j : i;
        sparse &= sources.weight[to] == 0.0f;
        sources.column[to] = forward ? i : j;
        sources.weight[to] = row[j];
      }
    });
  }
  return sparse;
}

// Gives the number of terms. A ragged row's last vector overlaps the one before it.
inline int make_terms(const Sources& sources, int width, int lanes, Term* terms) {
  int count = 0;
  for (int start = 0; start < width; start += lanes) {
    const int column = opforge::clamp(start, 0, width - lanes);
    const int32_t* from = sources.column + column;
    for (unsigned open = (1u << lanes) - 1; open != 0;) {
      Term& term = terms[count++] = Term{{}, {}, width - lanes, column, false, false};
      for (int i = 0; i < lanes; ++i) {
        if (open >> i & 1 && from[i] < term.window) term.window = from[i];
      }
      for (int i = 0; i < lanes; ++i) {
        if (!(open >> i & 1) || from[i] >= term.window + lanes) continue;
        term.lane[i] = from[i] - term.window;
        term.weight[i] = sources.weight[column + i];
        open &= ~(1u << i);
      }
      term.last = open == 0;
    }
  }
  for (int i = 0; i + 3 < count; ++i) {
    terms[i].starts_four = terms[i + 3].last && terms[i + 3].column == terms[i].column + 3 * lanes;
  }
  return count;
}

template <typename T, Direction direction, Input Args::* input>
struct Rotation {
  static constexpr bool strided = true;
  static constexpr bool forward = direction == Direction::forward;
  // Every head meets a tile's rows of the tables before they leave the cache.
  static constexpr int64_t tile_rows = 64;

  // Some rows of one head.
  struct Tile {
    const T *x, *sin, *cos;
    T* out;
    int64_t rows, x_stride, sin_stride, cos_stride, width;

    OPFORGE_INLINE void advance(int64_t count) {
      x += count * x_stride, sin += count * sin_stride, cos += count * cos_stride;
      out += count * width, rows -= count;
    }

    // What the matrix is applied to.
    template <typename At>
    OPFORGE_INLINE auto operand(At at) const {
      return forward ? at.load(x) : at.load(x) * at.load(sin);
    }

    // The output, given the matrix's product as moved * weight.
    template <typename At, typename Vec>
    OPFORGE_INLINE Vec result(At at, const Vec& moved, const Vec& weight) const {
      return moved.fma(forward ? weight * at.load(sin) : weight, at.load(x) * at.load(cos));
    }
  };

  Status plan(const Args& args, Plan& plan) {
    const int64_t width = (args.*input).size(3);
    if (width > max_width) return plan.decline("takes rows of at most %d", max_width);
    const uint64_t terms = (width + simd::max_lanes) * sizeof(Term);
    const uint64_t matrix = width * padded(width) * sizeof(float);
    plan.set_workspace(terms > matrix ? terms : matrix);
    return require_dense_rows(args, args.*input, plan);
  }

  Status launch(const Args& args, const Context& context) const {
    if (args.out.numel() == 0) return ok;
    const Operands<T> in(args, args.*input, direction);
    Term* terms = context.workspace<Term>();
    int count = 0;
    simd::run([&](auto isa) OPFORGE_INLINE {
      using Vec = typename decltype(isa)::Vec;
      Sources sources;
      if (in.width >= Vec::lanes && find_sources<Vec, direction>(in, sources)) {
        count = make_terms(sources, in.width, Vec::lanes, terms);
      }
    });
    if (count > 0) {
      each_tile(in, context, [=](auto isa, Tile tile) OPFORGE_INLINE {
        permute<typename decltype(isa)::Vec>(tile, terms, count);
      });
      return ok;
    }

    float* matrix = context.workspace<float>();
    const int64_t stride = padded(in.width);
    for (int k = 0; k < in.width; ++k) {
      for (int j = 0; j < stride; ++j) {
        matrix[k * stride + j] =
            j < in.width ? float(in.matrix[k * in.from_stride + j * in.to_stride]) : 0.0f;
      }
    }
    each_tile(in, context, [=](auto isa, Tile tile) OPFORGE_INLINE {
      multiply<typename decltype(isa)::Vec>(tile, matrix);
    });
    return ok;
  }

 private:
  static int64_t padded(int64_t width) {
    return opforge::ceil_div(width, 2 * simd::max_lanes) * 2 * simd::max_lanes;
  }

  template <typename Body>
  static void each_tile(const Operands<T>& in, const Context& context, const Body& body) {
    const int64_t planes = in.batch * in.heads, tiles = opforge::ceil_div(in.length, tile_rows);
    const int64_t grain = simd::grain_for(opforge::clamp(in.length, 1, tile_rows) * in.width);
    const auto run = [&](auto isa, int64_t begin, int64_t end) OPFORGE_INLINE {
      for (int64_t item = begin; item < end; ++item) {
        const int64_t plane = item % planes, first = item / planes * tile_rows;
        const T* x = in.x + plane / in.heads * in.batch_stride + plane % in.heads * in.head_stride;
        Tile tile{x,         in.sin,        in.cos,        in.out + plane * in.length * in.width,
                  in.length, in.row_stride, in.sin_stride, in.cos_stride,
                  in.width};
        tile.advance(first);
        tile.rows = opforge::clamp(tile.rows, 0, tile_rows);
        body(isa, tile);
      }
    };
    simd::parallel_for(context, tiles * planes, grain, run);
  }

  template <typename Vec>
  OPFORGE_INLINE static void permute(Tile row, const Term* terms, int count) {
    using At = simd::Whole<Vec>;
    const auto moved = [&](const Term* term) OPFORGE_INLINE {
      return row.operand(At{term->window}).permuted(term->lane);
    };
    for (; row.rows > 0; row.advance(1)) {
      for (const Term* term = terms; term != terms + count; ++term) {
        if (term->starts_four) {
          // One vector's chain of steps is too long for the processor to overlap with the next.
          // Writing four side by side is 20% faster in bfloat16 on Zen 3.
          Vec four[4] = {moved(term), moved(term + 1), moved(term + 2), moved(term + 3)};
          const int64_t column = term->column;
#pragma GCC unroll 4
          for (int i = 0; i < 4; ++i) {
            four[i] = row.result(At{column + i * Vec::lanes}, four[i], Vec::load(term[i].weight));
          }
#pragma GCC unroll 4
          for (int i = 0; i < 4; ++i) four[i].store(row.out + column + i * Vec::lanes);
          term += 3;
          continue;
        }
        Vec product = moved(term) * Vec::load(term->weight);
        while (!term->last) {
          ++term;
          product = moved(term).fma(Vec::load(term->weight), product);
        }
        const At at{term->column};
        at.store(row.out, row.result(at, product, Vec(1.0f)));
      }
    }
  }

  // Four rows by two vectors at a time: eight sums that stay in registers.
  template <typename Vec>
  OPFORGE_INLINE static void multiply(Tile tile, const float* matrix) {
    constexpr int lanes = Vec::lanes;
    const int64_t width = tile.width, stride = padded(width);
    float operands[4][max_width] = {}, products[4][max_width];
    while (tile.rows > 0) {
      const int rows = opforge::clamp(tile.rows, 0, 4);
      Tile row = tile;
      for (int r = 0; r < rows; ++r, row.advance(1)) {
        simd::for_each<Vec>(
            width, [&](auto at) OPFORGE_INLINE { at.store(operands[r], row.operand(at)); });
      }
      for (int j = 0; j < width; j += 2 * lanes) {
        const Vec zero(0.0f);
        Vec low[4] = {zero, zero, zero, zero}, high[4] = {zero, zero, zero, zero};
        for (int k = 0; k < width; ++k) {
          const float* weights = matrix + k * stride + j;
          const Vec low_weights = Vec::load(weights), high_weights = Vec::load(weights + lanes);
#pragma GCC unroll 4
          for (int r = 0; r < 4; ++r) {
            const Vec value(operands[r][k]);
            low[r] = value.fma(low_weights, low[r]);
            high[r] = value.fma(high_weights, high[r]);
          }
        }
#pragma GCC unroll 4
        for (int r = 0; r < 4; ++r)
          low[r].store(products[r] + j), high[r].store(products[r] + j + lanes);
      }
      for (int r = 0; r < rows; ++r, tile.advance(1)) {
        simd::for_each<Vec>(width, [&](auto at) OPFORGE_INLINE {
          at.store(tile.out, tile.result(at, at.load(products[r]), Vec(1.0f)));
        });
      }
    }
  }
};
