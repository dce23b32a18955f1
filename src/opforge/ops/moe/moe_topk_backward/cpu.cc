#include "../../indices.h"
#include "../scores_cpu.h"
#include "op.h"

namespace simd = opforge::simd;

// The loss's slopes by one token's weights, which are w.
struct Slopes {
  float mean;    // The sum of w * dy. Dividing by a sum takes this from all that the sum covers.
  float spread;  // What an unchosen logit's gradient is of its undivided score.
};

// Writes each choice's share of its own dy: w, times a sigmoid's slope of 1 - itself.
template <typename Vec, typename T>
OPFORGE_INLINE inline Slopes share_out(const T* logits, const int64_t* ids, const T* dy, int64_t k,
                                       bool sigmoid, bool normalize, float scale, Scores row,
                                       float* chosen, float* shares) {
  gather<Vec>(logits, ids, k, chosen);
  const float inverse = 1 / undivided_weights<Vec>(chosen, k, sigmoid, normalize, row, shares);
  float mean = 0.0f;
  for (int64_t j = 0; j < k; ++j) mean += shares[j] * dy[j];
  for (int64_t at = 0; at < k; at += Vec::lanes) {
    Vec share = Vec::load(shares + at) * Vec(inverse) * Vec(scale);
    if (sigmoid) share = share * sigmoid_of(Vec(0.0f) - Vec::load(chosen + at));
    share.store(shares + at);
  }
  return {mean * inverse, -mean * inverse * inverse * scale};
}

template <typename T>
struct MoeTopkBackward {
  Status launch(const Args& args, const Context& context) const {
    const int64_t experts = args.logits.size(-1), k = args.dy.size(-1);
    OPFORGE_TRY(check_range(context, "expert_ids", args.expert_ids, experts));
    const T *all_dy = args.dy.data<T>(), *all_logits = args.logits.data<T>();
    const int64_t* all_ids = args.expert_ids.data<int64_t>();
    T* all_grad = args.grad_logits.data<T>();
    const bool normalize = args.normalize, sigmoid = args.scoring == "sigmoid";
    const bool dense = !normalize && !sigmoid;  // Only then do unchosen logits have a gradient.
    const float scale = args.scale;

    const auto differentiate = [=](auto isa, int64_t begin, int64_t end) OPFORGE_INLINE {
      using Vec = typename decltype(isa)::Vec;
      Scratch scratch(padded(experts) + 2 * padded(k));
      float *sums = scratch.data(), *chosen = sums + padded(experts), *shares = chosen + padded(k);
      if (!dense) memset(sums, 0, experts * sizeof(float));
      for (int64_t token = begin; token < end; ++token) {
        const T *dy = all_dy + token * k, *logits = all_logits + token * experts;
        const int64_t* ids = all_ids + token * k;
        T* grad = all_grad + token * experts;

        Scores row{};
        if (dense) {
          widen<Vec>(logits, experts, sums);
          row = undivided_softmax<Vec>(sums, experts, sums);
        }
        // A vector of a few choices takes longer to gather than they take one by one.
        const Slopes slopes =
            k <= 3 ? share_out<simd::Scalar::Vec>(logits, ids, dy, k, sigmoid, normalize, scale,
                                                  row, chosen, shares)
                   : share_out<Vec>(logits, ids, dy, k, sigmoid, normalize, scale, row, chosen,
                                    shares);
        for (int64_t at = 0; dense && at < experts; at += Vec::lanes) {
          (Vec::load(sums + at) * Vec(slopes.spread)).store(sums + at);
        }
        // An expert may be listed twice, so its terms are added up before they are rounded.
        const float taken = normalize ? slopes.mean : 0.0f;
        for (int64_t j = 0; j < k; ++j) sums[ids[j]] += shares[j] * (dy[j] - taken);
        if (dense) {
          simd::for_each<Vec>(
              experts, [=](auto at) OPFORGE_INLINE { at.store(grad, Vec::load(sums + at.index)); });
        } else {
          memset(grad, 0, experts * sizeof(T));
          for (int64_t j = 0; j < k; ++j) grad[ids[j]] = sums[ids[j]];
          for (int64_t j = 0; j < k; ++j) sums[ids[j]] = 0.0f;
        }
      }
    };
    simd::parallel_for(context, args.logits.rows(), simd::grain_for(experts + 64 * k),
                       differentiate);
    return ok;
  }
};

OPFORGE_KERNEL(MoeTopkBackward, float, half, bfloat16)
