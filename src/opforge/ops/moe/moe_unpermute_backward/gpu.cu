// Each row lists the choices that read it. After moe_permute that is one, but it may be any number.
#include <opforge/gpu.h>

#include "../../indices.h"
#include "../weights.h"
#include "op.h"

namespace gpu = opforge::gpu;

constexpr int threads = 256;

struct Lists {
  int32_t* heads;  // A row's first choice, or -1.
  int32_t* next;   // The following choice of the same row, or -1.
  int64_t rows;
};

__device__ inline int64_t thread_number() { return int64_t{blockIdx.x} * threads + threadIdx.x; }

__global__ void clear_lists(Lists lists) {
  if (thread_number() < lists.rows) lists.heads[thread_number()] = -1;
}

__global__ void fill_lists(Lists lists, Indices row_index, int64_t choices, Weights grad_weights) {
  const int64_t choice = thread_number();
  if (choice >= choices) return;
  const int64_t row = row_index.within(choice, lists.rows, -1);
  if (row < 0) return grad_weights.set(choice, 0.0f);
  lists.next[choice] = atomicExch(lists.heads + row, static_cast<int32_t>(choice));
}

// A block for each row.
template <typename T, int Size>
__global__ __launch_bounds__(threads) void spread(Lists lists, const T* __restrict__ all_dy,
                                                  const T* __restrict__ rows, Weights weights,
                                                  T* __restrict__ grad_rows, Weights grad_weights,
                                                  int k, int64_t hidden) {
  using Pack = gpu::Pack<T, Size>;
  const T* row = rows + blockIdx.x * hidden;
  T* grad = grad_rows + blockIdx.x * hidden;
  const int head = lists.heads[blockIdx.x], first = threadIdx.x * Size, step = blockDim.x * Size;
  const bool single = head >= 0 && lists.next[head] < 0;

  for (int choice = head, turn = 0; choice >= 0; choice = lists.next[choice], turn ^= 1) {
    const T* dy = all_dy + choice / k * hidden;
    const float weight = weights[choice];
    float product[1] = {0.0f};
#pragma unroll 2
    for (int64_t at = first; at < hidden; at += step) {
      Pack upstream = gpu::load<Size>(dy + at);
      const Pack values = gpu::load<Size>(row + at);
#pragma unroll
      for (int i = 0; i < Size; ++i) {
        product[0] = fmaf(upstream[i], values[i], product[0]);
        upstream[i] = upstream[i] * weight;
      }
      if (single) gpu::store(grad + at, upstream);
    }
    gpu::row_sum(product, turn);
    if (threadIdx.x == 0) grad_weights.set(choice, product[0]);
  }
  if (single) return;
  for (int64_t at = threadIdx.x; at < hidden; at += blockDim.x) {
    float sum = 0.0f;
    for (int choice = head; choice >= 0; choice = lists.next[choice]) {
      sum = fmaf(all_dy[choice / k * hidden + at], weights[choice], sum);
    }
    grad[at] = sum;
  }
}

template <typename T>
struct MoeUnpermuteBackward {
  decltype(&spread<T, 1>) kernel;
  int64_t row_threads;

  Status plan(const Args& args, Plan& plan) {
    if (args.rows.size(0) > INT32_MAX) return plan.decline("has too large a grid");
    const bool packed = gpu::packable(args.rows) && gpu::packable(args.dy);
    kernel = packed ? spread<T, gpu::widest<T>> : spread<T, 1>;
    const int64_t packs = args.rows.size(1) / (packed ? gpu::widest<T> : 1);
    row_threads = opforge::clamp(opforge::ceil_div(packs, 4 * 64) * 64, 64, threads);
    plan.set_workspace((args.rows.size(0) + args.row_index.numel()) * sizeof(int32_t));
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    const int64_t rows = args.rows.size(0), choices = args.row_index.numel();
    const Lists lists{context.workspace<int32_t>(), context.workspace<int32_t>() + rows, rows};
    const Weights grad_weights(args.grad_weights);
    OPFORGE_TRY(
        gpu::launch(context, clear_lists, opforge::ceil_div(rows, threads), threads, lists));
    OPFORGE_TRY(gpu::launch(context, fill_lists, opforge::ceil_div(choices, threads), threads,
                            lists, Indices(args.row_index), choices, grad_weights));
    return gpu::launch(context, kernel, rows, row_threads, lists, args.dy.data<T>(),
                       args.rows.data<T>(), Weights(args.weights), args.grad_rows.data<T>(),
                       grad_weights, args.row_index.size(-1), args.rows.size(1));
  }
};

OPFORGE_KERNEL(MoeUnpermuteBackward, float, half, bfloat16)
