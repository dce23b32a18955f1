// The GPU kernel of rms_norm, add_rms_norm and layer_norm.
#pragma once

#include "row_gpu.h"

// A thread keeps this many packs of its row in registers. Longer rows read the rest again.
template <Norm Kind>
constexpr int held = Kind == Norm::added_rms ? 2 : 4;

template <typename T, Norm Kind, int Size>
__global__ __launch_bounds__(1024) void normalise(ForwardOperands<T, Kind> in) {
  using Pack = gpu::Pack<T, Size>;
  constexpr bool added = Kind == Norm::added_rms, layer = Kind == Norm::layer;
  const int hidden = in.hidden;
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const T *x = in.x[row], *residual = in.residual[row];
  const int first = threadIdx.x * Size, step = blockDim.x * Size;
  const int end = row < in.rows ? hidden : 0;  // Spare threads still take part in the sums.

  struct Loaded {
    gpu::Packed<T, Size> x, residual;

    __device__ Pack value() const {
      Pack pack = x.unpack();
      if constexpr (added) {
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
      if (added) loaded.residual.load(residual + at);
    }
    return loaded;
  };
  Loaded loaded[held<Kind>];
  Pack kept[held<Kind>];
#pragma unroll
  for (int k = 0; k < held<Kind>; ++k) loaded[k] = fetch(first + k * step);
  const float first_element = layer && end > 0 ? float(x[0]) : 0.0f;
#pragma unroll
  for (int k = 0; k < held<Kind>; ++k) kept[k] = loaded[k].value();

  const auto each_pack = [&](const auto& visit) {
#pragma unroll
    for (int k = 0; k < held<Kind>; ++k) {
      if (first + k * step < end) visit(first + k * step, kept[k]);
    }
#pragma unroll 1
    for (int at = first + held<Kind> * step; at < end; at += step) visit(at, fetch(at).value());
  };
  const auto each = [&](const auto& visit) {
    each_pack([&](int, const Pack& pack) {
#pragma unroll
      for (int i = 0; i < Size; ++i) visit(pack[i]);
    });
  };

  int turn = 0;
  const float share = 1.0f / hidden;
  const Centre<T, Kind> centred(first_element, share, each, turn);
  float squares[1] = {0.0f};
  each([&](float value) { squares[0] = fmaf(centred(value), centred(value), squares[0]); });
  gpu::row_sum(squares, turn ^ 1);
  const float scale = rsqrtf(squares[0] * share + in.eps);

  each_pack([&](int at, Pack pack) {
    const Pack weights = load_vector<Kind, Size>(in.weight, at, 1.0f).unpack();
    const Pack biases = layer ? load_vector<Kind, Size>(in.bias, at, 0.0f).unpack() : Pack{};
    if (added) gpu::store(in.summed + row * hidden + at, pack);
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      const float normed = centred(pack[i]) * scale;
      if constexpr (layer) {
        pack[i] = fmaf(normed, weights[i], biases[i]);
      } else {
        pack[i] = (in.round_first ? float(T(normed)) : normed) * (in.offset + weights[i]);
      }
    }
    gpu::store(in.out + row * hidden + at, pack);
  });
}

template <typename T, Norm Kind>
struct Forward {
  using Operands = ForwardOperands<T, Kind>;
  static constexpr bool strided = true;
  decltype(&normalise<T, Kind, 1>) kernel;
  dim3 grid, block;

  Status plan(const Args& args, Plan& plan) {
    OPFORGE_TRY(require_rows<Operands>(args, plan));
    const int64_t rows = args.x.rows(), hidden = args.x.size(-1);
    const bool packed = all_packable<Operands>(args);
    kernel = packed ? normalise<T, Kind, gpu::widest<T>> : normalise<T, Kind, 1>;
    const int64_t packs = packed ? hidden / gpu::widest<T> : hidden;
    // Too few rows to fill the device finish soonest when each is spread thin.
    block = gpu::row_block(opforge::ceil_div(packs, rows < 512 ? 1 : held<Kind>));
    const int64_t blocks = opforge::ceil_div(rows, block.y);
    if (hidden > 1 << 30 || blocks > INT32_MAX) return plan.decline("has too large a row or grid");
    grid = dim3(blocks);
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    return gpu::launch(context, kernel, grid, block, Operands(args));
  }
};
