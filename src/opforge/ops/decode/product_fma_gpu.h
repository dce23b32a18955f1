// Few-row products in plain float32 arithmetic: for every dtype, size and platform.
#pragma once

#include "product_gpu.h"

namespace fma_product {

// A block's threads share out the columns of `height` weight rows and `batch` rows of x.
constexpr int threads = 128, height = 4, batch = 4;

template <typename T, typename W, bool Gated, int Size>
__global__ void __launch_bounds__(threads) multiply(const Product<T, Gated> p, int batches) {
  gpu::release_next();
  const int tile = blockIdx.x / batches, first = blockIdx.x % batches * batch;
  const int rows = p.rows - first < batch ? p.rows - first : batch;
  const int own_row = threadIdx.x / height, own_place = threadIdx.x % height;
  const W* weights[height];
#pragma unroll
  for (int place = 0; place < height; ++place) {
    weights[place] = p.template weights_of<W>(p.template weight_row<height>(tile, place));
  }
  Finisher<T, Gated, height> finisher(p, tile, own_row < rows ? first + own_row : p.rows,
                                      own_place);
  gpu::wait_for_previous();
  finisher.load_residual(p);
  const T* x = p.x + int64_t{first} * p.width;

  float factors[batch] = {};
  if (p.norm_weight) {
    for (int column = threadIdx.x * Size; column < p.width; column += threads * Size) {
#pragma unroll
      for (int row = 0; row < batch; ++row) {
        if (row >= rows) break;
        const auto values = gpu::load<Size>(x + int64_t{row} * p.width + column);
#pragma unroll
        for (int i = 0; i < Size; ++i) factors[row] += float{values[i]} * float{values[i]};
      }
    }
    gpu::row_sum(factors, 1);
#pragma unroll
    for (int row = 0; row < batch; ++row) factors[row] = p.norm.factor(factors[row], p.width);
  }

  float sums[batch][height] = {};
  for (int column = threadIdx.x * Size; column < p.width; column += threads * Size) {
    gpu::Pack<W, Size> pieces[height];
#pragma unroll
    for (int place = 0; place < height; ++place) {
      pieces[place] = gpu::load<Size>(weights[place] + column);
    }
#pragma unroll
    for (int row = 0; row < batch; ++row) {
      if (row >= rows) break;
      auto values = gpu::load<Size>(x + int64_t{row} * p.width + column);
      if (p.norm_weight) {
        const auto gains = gpu::load<Size>(p.norm_weight + column);
#pragma unroll
        for (int i = 0; i < Size; ++i) values[i] = p.norm.apply(values[i], factors[row], gains[i]);
      }
#pragma unroll
      for (int place = 0; place < height; ++place) {
#pragma unroll
        for (int i = 0; i < Size; ++i) {
          sums[row][place] += float{values[i]} * static_cast<float>(pieces[place][i]);
        }
      }
    }
  }

  float own = 0;
#pragma unroll
  for (int row = 0; row < batch; ++row) {
    if (row >= rows) break;
    gpu::row_sum(sums[row], row % 2);
#pragma unroll
    for (int place = 0; place < height; ++place) {
      if (row == own_row && place == own_place) own = sums[row][place];
    }
  }
  finisher.store(p, own);
}

template <typename T, typename W, bool Gated>
opforge::Status launch(const opforge::Context& context, const Product<T, Gated>& p, bool packed) {
  const int batches = ceil_div(p.rows, batch);
  const int64_t tiles = ceil_div(p.outputs, p.template outputs_in<height>);
  const auto kernel = packed ? multiply<T, W, Gated, gpu::widest<T>> : multiply<T, W, Gated, 1>;
  return launch_chained(context, kernel, tiles * batches, threads, p, batches);
}

}  // namespace fma_product
