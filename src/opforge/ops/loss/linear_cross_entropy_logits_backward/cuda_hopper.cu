// The product's epilogue writes the exponentials, so no pass reads the logits again. It sees 256
// classes at a time and cannot know a row's largest logit, so each such piece chooses its own
// shift, which is nearly always none. A second kernel adds up the pieces, and rescales any that
// chose otherwise than their row.
#include <float.h>

#include "../../hopper/launch.h"
#include "op.h"

namespace gpu = opforge::gpu;
using opforge::ceil_div, product::Eight, product::Matrix, product::Place;

constexpr float lowest = -32, highest = 56;  // PLAIN_LOGITS in reference.py.
constexpr int lanes = 32, piece_classes = product::tile_columns, rows_a_block = 8;
constexpr unsigned all_lanes = ~0u;

struct alignas(8) Piece {
  float shift, total;  // The shift is of the products, before the scale.
};

// Of values that are not negative, in fixed point: shuffles would queue behind the product's
// traffic in shared memory. As integers, such floats keep their order, and NaN is the largest.
__device__ float warp_sum(float value) {
  constexpr float steps = 1 << 26;
  const float most = __uint_as_float(__reduce_max_sync(all_lanes, __float_as_uint(value)));
  const unsigned share = __float2uint_rn(__fdividef(value, most) * steps);  // 0 for 0 / 0.
  return __reduce_add_sync(all_lanes, share) / steps * most;
}

__device__ float warp_max(float value) {
#pragma unroll
  for (int i = 1; i < lanes; i *= 2) value = fmaxf(value, gpu::shuffle_xor(value, i));
  return value;
}

template <typename T>
struct Exponentiate {
  static constexpr bool paired = false, whole_warps = true;
  using Fetched = int64_t;
  T* slopes;
  const int64_t* targets;
  Piece* pieces;  // [pieces of a row, tokens]
  float* picked;
  int tokens, classes;
  float scale;

  __device__ float exponential(float shifted) const {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(shifted * (scale * float{M_LOG2E})));
    return result;
  }

  __device__ Fetched fetch(Place place) const { return targets[place.row]; }

  __device__ void apply(const Eight<T>* products, Fetched target, Place place) const {
    const bool inside = place.column < classes;
    const auto values = products->unpack();
    float largest = -FLT_MAX;  // Finite, in case every class is masked.
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = fmaxf(largest, values[i]);
    if (!inside) largest = -FLT_MAX;

    float shift = 0, total = 0;
    const float logit = largest * scale;
    if (__any_sync(all_lanes, logit >= highest) || __all_sync(all_lanes, logit < lowest)) {
      shift = warp_max(largest);
    }
    if (inside) {
      gpu::Pack<uint32_t, 4> words;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float first = exponential(values[2 * i] - shift);
        const float second = exponential(values[2 * i + 1] - shift);
        words[i] = hopper::pair<T>(first, second), total += first + second;
      }
      product::stream_out(slopes + place.index, opforge::bit_cast<gpu::Pack<T, 8>>(words));
      if (target >> 3 == place.column >> 3) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if (target % 8 == i) picked[place.row] = values[i];
        }
      }
    }
    total = warp_sum(total);
    if (threadIdx.x % lanes == 0) piece(place.row, place.column / piece_classes) = {shift, total};
  }

  __device__ Piece& piece(int row, int index) const {
    return pieces[int64_t{index} * tokens + row];
  }
};

// A warp takes a row.
template <typename T>
__global__ void join(const Exponentiate<T> found, float* totals, float* normalisers) {
  const int row = blockIdx.x * rows_a_block + threadIdx.x / lanes, lane = threadIdx.x % lanes;
  if (row >= found.tokens) return;
  const int count = ceil_div(found.classes, piece_classes);
  T* const slopes = found.slopes + int64_t{row} * found.classes;

  float shift = -FLT_MAX, total = 0;
  for (int i = lane; i < count; i += lanes) shift = fmaxf(shift, found.piece(row, i).shift);
  shift = warp_max(shift);
  for (int first = 0; first < count; first += lanes) {
    const Piece own = first + lane < count ? found.piece(row, first + lane) : Piece{shift, 0};
    const float factor = found.exponential(own.shift - shift);
    total += own.total * factor;
    for (unsigned left = __ballot_sync(all_lanes, own.shift != shift); left; left &= left - 1) {
      const int owner = __ffs(left) - 1, column = (first + owner) * piece_classes + 8 * lane;
      const float theirs = __shfl_sync(all_lanes, factor, owner);
      if (column < found.classes) {
        auto values = gpu::load<8>(slopes + column);
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = values[i] * theirs;
        gpu::store(slopes + column, values);
      }
    }
  }
  total = warp_sum(total);
  __syncwarp();  // The target's piece has been rescaled.
  if (lane > 0) return;

  const int64_t target = found.targets[row];
  const bool is_class = target >= 0 && target < found.classes;
  const float own = is_class ? found.picked[row] : NAN;
  if (is_class) slopes[target] = found.exponential(own - shift) - total;
  found.picked[row] = own * found.scale;
  totals[row] = total;
  normalisers[row] = shift * found.scale + logf(total);
}

template <typename T>
struct Slopes {
  Status plan(const Args& args, Plan& plan) {
    OPFORGE_TRY(product::prepare(plan, Matrix::rows_of(args.hidden), Matrix::rows_of(args.weight),
                                 {&args.hidden, &args.weight}));
    const int64_t pieces = ceil_div(args.weight.size(0), piece_classes) * args.hidden.size(0);
    plan.set_workspace(product::workspace_bytes + pieces * sizeof(Piece));
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    const int tokens = args.hidden.size(0), classes = args.weight.size(0);
    Piece* const pieces = context.workspace<Piece>() + product::workspace_bytes / sizeof(Piece);
    const float scale = args.scale;
    const Exponentiate<T> epilogue{args.slopes.data<T>(),
                                   args.target.data<int64_t>(),
                                   pieces,
                                   args.picked.data<float>(),
                                   tokens,
                                   classes,
                                   scale};
    product::Launch<T, product::Problem<Exponentiate<T>, true, true>> launch(context);
    OPFORGE_TRY(launch.start());
    launch.add_result(epilogue, tokens, classes);
    OPFORGE_TRY(launch.add_term(Matrix::rows_of(args.hidden), {Matrix::rows_of(args.weight)}));
    OPFORGE_TRY(launch.run());
    return gpu::launch(context, join<T>, ceil_div(tokens, rows_a_block), rows_a_block * lanes,
                       epilogue, args.total.data<float>(), args.normaliser.data<float>());
  }
};

OPFORGE_KERNEL(Slopes, bfloat16)
