// The CPU kernel of rms_norm, add_rms_norm and layer_norm.
#pragma once

#include "row_cpu.h"

template <typename T, Norm Kind>
struct Forward {
  using Operands = ForwardOperands<T, Kind>;
  static constexpr bool strided = true;

  Status plan(const Args& args, Plan& plan) { return require_rows<Operands>(args, plan); }

  Status launch(const Args& args, const Context& context) const {
    const Operands in(args);
    if (in.hidden == 0) return ok;
    const auto normalise = [=](auto isa, int64_t begin, int64_t end) OPFORGE_INLINE {
      using Vec = typename decltype(isa)::Vec;
      const int64_t hidden = in.hidden;
      const T *weight = in.weight, *bias = in.bias;
      const float offset = in.offset;
      const bool round_first = in.round_first, has_offset = offset != 0.0f;
      for (int64_t row = begin; row < end; ++row) {
        const T* x = in.x[row];
        T* out = in.out + row * hidden;
        if constexpr (Kind == Norm::added_rms) {
          const T* residual = in.residual[row];
          T* summed = in.summed + row * hidden;
          simd::for_each<Vec>(hidden, [=](auto at) OPFORGE_INLINE {
            at.store(summed, at.load(x) + at.load(residual));
          });
          x = summed;
        }
        const NormedRow<Vec, T, Kind> normed(x, hidden, in.eps);
        // Fetching the next row while this one is written is about 10% faster on Zen 3.
        const T* next = in.x[row + 1 < end ? row + 1 : row];
        simd::for_each<Vec>(hidden, [=](auto at) OPFORGE_INLINE {
          __builtin_prefetch(next + at.index, 0, 2);
          const Vec value = normed.load(at);
          if constexpr (Kind == Norm::layer) {
            at.store(out, value.fma(weight ? at.load(weight) : Vec(1.0f),
                                    bias ? at.load(bias) : Vec(0.0f)));
          } else {
            const Vec factor = at.load(weight);
            at.store(out, (round_first ? value.rounded(T{}) : value) *
                              (has_offset ? factor + Vec(offset) : factor));
          }
        });
      }
    };
    simd::parallel_for(context, in.rows, simd::grain_for(in.hidden), normalise);
    return ok;
  }
};
