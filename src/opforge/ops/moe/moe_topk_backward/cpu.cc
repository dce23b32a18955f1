#include "../../indices.h"
#include "../softmax_cpu.h"
#include "op.h"

namespace simd = opforge::simd;

// With p the softmax, a logit's gradient is p * (its own dy - the sum of p * dy over the choices).
template <typename T>
struct MoeTopkBackward {
  Status plan(const Args& args, Plan& plan) {
    if (args.scoring != "softmax" || args.scale != 1) {
      return plan.decline("routes by a plain softmax only");
    }
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    const int64_t experts = args.logits.size(-1), k = args.dy.size(-1);
    OPFORGE_TRY(check_range(context, "expert_ids", args.expert_ids, experts));
    const T *all_dy = args.dy.data<T>(), *all_logits = args.logits.data<T>();
    const int64_t* all_ids = args.expert_ids.data<int64_t>();
    T* all_grad = args.grad_logits.data<T>();
    const bool normalize = args.normalize;

    const auto differentiate = [=](auto isa, int64_t begin, int64_t end) OPFORGE_INLINE {
      using Vec = typename decltype(isa)::Vec;
      for (int64_t token = begin; token < end; ++token) {
        const T *dy = all_dy + token * k, *logits = all_logits + token * experts;
        const int64_t* ids = all_ids + token * k;
        T* grad = all_grad + token * experts;

        float largest = normalize ? -INFINITY : largest_of<Vec>(logits, experts);
        for (int64_t j = 0; j < k; ++j) largest = larger(largest, logits[ids[j]]);
        float sum = 0.0f, mean = 0.0f;
        for (int64_t j = 0; j < k; ++j) {
          const float share = expf(logits[ids[j]] - largest);
          sum += share;
          mean += share * dy[j];
        }
        if (!normalize) sum = exponential_sum<Vec>(logits, experts, largest);
        mean /= sum;

        if (normalize) {
          memset(grad, 0, experts * sizeof(T));
        } else {
          simd::for_each<Vec>(experts, [=](auto at) OPFORGE_INLINE {
            at.store(grad, simd::exp(at.load(logits) - Vec(largest)) * Vec(-mean / sum));
          });
        }
        for (int64_t j = 0; j < k; ++j) {
          float own = normalize ? 0.0f : -mean;
          for (int64_t i = 0; i < k; ++i) {
            if (ids[i] == ids[j]) own += normalize ? dy[i] - mean : float(dy[i]);
          }
          grad[ids[j]] = expf(logits[ids[j]] - largest) / sum * own;
        }
      }
    };
    simd::parallel_for(context, args.logits.rows(), simd::grain_for(experts * k), differentiate);
    return ok;
  }
};

OPFORGE_KERNEL(MoeTopkBackward, float, half, bfloat16)
