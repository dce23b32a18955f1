// The GPU kernel of the norms' backward passes. backward_cpu.h gives the formula.
//
// One pass over dy and x. Persistent blocks keep their share of the vectors' gradients in
// registers, and a second, small kernel adds the shares up in a fixed order.
#pragma once

#include "row_gpu.h"

// A thread keeps this many packs of a row in registers. Longer rows read the rest again.
constexpr int held = 2;
// Leaves a thread 128 registers. On an H200 at 16384 x 4096, a cap of 80 is 16% slower.
constexpr int max_threads = 512;

// Whether a condition, the same along x, may hold for some row of the block. Every thread gets the
// same answer. `call` counts up, and what an earlier block left can only turn a no into a yes.
__device__ inline bool any_row(bool condition, unsigned call) {
  if (blockDim.y == 1) return condition;
  __shared__ unsigned marks[2];  // Each is read before the next call's barrier.
  if (condition && threadIdx.x == 0) atomicExch(&marks[call % 2], call);
  __syncthreads();
  return marks[call % 2] == call;
}

// shares is [gridDim.x, blockDim.y, vectors, hidden]. Each block leaves its total in its first row.
template <typename T, Norm Kind, int Size>
__global__ __launch_bounds__(max_threads, 1) void differentiate(BackwardOperands<T, Kind> in,
                                                                float* shares) {
  using Pack = gpu::Pack<T, Size>;
  using Share = gpu::Pack<float, Size>;
  constexpr bool added = Kind == Norm::added_rms, layer = Kind == Norm::layer;
  constexpr int vectors = BackwardOperands<T, Kind>::vectors;
  const int hidden = in.hidden, first = threadIdx.x * Size, step = blockDim.x * Size;
  const int beyond_held = first + held * step;
  const int64_t share_size = vectors * in.hidden;
  float* block_shares = shares + int64_t{blockIdx.x} * blockDim.y * share_size;
  float* share = block_shares + threadIdx.y * share_size;

  Share kept_shares[held][vectors] = {};
  const auto store_shares = [&](int at, const Share(&totals)[vectors]) {
#pragma unroll
    for (int v = 0; v < vectors; ++v) gpu::store(share + v * hidden + at, totals[v]);
  };
  for (int at = beyond_held; at < hidden; at += step) store_shares(at, kept_shares[0]);

  gpu::Packed<T, Size> weights[held] = {}, next_dy[held] = {}, next_x[held] = {};
  T next_first_element{};
  const auto fetch = [&](int64_t row) {
#pragma unroll
    for (int k = 0; k < held; ++k) {
      if (const int at = first + k * step; row < in.rows && at < hidden) {
        next_dy[k].load(in.dy[row] + at);
        next_x[k].load(in.x[row] + at);
      }
    }
    if (layer && row < in.rows && hidden > 0) next_first_element = in.x[row][0];
  };
  const auto load_weights = [&](int at) { return load_vector<Kind, Size>(in.weight, at, 1.0f); };
  // An fma is never fused into a later sum, so equal values of g cancel their mean exactly.
  const auto weigh = [&](float grad, float weight) {
    return layer ? fmaf(grad, weight, 0.0f) : grad * (in.offset + weight);
  };
  fetch(int64_t{blockIdx.x} * blockDim.y + threadIdx.y);
#pragma unroll
  for (int k = 0; k < held; ++k) {
    if (first + k * step < hidden) weights[k] = load_weights(first + k * step);
  }

  const float mean = 1.0f / hidden;
  int turn = 0;
  unsigned round = 0;
  for (int64_t base = int64_t{blockIdx.x} * blockDim.y; base < in.rows;
       base += int64_t{gridDim.x} * blockDim.y) {
    const int64_t row = base + threadIdx.y;
    const int end = row < in.rows ? hidden : 0;  // Spare threads still take part in the sums.
    const T *dy = in.dy[row], *x = in.x[row];
    T* grad_x = in.grad_x + row * hidden;

    const float first_element = next_first_element;
    gpu::Packed<T, Size> kept_dy[held], kept_x[held], kept_dx[held] = {};
#pragma unroll
    for (int k = 0; k < held; ++k) {
      kept_dy[k] = next_dy[k], kept_x[k] = next_x[k];
      if (added && first + k * step < end) kept_dx[k].load(in.dx[row] + first + k * step);
    }
    // The next row is on its way while this one waits at the barriers.
    fetch(row + int64_t{gridDim.x} * blockDim.y);

    // Calls visit(x, g) on each of this thread's elements.
    const auto each = [&](const auto& visit) {
      const auto each_of = [&](const Pack& values, const Pack& grads, const Pack& scales) {
#pragma unroll
        for (int i = 0; i < Size; ++i) visit(values[i], weigh(grads[i], scales[i]));
      };
#pragma unroll
      for (int k = 0; k < held; ++k) {
        if (first + k * step < end) {
          each_of(kept_x[k].unpack(), kept_dy[k].unpack(), weights[k].unpack());
        }
      }
#pragma unroll 1
      for (int at = beyond_held; at < end; at += step) {
        each_of(gpu::load<Size>(x + at), gpu::load<Size>(dy + at), load_weights(at).unpack());
      }
    };
    const auto each_x = [&](const auto& visit) { each([&](float value, float) { visit(value); }); };
    const Centre<T, Kind> centred(first_element, mean, each_x, turn);

    float sums[1 + vectors] = {};  // Of x * x, of g * x, and for layer_norm of g.
    each([&](float value, float weighted) {
      sums[0] = fmaf(centred(value), centred(value), sums[0]);
      sums[1] = fmaf(weighted, centred(value), sums[1]);
      if constexpr (layer) sums[vectors] += weighted;
    });
    gpu::row_sum(sums, turn ^= 1);
    const float scale = rsqrtf(sums[0] * mean + in.eps);

    // Summing g * x before the scale is known saves a barrier, but may overflow or underflow. Then
    // it is summed again with the normalised x, which is 10% slower on an H200.
    const bool in_range = fabsf(sums[1]) > 1e-30f && fabsf(sums[1]) < 1e38f;
    float dot[1] = {0.0f};
    if (any_row(!in_range, ++round)) {
      each([&](float value, float weighted) {
        dot[0] = fmaf(weighted, centred(value) * scale, dot[0]);
      });
      gpu::row_sum(dot, turn ^= 1);
    }
    const float along_x = -(in_range ? sums[1] * scale : dot[0]) * mean;
    const float along_ones = -sums[vectors] * mean;

    const auto write = [&](int at, const Pack& grads, const Pack& values, const Pack& dx,
                           Pack result, Share(&totals)[vectors]) {
#pragma unroll
      for (int i = 0; i < Size; ++i) {
        const float normed = centred(values[i]) * scale;
        const float weighted = weigh(grads[i], result[i]);
        const float across = fmaf(normed, along_x, layer ? weighted + along_ones : weighted);
        result[i] = added ? fmaf(across, scale, dx[i]) : across * scale;
        totals[0][i] = fmaf(grads[i], normed, totals[0][i]);
        if constexpr (layer) totals[vectors - 1][i] += grads[i];
      }
      gpu::store(grad_x + at, result);
    };
#pragma unroll
    for (int k = 0; k < held; ++k) {
      if (first + k * step < end) {
        write(first + k * step, kept_dy[k].unpack(), kept_x[k].unpack(), kept_dx[k].unpack(),
              weights[k].unpack(), kept_shares[k]);
      }
    }
#pragma unroll 1
    for (int at = beyond_held; at < end; at += step) {
      Share totals[vectors];
#pragma unroll
      for (int v = 0; v < vectors; ++v) totals[v] = gpu::load<Size>(share + v * hidden + at);
      write(at, gpu::load<Size>(dy + at), gpu::load<Size>(x + at),
            added ? gpu::load<Size>(in.dx[row] + at) : Pack{}, load_weights(at).unpack(), totals);
      store_shares(at, totals);
    }
  }

#pragma unroll
  for (int k = 0; k < held; ++k) {
    if (first + k * step < hidden) store_shares(first + k * step, kept_shares[k]);
  }
  if (blockDim.y == 1) return;
  __syncthreads();
  const int size = share_size;
  for (int at = threadIdx.y * blockDim.x + threadIdx.x; at < size; at += blockDim.x * blockDim.y) {
    float total = 0.0f;
    for (int y = 0; y < blockDim.y; ++y) total += block_shares[y * size + at];
    block_shares[at] = total;
  }
}

