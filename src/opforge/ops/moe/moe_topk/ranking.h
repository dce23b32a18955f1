// How a GPU ranks one token's experts.
#pragma once

#include "../scores_gpu.h"
#include "rule.h"

// A key and its place as one integer that is larger for a better choice. No two are equal.
using Rank = unsigned long long;
inline constexpr Rank excluded = 0;

// As in torch.sort, NaN is above every number and the two zeros are equal.
__device__ inline Rank rank_of(float key, uint32_t place) {
  const uint32_t bits = opforge::bit_cast<uint32_t>(key + 0.0f);
  const uint32_t ordered = key != key ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
  return Rank{ordered} << 32 | (INT32_MAX - place);
}

__device__ inline int place_of(Rank rank) { return INT32_MAX - static_cast<uint32_t>(rank); }

__device__ inline Rank better(Rank a, Rank b) { return b > a ? b : a; }

// ByScore is rule.by_score, which keeps the scores and groups out of the plain kernel.
template <typename T, bool ByScore>
struct Token {
  const Rule& rule;
  const T* logits;
  const float* bias;
  Scores scores;
  const Rank* group_ranks = nullptr;
  Rank last_group = 0;  // The rank of the worst group that may be chosen from.

  __device__ Token(const Rule& rule, const T* logits, const float* bias)
      : rule(rule), logits(logits), bias(bias), scores{rule.sigmoid} {
    if (!rule.needs_softmax()) return;
    scores = normalized(false, rule.experts, [=](int expert) { return float(logits[expert]); });
  }

  // It is computed again wherever it is needed. The exact division keeps the compiler from fusing
  // the addition into it in some of those places, which would round differently.
  __device__ float key(int expert) const {
    const float logit = logits[expert];
    if (!ByScore) return logit;
    return (rule.sigmoid ? sigmoid_of(logit) : scores(logit)) + (bias ? bias[expert] : 0.0f);
  }

  __device__ Rank rank(int expert) const {
    const Rank own = rank_of(key(expert), expert);
    const bool grouped = ByScore && rule.groups > 1;
    return grouped && group_ranks[expert / rule.group_size] < last_group ? excluded : own;
  }

  // Ranks each group by the sum of its two best keys, with `lanes` threads to a group.
  __device__ void rank_groups(Rank* ranks, int lanes) {
    const int member = threadIdx.x & (lanes - 1);
    for (int start = 0; start < rule.groups; start += blockDim.x / lanes) {
      const int group = start + threadIdx.x / lanes;
      float first = -INFINITY, second = -INFINITY;
      // fmaxf drops a NaN, so `first` is made to hold on to one.
      const auto admit = [&](float other) {
        second = fmaxf(second, fminf(first, other));
        first = other > first || other != other ? other : first;
      };
      for (int i = member; group < rule.groups && i < rule.group_size; i += lanes) {
        admit(key(group * rule.group_size + i));
      }
      for (int distance = lanes / 2; distance > 0; distance /= 2) {
        second = fmaxf(second, gpu::shuffle_xor(second, distance));
        admit(gpu::shuffle_xor(first, distance));
      }
      if (member == 0 && group < rule.groups) ranks[group] = rank_of(first + second, group);
    }
    group_ranks = ranks;
    __syncthreads();
  }

  // Writes the weights of the first `count` choices, whose logits chosen(i) gives.
  template <typename Chosen>
  __device__ void weigh(T* weights, int count, const Chosen& chosen) const {
    Scores shares = rule.normalize ? normalized(rule.sigmoid, count, chosen) : scores;
    if (scores.divisor != scores.divisor) shares.divisor = scores.divisor;
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      weights[i] = shares(chosen(i)) * rule.scale;
    }
  }
};
