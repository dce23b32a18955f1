#include <opforge/simd.h>

#include "../../indices.h"
#include "../weights.h"
#include "op.h"

namespace simd = opforge::simd;

// Each row lists the choices that read it. After moe_permute that is one, but it may be any number.
template <typename T>
struct MoeUnpermuteBackward {
  Status plan(const Args& args, Plan& plan) {
    plan.set_workspace((args.rows.size(0) + args.row_index.numel()) * sizeof(int32_t));
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    const int64_t count = args.rows.size(0), hidden = args.rows.size(1);
    const int64_t k = args.row_index.size(-1);
    OPFORGE_TRY(check_range(context, "row_index", args.row_index, count));
    const Indices row_index(args.row_index);
    int32_t *heads = context.workspace<int32_t>(), *next = heads + count;
    for (int64_t row = 0; row < count; ++row) heads[row] = -1;
    for (int64_t choice = 0; choice < args.row_index.numel(); ++choice) {
      next[choice] = heads[row_index[choice]];
      heads[row_index[choice]] = choice;
    }

    const Weights weights(args.weights), grad_weights(args.grad_weights);
    const T *all_dy = args.dy.data<T>(), *rows = args.rows.data<T>();
    T* grad_rows = args.grad_rows.data<T>();
    const auto spread = [=](auto isa, int64_t begin, int64_t end) OPFORGE_INLINE {
      using Vec = typename decltype(isa)::Vec;
      for (int64_t index = begin; index < end; ++index) {
        const T* row = rows + index * hidden;
        T* grad = grad_rows + index * hidden;
        const int32_t head = heads[index];
        const bool single = head >= 0 && next[head] < 0;
        for (int32_t choice = head; choice >= 0; choice = next[choice]) {
          const T* dy = all_dy + choice / k * hidden;
          const float weight = weights[choice];
          const auto step = [=](auto at, const Vec& sum) OPFORGE_INLINE {
            const Vec upstream = at.load(dy);
            if (single) at.store(grad, upstream * Vec(weight));
            return upstream.fma(at.load(row), sum);
          };
          grad_weights.set(choice, simd::sum<Vec>(hidden, step));
        }
        if (single) continue;
        simd::for_each<Vec>(hidden, [=](auto at) OPFORGE_INLINE {
          Vec sum(0.0f);
          for (int32_t choice = head; choice >= 0; choice = next[choice]) {
            sum = at.load(all_dy + choice / k * hidden).fma(Vec(weights[choice]), sum);
          }
          at.store(grad, sum);
        });
      }
    };
    simd::parallel_for(context, count, simd::grain_for(hidden), spread);
    return ok;
  }
};

OPFORGE_KERNEL(MoeUnpermuteBackward, float, half, bfloat16)
