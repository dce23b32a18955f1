#include "../softmax_cpu.h"
#include "op.h"
#include "ranking.h"

namespace simd = opforge::simd;

// Strikes out the largest of a copy k times. False unless the logits are finite and fit the copy.
template <typename Vec, typename T>
OPFORGE_INLINE inline bool choose_finite(const T* logits, int64_t experts, int64_t k,
                                         int64_t* ids) {
  constexpr int capacity = 1024, span = 64;
  if (experts > capacity) return false;
  alignas(64) float left[capacity];
  const float poison = simd::sum<Vec>(experts, [&](auto at, const Vec& sum) OPFORGE_INLINE {
    const Vec value = at.load(logits);
    value.store(left + at.index);
    return value.fma(Vec(0.0f), sum);
  });
  if (poison != 0.0f) return false;
  const int64_t padded = opforge::ceil_div(experts, Vec::lanes) * Vec::lanes;
  for (int64_t index = experts; index < padded; ++index) left[index] = -INFINITY;

  for (int64_t choice = 0; choice < k; ++choice) {
    const Vec largest(largest_of<Vec>(left, padded));
    // One mask for a whole span leaves no branch that depends on where the largest is.
    uint64_t differs = ~uint64_t{0};
    int64_t first = -span;
    while (differs == ~uint64_t{0}) {
      first += span;
      differs = 0;
      for (int at = 0; at < span && first + at < padded; at += Vec::lanes) {
        differs |= uint64_t{(Vec::load(left + first + at) - largest).nonzero()} << at;
      }
    }
    ids[choice] = first + __builtin_ctzll(~differs);
    left[ids[choice]] = -INFINITY;
  }
  return true;
}

template <typename T>
__attribute__((noinline)) void choose_any(const T* logits, int64_t experts, int64_t k,
                                          int64_t* ids) {
  Rank taken = ~Rank{0};
  for (int64_t choice = 0; choice < k; ++choice) {
    Rank best = 0;
    for (int64_t expert = 0; expert < experts; ++expert) {
      best = better(best, rank_of(logits[expert], expert), taken);
    }
    ids[choice] = expert_of(taken = best);
  }
}

template <typename T>
struct MoeTopk {
  Status plan(const Args& args, Plan& plan) {
    if (args.scoring != "softmax" || args.bias || args.groups > 1 || args.scale != 1) {
      return plan.decline("routes by a plain softmax only");
    }
    return args.logits.size(-1) > 1 << 30 ? plan.decline("has too many experts") : ok;
  }

  Status launch(const Args& args, const Context& context) const {
    const int64_t experts = args.logits.size(-1), k = args.k;
    const T* all_logits = args.logits.data<T>();
    T* all_weights = args.weights.data<T>();
    int64_t* all_ids = args.expert_ids.data<int64_t>();
    const bool normalize = args.normalize;

    const auto route = [=](auto isa, int64_t begin, int64_t end) OPFORGE_INLINE {
      using Vec = typename decltype(isa)::Vec;
      for (int64_t token = begin; token < end; ++token) {
        const T* logits = all_logits + token * experts;
        T* weights = all_weights + token * k;
        int64_t* ids = all_ids + token * k;
        if (!choose_finite<Vec>(logits, experts, k, ids)) choose_any(logits, experts, k, ids);

        for (int64_t choice = 0; choice < k; ++choice) weights[choice] = logits[ids[choice]];
        const float largest = weights[0];
        const Vec sum(
            exponential_sum<Vec>(normalize ? weights : logits, normalize ? k : experts, largest));
        simd::for_each<Vec>(k, [&](auto at) OPFORGE_INLINE {
          at.store(weights, simd::exp(at.load(weights) - Vec(largest)) / sum);
        });
      }
    };
    simd::parallel_for(context, args.logits.rows(), simd::grain_for(experts * k), route);
    return ok;
  }
};

OPFORGE_KERNEL(MoeTopk, float, half, bfloat16)
