// Few-row products on NVIDIA's tensor cores, for 16-bit x.
//
// A block multiplies 16 weight rows, the matrix instruction's first operand, by 8 rows of x, so a
// batch of 8 costs little more than one row. Its warps share out the columns. A sum may take its
// columns in any order, so each lane feeds the instruction the 16 adjacent bytes that it loaded,
// and the weights need neither repacking nor shared memory.
#pragma once

#include "../mma_gpu.h"
#include "product_gpu.h"

namespace mma_product {

using tensor_cores::is_half, tensor_cores::load_piece, tensor_cores::mma, tensor_cores::Piece;

constexpr int height = 16, batch = 8, most_warps = 16;

// The pieces of each of its two weight rows that a lane loads at once. This, and the number of
// warps, were tuned on an H100 over whole steps of Llama-3.2-1B and Llama-3-8B. Prefetching more
// weights into L2 made the steps slower.
constexpr int pieces = 4;

// Weights are read once a step, so they should not push activations and code out of the caches.
__device__ inline Piece load_once(const void* address) {
  Piece piece{};
#if __CUDA_ARCH__ >= 800
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
               : "=r"(piece[0]), "=r"(piece[1]), "=r"(piece[2]), "=r"(piece[3])
               : "l"(address), "l"(policy));
#endif
  return piece;
}

template <typename T>
__device__ uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
#if __CUDA_ARCH__ >= 800
  if constexpr (is_half<T>) {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  }
#endif
  return c;
}

// Columns 4 * quad and the next three of a piece of weights, as two pairs of T.
template <typename T, typename W>
__device__ gpu::Pack<uint32_t, 2> quad_of(const Piece& piece, int quad) {
  if constexpr (sizeof(W) == 2) {
    return {piece[2 * quad], piece[2 * quad + 1]};
  } else {
    // An int8 is its low seven bits less its top bit. Both are exact in the last places of `base`.
    constexpr uint32_t base = is_half<T> ? 0x64646464 : 0x43434343;
    constexpr uint32_t minus_one = is_half<T> ? 0xBC00BC00 : 0xBF80BF80;
    const auto pair = [&](uint32_t bytes) {
      const uint32_t both = __byte_perm(piece[quad], base, bytes);
      return fma_pairs<T>(both & 0xFF80FF80, minus_one, both & 0xFF7FFF7F);
    };
    return {pair(0x4140), pair(0x4342)};
  }
}

