#include <math.h>
#include <opforge/simd.h>

#include "op.h"

namespace simd = opforge::simd;

template <typename T>
struct RmsNorm {
  static constexpr bool strided = true;

  Status plan(const Args& args, Plan& plan) {
    if (args.x.row_stride() < 0) return plan.copy(args.x);
    if (!args.weight.contiguous()) return plan.copy(args.weight);
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    const int64_t hidden = args.x.size(-1), x_stride = args.x.row_stride();
    const T *all_x = args.x.data<T>(), *weight = args.weight.data<T>();
    T* all_out = args.out.data<T>();
    const float eps = args.eps;

    const auto normalise = [=](auto isa, int64_t begin, int64_t end) OPFORGE_INLINE {
      using Vec = typename decltype(isa)::Vec;
      for (int64_t row = begin; row < end; ++row) {
        const T* x = all_x + row * x_stride;
        T* out = all_out + row * hidden;
        const float squares = simd::sum<Vec>(hidden, [=](auto at, const Vec& sum) OPFORGE_INLINE {
          const Vec value = at.load(x);
          return value.fma(value, sum);
        });
        const float scale = 1.0f / sqrtf(squares / hidden + eps);
        simd::for_each<Vec>(hidden, [=](auto at) OPFORGE_INLINE {
          at.store(out, (at.load(x) * Vec(scale)).rounded(T{}) * at.load(weight));
        });
      }
    };
    simd::parallel_for(context, args.x.rows(), simd::grain_for(hidden), normalise);
    return ok;
  }
};

OPFORGE_KERNEL(RmsNorm, float, half, bfloat16)
