// The GPU kernel of rms_norm and, if Added, of add_rms_norm.
#pragma once

#include <opforge/gpu.h>

#include "operands.h"

namespace gpu = opforge::gpu;

// A thread keeps this many packs of its row in registers. Longer rows read the rest twice.
template <bool Added>
constexpr int held = Added ? 2 : 4;

template <typename T, bool Added, int Size>
__global__ __launch_bounds__(1024) void normalise(ForwardOperands<T, Added> in) {
  using Pack = gpu::Pack<T, Size>;
  const int hidden = in.hidden;
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const T *x = in.x[row], *residual = in.residual[row];
  T *out = in.out + row * hidden, *summed = in.summed + row * hidden;
  const int first = threadIdx.x * Size, step = blockDim.x * Size;
  const int beyond_held = first + held<Added> * step;
  const int end = row < in.rows ? hidden : 0;  // Spare threads still take part in the sum.

  struct Loaded {
    gpu::Packed<T, Size> x, residual;

    __device__ Pack value() const {
      Pack pack = x.unpack();
      if constexpr (Added) {
        const Pack other = residual.unpack();
#pragma unroll
        for (int i = 0; i < Size; ++i) pack[i] = pack[i] + other[i];
      }
      return pack;
    }
  };
  const auto fetch = [&](int at) {
    Loaded loaded{};
    if (at < end) {
      loaded.x.load(x + at);
      if (Added) loaded.residual.load(residual + at);
    }
    return loaded;
  };
  float squares[1] = {0.0f};
  const auto add = [&](const Pack& pack) {
#pragma unroll
    for (int i = 0; i < Size; ++i) squares[0] = fmaf(pack[i], pack[i], squares[0]);
  };
  Loaded loaded[held<Added>];
  Pack kept[held<Added>];
#pragma unroll
  for (int k = 0; k < held<Added>; ++k) loaded[k] = fetch(first + k * step);
#pragma unroll
  for (int k = 0; k < held<Added>; ++k) add(kept[k] = loaded[k].value());
#pragma unroll 1
  for (int at = beyond_held; at < end; at += step) add(fetch(at).value());
  gpu::row_sum(squares);

  const float scale = rsqrtf(squares[0] / hidden + in.eps);
  const auto write = [&](int at, Pack pack) {
    const Pack weights = gpu::load<Size>(in.weight + at);
    if (Added) gpu::store(summed + at, pack);
#pragma unroll
    for (int i = 0; i < Size; ++i) pack[i] = T(pack[i] * scale) * weights[i];
    gpu::store(out + at, pack);
  };
#pragma unroll
  for (int k = 0; k < held<Added>; ++k) {
    if (first + k * step < end) write(first + k * step, kept[k]);
  }
#pragma unroll 1
  for (int at = beyond_held; at < end; at += step) write(at, fetch(at).value());
}

template <typename T, bool Added>
struct Forward {
  static constexpr bool strided = true;
  decltype(&normalise<T, Added, 1>) kernel;
  dim3 grid, block;

  Status plan(const Args& args, Plan& plan) {
    if (args.offset != 0 || !args.round_first) return plan.decline("has only Llama's form");
    const Input& residual = residual_of<Added>(args);
    OPFORGE_TRY(require_rows(plan, {&args.x, &residual, &args.weight}));
    const int64_t rows = args.x.rows(), hidden = args.x.size(-1);
    const bool packed =
        gpu::packable(args.x) && gpu::packable(residual) && gpu::packable(args.weight);
    kernel = packed ? normalise<T, Added, gpu::widest<T>> : normalise<T, Added, 1>;
    const int64_t packs = packed ? hidden / gpu::widest<T> : hidden;
    // Too few rows to fill the device finish soonest when each is spread thin.
    block = gpu::row_block(opforge::ceil_div(packs, rows < 512 ? 1 : held<Added>));
    const int64_t blocks = opforge::ceil_div(rows, block.y);
    if (hidden > 1 << 30 || blocks > INT32_MAX) return plan.decline("has too large a row or grid");
    grid = dim3(blocks);
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    return gpu::launch(context, kernel, grid, block, ForwardOperands<T, Added>(args));
  }
};