// float16 has too little range for x times the norm's weight, so its x is normalised first.
template <typename T, bool Gated>
__device__ float norm_factor(const Product<T, Gated>& p, const T* x, float (*squares)[batch]) {
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, row = threadIdx.x % 32 / 4;
  float sum = 0;
  for (int column = warp * 32 + threadIdx.x % 4 * 8; column < p.width; column += warps * 32) {
    const auto values = gpu::load<8>(x + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += float{values[i]} * float{values[i]};
  }
  sum = gpu::group_sum(sum, 4);
  if (threadIdx.x % 4 == 0) squares[warp][row] = sum;
  __syncthreads();
  sum = 0;
  for (int each = 0; each < warps; ++each) sum += squares[each][row];
  return p.norm.factor(sum, p.width);
}

template <typename T, typename W, bool Gated, bool Normed>
__global__ void __launch_bounds__(most_warps * 32)
    multiply(const Product<T, Gated> p, int batches) {
  constexpr int columns = gpu::widest<W>, x_pieces = columns / 8, step = 4 * columns;
  // bfloat16 leaves the norm's factor until the end, which saves a pass over x and a barrier.
  constexpr bool deferred = Normed && !is_half<T>;
  __shared__ float partial[most_warps][batch][height], squares[most_warps][batch];

  gpu::release_next();
  const int tile = blockIdx.x / batches, first = blockIdx.x % batches * batch;
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const W* upper = p.template weights_of<W>(p.template weight_row<height>(tile, g));
  const W* lower = p.template weights_of<W>(p.template weight_row<height>(tile, g + 8));
  const T* x = p.x + int64_t{first + g < p.rows ? first + g : first} * p.width;

  Piece uppers[pieces], lowers[pieces], gains[pieces][x_pieces];
  const auto load_weights = [&](int start) {
#pragma unroll
    for (int i = 0; i < pieces; ++i) {
      const int column = start + i * step + t * columns;
      uppers[i] = column < p.width ? load_once(upper + column) : Piece{};
      lowers[i] = column < p.width ? load_once(lower + column) : Piece{};
#pragma unroll
      for (int j = 0; j < x_pieces; ++j) {
        gains[i][j] =
            Normed && column < p.width ? load_piece(p.norm_weight + column + 8 * j) : Piece{};
      }
    }
  };
  int start = warp * pieces * step;
  load_weights(start);
  const int own_row = threadIdx.x / height, own_place = threadIdx.x % height;
  Finisher<T, Gated, height> finisher(p, tile, own_row < batch ? first + own_row : p.rows,
                                      own_place);

  gpu::wait_for_previous();
  finisher.load_residual(p);
  [[maybe_unused]] float factor = 1, x_by_x[4] = {};
  if constexpr (Normed && !deferred) factor = norm_factor(p, x, squares);
  [[maybe_unused]] const uint32_t offsets = T(p.norm.offset).bits * 0x10001u;

  float sums[4] = {};
  while (true) {
    Piece values[pieces][x_pieces];
#pragma unroll
    for (int i = 0; i < pieces; ++i) {
      const int column = start + i * step + t * columns;
#pragma unroll
      for (int j = 0; j < x_pieces; ++j) {
        values[i][j] = column < p.width ? load_piece(x + column + 8 * j) : Piece{};
      }
    }
#pragma unroll
    for (int i = 0; i < pieces; ++i) {
#pragma unroll
      for (int quad = 0; quad < columns / 4; ++quad) {
        auto four = quad_of<T, T>(values[i][quad / 2], quad % 2);
        [[maybe_unused]] const auto gain = quad_of<T, T>(gains[i][quad / 2], quad % 2);
        if constexpr (deferred) mma<T>(x_by_x, four.items, four.items, four.items);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          if constexpr (deferred) {
            four[j] = fma_pairs<T>(four[j], gain[j], fma_pairs<T>(four[j], offsets, 0));
          } else if constexpr (Normed) {
            const auto normed = [&](int shift) {
              const T value(opforge::FromBits{}, four[j] >> shift);
              const T weight(opforge::FromBits{}, gain[j] >> shift);
              return uint32_t{p.norm.apply(value, factor, weight).bits} << shift;
            };
            four[j] = normed(0) | normed(16);
          }
        }
        mma<T>(sums, quad_of<T, W>(uppers[i], quad).items, quad_of<T, W>(lowers[i], quad).items,
               four.items);
      }
    }
    start += warps * pieces * step;
    if (start >= p.width) break;
    load_weights(start);
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) partial[warp][2 * t + i % 2][g + i / 2 * 8] = sums[i];
  if (deferred && t == g / 2) squares[warp][g] = g % 2 ? x_by_x[1] : x_by_x[0];
  __syncthreads();
  if (own_row >= batch) return;
  float sum = 0, square = 0;
#pragma unroll 4
  for (int each = 0; each < warps; ++each) {
    sum += partial[each][own_row][own_place];
    if constexpr (deferred) square += squares[each][own_row];
  }
  finisher.store(p, deferred ? sum * p.norm.factor(square, p.width) : sum);
}

template <typename T, bool Gated>
bool available() {
  return tensor_cores::available(multiply<T, T, Gated, true>);
}

template <typename T, typename W, bool Gated>
opforge::Status launch(const opforge::Context& context, const Product<T, Gated>& p,
                       int processors) {
  const int batches = ceil_div(p.rows, batch);
  const int64_t blocks = ceil_div(p.outputs, p.template outputs_in<height>) * batches;
  // Where the tiles are few, more warps keep enough loads in flight to fill the memory's queues.
  const int64_t wanted = clamp(processors * most_warps / blocks, 4 * sizeof(W), most_warps);
  const int64_t useful = ceil_div(p.width, 4 * gpu::widest<W> * pieces);
  int warps = batch * height / 32;  // A thread for each result.
  while (2 * warps <= wanted && warps < useful) warps *= 2;
  const auto kernel = p.norm_weight ? multiply<T, W, Gated, true> : multiply<T, W, Gated, false>;
  return launch_chained(context, kernel, blocks, warps * 32, p, batches);
}

}  // namespace mma_product
