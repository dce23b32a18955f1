#include <opforge/gpu.h>

#include "op.h"

namespace gpu = opforge::gpu;

// A thread keeps this many packs of its row in registers. Longer rows read the rest twice.
constexpr int held = 4;

template <typename T, int Size>
__global__ __launch_bounds__(1024) void normalise(const T* __restrict__ all_x, int64_t x_stride,
                                                  const T* __restrict__ weight,
                                                  T* __restrict__ all_out, int64_t rows, int hidden,
                                                  float eps) {
  using Pack = gpu::Pack<T, Size>;
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const T* x = all_x + row * x_stride;
  T* out = all_out + row * hidden;
  const int first = threadIdx.x * Size, step = blockDim.x * Size;
  const int end = row < rows ? hidden : 0;  // Spare threads still take part in the sum.

  float squares[1] = {0.0f};
  const auto add = [&](const Pack& pack) {
#pragma unroll
    for (int i = 0; i < Size; ++i) squares[0] = fmaf(pack[i], pack[i], squares[0]);
  };
  Pack kept[held];
#pragma unroll
  for (int k = 0; k < held; ++k) {
    kept[k] = first + k * step < end ? gpu::load<Size>(x + first + k * step) : Pack{};
  }
#pragma unroll
  for (int k = 0; k < held; ++k) add(kept[k]);
  for (int at = first + held * step; at < end; at += step) add(gpu::load<Size>(x + at));
  gpu::row_sum(squares);

  const float scale = rsqrtf(squares[0] / hidden + eps);
  const auto write = [&](int at, Pack pack) {
    const Pack weights = gpu::load<Size>(weight + at);
#pragma unroll
    for (int i = 0; i < Size; ++i) pack[i] = T(pack[i] * scale) * weights[i];
    gpu::store(out + at, pack);
  };
#pragma unroll
  for (int k = 0; k < held; ++k) {
    if (first + k * step < end) write(first + k * step, kept[k]);
  }
  for (int at = first + held * step; at < end; at += step) write(at, gpu::load<Size>(x + at));
}

template <typename T>
struct RmsNorm {
  static constexpr bool strided = true;
  decltype(&normalise<T, 1>) kernel;
  dim3 grid, block;

  Status plan(const Args& args, Plan& plan) {
    if (args.x.row_stride() < 0) return plan.copy(args.x);
    if (!args.weight.contiguous()) return plan.copy(args.weight);
    const int64_t rows = args.x.rows(), hidden = args.x.size(-1);
    const bool packed = gpu::packable(args.x) && gpu::packable(args.weight);
    kernel = packed ? normalise<T, gpu::widest<T>> : normalise<T, 1>;
    const int64_t packs = packed ? hidden / gpu::widest<T> : hidden;
    // Too few rows to fill the device finish soonest when each is spread thin.
    block = gpu::row_block(opforge::ceil_div(packs, rows < 512 ? 1 : held));
    const int64_t blocks = opforge::ceil_div(rows, block.y);
    if (hidden > 1 << 30 || blocks > INT32_MAX) return plan.decline("has too large a row or grid");
    grid = dim3(blocks);
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    return gpu::launch(context, kernel, grid, block, args.x.data<T>(), args.x.row_stride(),
                       args.weight.data<T>(), args.out.data<T>(), args.x.rows(), args.x.size(-1),
                       args.eps);
  }
};

OPFORGE_KERNEL(RmsNorm, float, half, bfloat16)
