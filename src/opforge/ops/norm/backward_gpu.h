// The GPU kernel of rms_norm_backward and, if Added, of add_rms_norm_backward.
//
// One pass over dy and x. Persistent blocks keep their share of the weight's gradient in
// registers, and a second, small kernel adds the shares up in a fixed order.
#pragma once

#include <opforge/gpu.h>

#include "operands.h"

namespace gpu = opforge::gpu;

// A thread keeps this many packs of a row in registers. Longer rows read the rest twice.
constexpr int held = 2;
// Leaves a thread 128 registers. On an H200 at 16384 x 4096, a cap of 80 is 16% slower.
constexpr int max_threads = 512;

// shares is [gridDim.x, blockDim.y, hidden]. Each block leaves its total in its first row.
template <typename T, bool Added, int Size>
__global__ __launch_bounds__(max_threads, 1) void differentiate(BackwardOperands<T, Added> in,
                                                                float* shares) {
  using Pack = gpu::Pack<T, Size>;
  using Share = gpu::Pack<float, Size>;
  const int hidden = in.hidden, first = threadIdx.x * Size, step = blockDim.x * Size;
  const int beyond_held = first + held * step;
  float* block_shares = shares + int64_t{blockIdx.x} * blockDim.y * hidden;
  float* share = block_shares + int64_t{threadIdx.y} * hidden;

  Share kept_share[held] = {};
  for (int at = beyond_held; at < hidden; at += step) gpu::store(share + at, Share{});

  gpu::Packed<T, Size> weights[held] = {}, next_dy[held] = {}, next_x[held] = {};
  const auto fetch = [&](int64_t row) {
#pragma unroll
    for (int k = 0; k < held; ++k) {
      if (const int at = first + k * step; row < in.rows && at < hidden) {
        next_dy[k].load(in.dy[row] + at);
        next_x[k].load(in.x[row] + at);
      }
    }
  };
  fetch(int64_t{blockIdx.x} * blockDim.y + threadIdx.y);
#pragma unroll
  for (int k = 0; k < held; ++k) {
    if (first + k * step < hidden) weights[k].load(in.weight + first + k * step);
  }

  const float mean = 1.0f / hidden;
  int turn = 0;
  for (int64_t base = int64_t{blockIdx.x} * blockDim.y; base < in.rows;
       base += int64_t{gridDim.x} * blockDim.y, turn ^= 1) {
    const int64_t row = base + threadIdx.y;
    const int end = row < in.rows ? hidden : 0;  // Spare threads still take part in the sum.
    const T *dy = in.dy[row], *x = in.x[row];
    T* grad_x = in.grad_x + row * hidden;

    float sums[2] = {0.0f, 0.0f};  // Of x * x, and of dy * weight * x.
    const auto add = [&](const Pack& grads, const Pack& values, const Pack& scales) {
#pragma unroll
      for (int i = 0; i < Size; ++i) {
        sums[0] = fmaf(values[i], values[i], sums[0]);
        sums[1] = fmaf(grads[i] * scales[i], values[i], sums[1]);
      }
    };
    gpu::Packed<T, Size> kept_dy[held], kept_x[held], kept_dx[held] = {};
#pragma unroll
    for (int k = 0; k < held; ++k) {
      kept_dy[k] = next_dy[k], kept_x[k] = next_x[k];
      if (Added && first + k * step < end) kept_dx[k].load(in.dx[row] + first + k * step);
    }
    // The next row is on its way while this one waits at the barrier.
    fetch(row + int64_t{gridDim.x} * blockDim.y);
#pragma unroll
    for (int k = 0; k < held; ++k)
      add(kept_dy[k].unpack(), kept_x[k].unpack(), weights[k].unpack());
#pragma unroll 1
    for (int at = beyond_held; at < end; at += step) {
      add(gpu::load<Size>(dy + at), gpu::load<Size>(x + at), gpu::load<Size>(in.weight + at));
    }
    gpu::row_sum(sums, turn);

    const float scale = rsqrtf(sums[0] * mean + in.eps);
    const float along_x = -sums[1] * mean * scale * scale * scale;
    const auto write = [&](int at, const Pack& grads, const Pack& values, const Pack& dx,
                           Pack result, Share& total) {
#pragma unroll
      for (int i = 0; i < Size; ++i) {
        const float scaled = grads[i] * scale;
        const float rest = Added ? fmaf(values[i], along_x, dx[i]) : values[i] * along_x;
        result[i] = fmaf(scaled, result[i], rest);
        total[i] = fmaf(scaled, values[i], total[i]);
      }
      gpu::store(grad_x + at, result);
    };
#pragma unroll
    for (int k = 0; k < held; ++k) {
      if (first + k * step < end) {
        write(first + k * step, kept_dy[k].unpack(), kept_x[k].unpack(), kept_dx[k].unpack(),
              weights[k].unpack(), kept_share[k]);
      }
    }
#pragma unroll 1
    for (int at = beyond_held; at < end; at += step) {
      Share total = gpu::load<Size>(share + at);
      write(at, gpu::load<Size>(dy + at), gpu::load<Size>(x + at),
            Added ? gpu::load<Size>(in.dx[row] + at) : Pack{}, gpu::load<Size>(in.weight + at),
            total);
      gpu::store(share + at, total);
    }
  }

#pragma unroll
  for (int k = 0; k < held; ++k) {
    if (first + k * step < hidden) gpu::store(share + first + k * step, kept_share[k]);
  }
  if (blockDim.y == 1) return;
  __syncthreads();
  for (int at = threadIdx.y * blockDim.x + threadIdx.x; at < hidden;
       at += blockDim.x * blockDim.y) {
    float total = 0.0f;
    for (int y = 0; y < blockDim.y; ++y) total += block_shares[y * hidden + at];
    block_shares[at] = total;
  }
}

