#include <math.h>
#include <opforge/simd.h>

#include "op.h"

namespace simd = opforge::simd;

template <typename T>
struct Source {
  Status launch(const Args& args, const Context& context) const {
    const int64_t width = args.weight.numel();
    const auto normalise = [&](auto isa, int64_t begin, int64_t end) OPFORGE_INLINE {
      using Vec = typename decltype(isa)::Vec;
      for (int64_t start = begin * width; start < end * width; start += width) {
        const T *x = args.x.data<T>() + start, *weight = args.weight.data<T>();
        T* out = args.out.data<T>() + start;
        const float squares = simd::sum<Vec>(width, [=](auto at, const Vec& sum) OPFORGE_INLINE {
          return sum + at.load(x) * at.load(x);
        });
        const Vec scale(1 / sqrtf(squares / width + args.eps));
        simd::for_each<Vec>(width, [&](auto at) OPFORGE_INLINE {
          at.store(out, at.load(x) * scale * at.load(weight));
        });
      }
    };
    simd::parallel_for(context, args.x.rows(), simd::grain_for(width), normalise);
    return ok;
  }
};

OPFORGE_KERNEL(Source, bfloat16)
