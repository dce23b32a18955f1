// The CPU kernel of rms_norm_backward and, if Added, of add_rms_norm_backward.
#pragma once

#include <math.h>
#include <opforge/simd.h>

#include "operands.h"

namespace simd = opforge::simd;

// Rows are cut into chunks, and each adds up its own share of the weight's gradient in float32.
template <typename T, bool Added>
struct Backward {
  static constexpr bool strided = true;
  int64_t chunks;

  Status plan(const Args& args, Plan& plan) {
    if (args.offset != 0) return plan.decline("takes no offset");
    OPFORGE_TRY(require_rows(plan, {&args.dy, &dx_of<Added>(args), &args.x, &args.weight}));
    const int64_t hidden = args.x.size(-1);
    // The thread count plays no part, so that results are the same on any machine.
    // Short chunks keep each running sum's error small.
    chunks = opforge::clamp(args.x.rows() / 24, 1, 128);
    plan.set_workspace(chunks * hidden * sizeof(float));
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    const BackwardOperands<T, Added> in(args);
    const int64_t rows = in.rows, hidden = in.hidden, chunks = this->chunks;
    if (hidden == 0) return ok;
    const T* weight = in.weight;
    T* grad_weight = args.grad_weight.data<T>();
    float* shares = context.workspace<float>();

    simd::parallel_for(
        context, chunks, simd::grain_for(rows / chunks * hidden),
        [=](auto isa, int64_t begin, int64_t end) OPFORGE_INLINE {
          using Vec = typename decltype(isa)::Vec;
          for (int64_t chunk = begin; chunk < end; ++chunk) {
            float* share = shares + chunk * hidden;
            memset(share, 0, hidden * sizeof(float));
            for (int64_t row = rows * chunk / chunks; row < rows * (chunk + 1) / chunks; ++row) {
              const T *dy = in.dy[row], *dx = in.dx[row], *x = in.x[row];
              T* grad_x = in.grad_x + row * hidden;
              const float dot = simd::sum<Vec>(hidden, [=](auto at, const Vec& sum) OPFORGE_INLINE {
                return (at.load(dy) * at.load(weight)).fma(at.load(x), sum);
              });
              const float squares =
                  simd::sum<Vec>(hidden, [=](auto at, const Vec& sum) OPFORGE_INLINE {
                    const Vec value = at.load(x);
                    return value.fma(value, sum);
                  });
              const float scale = 1.0f / sqrtf(squares / hidden + in.eps);
              const float along_x = -dot * scale * scale / hidden * scale;
              simd::for_each<Vec>(hidden, [=](auto at) OPFORGE_INLINE {
                const Vec scaled = at.load(dy) * Vec(scale), value = at.load(x);
                const Vec rest =
                    Added ? value.fma(Vec(along_x), at.load(dx)) : value * Vec(along_x);
                at.store(grad_x, scaled.fma(at.load(weight), rest));
                at.store(share, scaled.fma(value, at.load(share)));
              });
            }
          }
        });

    const auto add_up = [=](auto isa, int64_t begin, int64_t end) OPFORGE_INLINE {
      using Vec = typename decltype(isa)::Vec;
      float* total = shares + begin;
      for (int64_t chunk = 1; chunk < chunks; ++chunk) {
        simd::for_each<Vec>(end - begin, [=](auto at) OPFORGE_INLINE {
          at.store(total, at.load(total) + at.load(total + chunk * hidden));
        });
      }
      simd::for_each<Vec>(end - begin, [=](auto at) OPFORGE_INLINE {
        at.store(grad_weight + begin, at.load(total));
      });
    };
    simd::parallel_for(context, hidden, simd::grain_for(chunks), add_up);
    return ok;
  }
};
