// The CPU kernel of rms_norm and, if Added, of add_rms_norm.
#pragma once

#include <math.h>
#include <opforge/simd.h>

#include "operands.h"

namespace simd = opforge::simd;

template <typename T, bool Added>
struct Forward {
  static constexpr bool strided = true;

  Status plan(const Args& args, Plan& plan) {
    if (args.offset != 0 || !args.round_first) return plan.decline("has only Llama's form");
    return require_rows(plan, {&args.x, &residual_of<Added>(args), &args.weight});
  }

  Status launch(const Args& args, const Context& context) const {
    const ForwardOperands<T, Added> in(args);
    const auto normalise = [=](auto isa, int64_t begin, int64_t end) OPFORGE_INLINE {
      using Vec = typename decltype(isa)::Vec;
      const int64_t hidden = in.hidden;
      const T* weight = in.weight;
      for (int64_t row = begin; row < end; ++row) {
        const T *x = in.x[row], *residual = in.residual[row];
        T *out = in.out + row * hidden, *summed = in.summed + row * hidden;
        if constexpr (Added) {
          simd::for_each<Vec>(hidden, [=](auto at) OPFORGE_INLINE {
            at.store(summed, at.load(x) + at.load(residual));
          });
          x = summed;
        }
        const float squares = simd::sum<Vec>(hidden, [=](auto at, const Vec& sum) OPFORGE_INLINE {
          const Vec value = at.load(x);
          return value.fma(value, sum);
        });
        const float scale = 1.0f / sqrtf(squares / hidden + in.eps);
        // Fetching the next row while this one is written is about 10% faster on Zen 3.
        const T* next = in.x[row + 1 < end ? row + 1 : row];
        simd::for_each<Vec>(hidden, [=](auto at) OPFORGE_INLINE {
          __builtin_prefetch(next + at.index, 0, 2);
          at.store(out, (at.load(x) * Vec(scale)).rounded(T{}) * at.load(weight));
        });
      }
    };
    simd::parallel_for(context, in.rows, simd::grain_for(in.hidden), normalise);
    return ok;
  }
};
