// The CPU kernel of rope and its backward.
#pragma once

#include <opforge/simd.h>

#include "rope_layout.h"

namespace simd = opforge::simd;

// Rotates the pairs (i, half + i) for i below half.
template <typename Vec, Direction Way, typename T>
OPFORGE_INLINE inline void rotate_halves(const T* x, const T* cos, const T* sin, T* out,
                                         int64_t half) {
  simd::for_each<Vec>(half, [=](auto at) OPFORGE_INLINE {
    const Vec a = at.load(x), b = at.load(x + half);
    const Vec straight_a = a * at.load(cos), straight_b = b * at.load(cos + half);
    const Vec sin_a = at.load(sin), sin_b = at.load(sin + half);
    at.store(out, Way == Direction::forward ? straight_a - b * sin_a : straight_a + b * sin_b);
    at.store(out + half,
             Way == Direction::forward ? straight_b + a * sin_b : straight_b - a * sin_a);
  });
}

template <typename Vec, Direction Way, typename T>
OPFORGE_INLINE inline void rotate_neighbours(const T* x, const T* cos, const T* sin, T* out,
                                             int64_t width) {
  if constexpr (Vec::lanes == 1) {
    for (int64_t i = 0; i < width; i += 2) {
      rotate_halves<Vec, Way>(x + i, cos + i, sin + i, out + i, 1);
    }
  } else {
    static constexpr int32_t partner[] = {1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14};
    static constexpr float signs[] = {-1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1};
    simd::for_each<Vec>(width, [=](auto at) OPFORGE_INLINE {
      const Vec value = at.load(x), signed_sin = at.load(sin) * Vec::load(signs);
      const Vec crossed = Way == Direction::forward ? value.permuted(partner) * signed_sin
                                                    : (value * signed_sin).permuted(partner);
      at.store(out, value.fma(at.load(cos), crossed));
    });
  }
}

template <typename T, Direction Way>
struct Rotation {
  static constexpr bool strided = true;

  Status plan(const Args& args, Plan& plan) { return require_dense_rows(args, plan); }

  Status launch(const Args& args, const Context& context) const {
    const Operands<T> in(args);
    const bool interleaved = args.interleaved;
    // Every head takes a run of positions while its table rows are in the first cache.
    const int64_t run = args.unsqueeze_dim == 1 ? 16 : 1, runs = opforge::ceil_div(in.length, run);
    const int64_t heads = in.q.count + in.k.count;

    const auto rotate = [&](auto isa, int64_t begin, int64_t end) OPFORGE_INLINE {
      using Vec = typename decltype(isa)::Vec;
      const int64_t width = in.width, passed = in.passed;
      for (int64_t item = begin; item < end; ++item) {
        const int64_t batch = item / runs, first = item % runs * run;
        const int64_t last = opforge::clamp(first + run, 0, in.length);
        for (int64_t index = 0; index < heads; ++index) {
          const Heads<T>& own = index < in.q.count ? in.q : in.k;
          const int64_t head = index < in.q.count ? index : index - in.q.count;
          for (int64_t position = first; position < last; ++position) {
            const T *cos = in.cos.at(batch, position), *sin = in.sin.at(batch, position);
            const T* x = own.in.at(batch, position, head);
            T* out = own.out.at(batch, position, head);
            if (interleaved) {
              rotate_neighbours<Vec, Way>(x, cos, sin, out, width);
            } else {
              rotate_halves<Vec, Way>(x, cos, sin, out, width / 2);
            }
            if (passed > 0) memcpy(out + width, x + width, passed * sizeof(T));
          }
        }
      }
    };
    const int64_t item_size = opforge::clamp(in.length, 0, run) * heads * (in.width + in.passed);
    simd::parallel_for(context, in.batch * runs, simd::grain_for(item_size), rotate);
    return ok;
  }
};