constexpr int tile = gpu::lane_group;

// A block of tile x tile threads adds up `count` shares for tile columns.
template <typename T>
__global__ __launch_bounds__(tile* tile) void add_up(const float* __restrict__ shares,
                                                     int64_t stride, int count, int hidden,
                                                     T* __restrict__ grad_weight) {
  __shared__ float partial[tile][tile + 1];
  const int first = blockIdx.x * tile;
  float sum = 0.0f;
  if (first + threadIdx.x < hidden) {
#pragma unroll 8
    for (int i = threadIdx.y; i < count; i += tile) sum += shares[i * stride + first + threadIdx.x];
  }
  partial[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  sum = gpu::group_sum(partial[threadIdx.x][threadIdx.y]);
  if (threadIdx.x == 0 && first + threadIdx.y < hidden) grad_weight[first + threadIdx.y] = sum;
}

template <typename T, bool Added>
struct Backward {
  static constexpr bool strided = true;
  decltype(&differentiate<T, Added, 1>) kernel;
  dim3 block;
  int blocks;

  Status plan(const Args& args, Plan& plan) {
    if (args.offset != 0) return plan.decline("takes no offset");
    const Input& dx = dx_of<Added>(args);
    OPFORGE_TRY(require_rows(plan, {&args.dy, &dx, &args.x, &args.weight}));
    const int64_t hidden = args.x.size(-1);
    if (hidden > 1 << 30) return plan.decline("has too large a row");
    const bool packed = gpu::packable(args.dy) && gpu::packable(dx) && gpu::packable(args.x) &&
                        gpu::packable(args.weight);
    kernel = packed ? differentiate<T, Added, gpu::widest<T>> : differentiate<T, Added, 1>;
    const int64_t packs = packed ? hidden / gpu::widest<T> : hidden;
    block = gpu::row_block(opforge::clamp(opforge::ceil_div(packs, held), 1, max_threads));
    OPFORGE_TRY(gpu::resident_blocks(plan, kernel, block.x * block.y, blocks));
    blocks = opforge::clamp(opforge::ceil_div(args.x.rows(), block.y), 0, blocks);
    plan.set_workspace(int64_t{blocks} * block.y * hidden * sizeof(float));
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    const int hidden = args.x.size(-1);
    const BackwardOperands<T, Added> in(args);
    float* shares = context.workspace<float>();
    OPFORGE_TRY(gpu::launch(context, kernel, blocks, block, in, shares));
    return gpu::launch(context, add_up<T>, opforge::ceil_div(hidden, tile), dim3(tile, tile),
                       shares, int64_t{block.y} * hidden, blocks, hidden,
                       args.grad_weight.data<T>());
  }
};