constexpr int tile = gpu::lane_group;

// A block of tile x tile threads adds up `count` shares for tile columns of vector blockIdx.y.
template <typename T>
__global__ __launch_bounds__(tile* tile) void add_up(const float* __restrict__ shares,
                                                     int64_t stride, int count, int hidden,
                                                     T* grad_weight, T* grad_bias) {
  __shared__ float partial[tile][tile + 1];
  const int first = blockIdx.x * tile;
  shares += blockIdx.y * hidden;
  float sum = 0.0f;
  if (first + threadIdx.x < hidden) {
#pragma unroll 8
    for (int i = threadIdx.y; i < count; i += tile) sum += shares[i * stride + first + threadIdx.x];
  }
  partial[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  sum = gpu::group_sum(partial[threadIdx.x][threadIdx.y]);
  T* out = blockIdx.y == 0 ? grad_weight : grad_bias;
  if (threadIdx.x == 0 && first + threadIdx.y < hidden) out[first + threadIdx.y] = sum;
}

template <typename T, Norm Kind>
struct Backward {
  using Operands = BackwardOperands<T, Kind>;
  static constexpr bool strided = true;
  decltype(&differentiate<T, Kind, 1>) kernel;
  dim3 block;
  int blocks;
  int64_t block_share_size;

  Status plan(const Args& args, Plan& plan) {
    OPFORGE_TRY(require_rows<Operands>(args, plan));
    const int64_t hidden = args.x.size(-1);
    if (hidden > 1 << 30) return plan.decline("has too large a row");
    const bool packed = all_packable<Operands>(args);
    kernel = packed ? differentiate<T, Kind, gpu::widest<T>> : differentiate<T, Kind, 1>;
    const int64_t packs = packed ? hidden / gpu::widest<T> : hidden;
    block = gpu::row_block(opforge::clamp(opforge::ceil_div(packs, held), 1, max_threads));
    OPFORGE_TRY(gpu::resident_blocks(plan, kernel, block.x * block.y, blocks));
    blocks = opforge::clamp(opforge::ceil_div(args.x.rows(), block.y), 0, blocks);
    block_share_size = block.y * Operands::vectors * hidden;
    plan.set_workspace(blocks * block_share_size * sizeof(float));
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    const Operands in(args);
    const int hidden = in.hidden;
    float* shares = context.workspace<float>();
    OPFORGE_TRY(gpu::launch(context, kernel, blocks, block, in, shares));
    const dim3 tiles(opforge::ceil_div(hidden, tile), Operands::vectors);
    return gpu::launch(context, add_up<T>, tiles, dim3(tile, tile), shares, block_share_size,
                       blocks, hidden, in.grad_weight, in.grad_bias);
  }
};
