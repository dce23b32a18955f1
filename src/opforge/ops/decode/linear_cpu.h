// What the CPU kernels of decode_linear and decode_gated_linear share.
#pragma once

#include "product_cpu.h"
#include "rows_cpu.h"
#include "scratch_cpu.h"

// A block of the result, whose sums a thread keeps on its stack.
struct Block {
  static constexpr int most_rows = 8, most_columns = 512;
  using Sums = float[most_rows][most_columns];

  int64_t row, rows, column, columns;
};

inline void scale(float* sums, const float* factors, int64_t count) {
  for (int64_t index = 0; index < count; ++index) sums[index] *= factors[index];
}

template <typename T>
void add(float* sums, const T* terms, int64_t count) {
  float wide[Block::most_columns];
  widen(terms, count, wide);
  for (int64_t index = 0; index < count; ++index) sums[index] += wide[index];
}

// x, normalised and widened once, and its products with blocks of the weights.
template <typename T>
class Products {
 public:
  static Status plan(const Args& args, Plan& plan) {
    Scratch::reserve(plan, floats(args));
    return require_dense(plan, {args.x, args.bias, args.scales, args.norm_weight});
  }

  Products(const Args& args, const Context& context)
      : context_(context),
        scratch_(context, floats(args)),
        width_(args.x.size(1)),
        x_{scratch_.data, args.x.size(0), Scratch::padded(width_)},
        scales_(args.scales.data<float>()),
        bias_(args.bias.data<T>()),
        quantised_(args.scales) {
    for (int64_t row = 0; row < x_.rows; ++row) {
      widen(args.x.data<T>() + row * args.x.stride(0), width_, x_[row], args.norm_weight.data<T>(),
            args.eps, args.offset, args.round_first);
    }
  }

  // Calls body(block) over a result of this many columns, each of which reads `weight_rows` rows.
  template <typename Body>
  void for_each_block(int64_t columns, int weight_rows, const Body& body) const {
    constexpr int unit = simd::max_lanes;
    const auto share = [&](int64_t begin, int64_t end) {
      const int64_t last = opforge::clamp(end * unit, 0, columns);
      for (int64_t column = begin * unit; column < last; column += Block::most_columns) {
        for (int64_t row = 0; row < x_.rows; row += Block::most_rows) {
          body(Block{row, opforge::clamp(x_.rows - row, 0, Block::most_rows), column,
                     opforge::clamp(last - column, 0, Block::most_columns)});
        }
      }
    };
    const int64_t grain = simd::grain_for(unit * weight_rows * width_ * x_.rows);
    context_.parallel_for(opforge::ceil_div(columns, unit), grain, share);
  }

  // Fills the block's sums that come from `weight`, whose first row gives the column `origin`.
  void multiply(const Block& block, const Input& weight, int64_t origin, Block::Sums& sums) const {
    const int64_t begin = opforge::clamp(block.column - origin, 0, weight.size(0));
    const int64_t end = opforge::clamp(block.column + block.columns - origin, 0, weight.size(0));
    if (begin == end) return;
    const auto with = [&](auto element) {
      using W = decltype(element);
      const Matrix<const W> all{weight.data<W>(), weight.size(0), weight.stride(0)};
      ::multiply<W>(x_.slice(block.row, block.rows), all.slice(begin, end - begin), width_,
                    {sums[0] + (origin + begin - block.column), block.rows, Block::most_columns});
    };
    quantised_ ? with(int8_t{}) : with(T{});
  }

  // Applies to one row of a block's sums the scales and bias from element `first` on.
  void finish(const Block& block, int64_t first, float* sums) const {
    if (scales_) scale(sums, scales_ + first, block.columns);
    if (bias_) add(sums, bias_ + first, block.columns);
  }

 private:
  static int64_t floats(const Args& args) {
    return args.x.size(0) * Scratch::padded(args.x.size(1));
  }

  const Context& context_;
  Scratch scratch_;
  int64_t width_;
  Matrix<float> x_;
  const float* scales_;
  const T* bias_;
  bool quantised_;
};
