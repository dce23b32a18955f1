#include <opforge/gpu.h>

#include "../../indices.h"
#include "../weights.h"
#include "op.h"

namespace gpu = opforge::gpu;

constexpr int threads = 128;
constexpr int in_flight = 4;  // Rows that a thread asks for before it uses the first.

// A thread sums one pack of one token. An invalid index adds nothing.
template <typename T, int Size>
__global__ __launch_bounds__(threads) void combine(const T* __restrict__ rows, int64_t row_count,
                                                   Indices row_index, Weights weights,
                                                   T* __restrict__ out, int64_t tokens, int k,
                                                   int64_t hidden) {
  using Pack = gpu::Pack<T, Size>;
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (token >= tokens) return;
  const int64_t first = (blockIdx.y * blockDim.x + threadIdx.x) * Size;
  for (int64_t at = first; at < hidden; at += gridDim.y * blockDim.x * Size) {
    float sums[Size] = {};
    for (int64_t done = 0; done < k; done += in_flight) {
      int64_t index[in_flight];
      Pack packs[in_flight];
#pragma unroll
      for (int j = 0; j < in_flight; ++j) {
        index[j] = done + j < k ? row_index.within(token * k + done + j, row_count, -1) : -1;
      }
#pragma unroll
      for (int j = 0; j < in_flight; ++j) {
        packs[j] = index[j] >= 0 ? gpu::load<Size>(rows + index[j] * hidden + at) : Pack{};
      }
#pragma unroll
      for (int j = 0; j < in_flight; ++j) {
        const float weight = index[j] >= 0 ? weights[token * k + done + j] : 0.0f;
#pragma unroll
        for (int i = 0; i < Size; ++i) sums[i] = fmaf(packs[j][i], weight, sums[i]);
      }
    }
    Pack result;
#pragma unroll
    for (int i = 0; i < Size; ++i) result[i] = sums[i];
    gpu::store(out + token * hidden + at, result);
  }
}

template <typename T>
struct MoeUnpermute {
  decltype(&combine<T, 1>) kernel;
  dim3 grid, block;

  Status plan(const Args& args, Plan& plan) {
    const bool packed = gpu::packable(args.rows);
    kernel = packed ? combine<T, gpu::widest<T>> : combine<T, 1>;
    const int64_t packs = args.rows.size(1) / (packed ? gpu::widest<T> : 1);
    unsigned across = 1;
    while (across < threads && across < packs) across *= 2;
    block = dim3(across, threads / across);
    const int64_t blocks = opforge::ceil_div(args.row_index.rows(), block.y);
    if (blocks > INT32_MAX) return plan.decline("has too large a grid");
    grid = dim3(blocks, opforge::clamp(opforge::ceil_div(packs, across), 0, 65535));
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    return gpu::launch(context, kernel, grid, block, args.rows.data<T>(), args.rows.size(0),
                       Indices(args.row_index), Weights(args.weights), args.out.data<T>(),
                       args.row_index.rows(), args.row_index.size(-1), args.rows.size(1));
  }
};

OPFORGE_KERNEL(MoeUnpermute, float, half, bfloat16)
