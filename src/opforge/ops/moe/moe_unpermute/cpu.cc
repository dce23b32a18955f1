#include <opforge/simd.h>

#include "../../indices.h"
#include "../weights.h"
#include "op.h"

namespace simd = opforge::simd;

// Columns summed at a time: their float sums stay in the first cache while the rows stream by.
constexpr int64_t strip = 2048;

template <typename T>
struct MoeUnpermute {
  Status launch(const Args& args, const Context& context) const {
    OPFORGE_TRY(check_range(context, "row_index", args.row_index, args.rows.size(0)));
    const int64_t hidden = args.rows.size(1), k = args.row_index.size(-1);
    const Indices row_index(args.row_index);
    const Weights weights(args.weights);
    const T* rows = args.rows.data<T>();
    T* all_out = args.out.data<T>();

    const auto combine = [=](auto isa, int64_t begin, int64_t end) OPFORGE_INLINE {
      using Vec = typename decltype(isa)::Vec;
      alignas(64) float buffer[strip];
      float* sums = buffer;
      for (int64_t token = begin; token < end; ++token) {
        for (int64_t first = 0; first < hidden; first += strip) {
          const int64_t width = opforge::clamp(hidden - first, 0, strip);
          memset(sums, 0, opforge::ceil_div(width, Vec::lanes) * Vec::lanes * sizeof(float));
          for (int64_t choice = token * k; choice < (token + 1) * k; ++choice) {
            const T* row = rows + row_index[choice] * hidden + first;
            const float weight = weights[choice];
            simd::for_each<Vec>(width, [=](auto at) OPFORGE_INLINE {
              at.load(row).fma(Vec(weight), Vec::load(sums + at.index)).store(sums + at.index);
            });
          }
          T* out = all_out + token * hidden + first;
          simd::for_each<Vec>(
              width, [=](auto at) OPFORGE_INLINE { at.store(out, Vec::load(sums + at.index)); });
        }
      }
    };
    simd::parallel_for(context, args.row_index.rows(), simd::grain_for(hidden * k), combine);
    return ok;
  }
};

OPFORGE_KERNEL(MoeUnpermute, float, half, bfloat16)
