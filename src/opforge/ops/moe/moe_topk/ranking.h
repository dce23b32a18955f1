// How a GPU ranks one token's experts.
#pragma once

#include "../scores_gpu.h"
#include "rule.h"

// A key and its place as one integer that is larger for a better choice. No two are equal.
using Rank = unsigned long long;
inline constexpr Rank no_rank = 0;

// As in torch.sort, NaN is above every number and the two zeros are equal.
__device__ inline Rank rank_of(float key, uint32_t place) {
  const uint32_t bits = opforge::bit_cast<uint32_t>(key + 0.0f);
  const uint32_t ordered = key != key ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
  return Rank{ordered} << 32 | (INT32_MAX - place);
}

__device__ inline int place_of(Rank rank) { return INT32_MAX - static_cast<uint32_t>(rank); }

__device__ inline float key_of(Rank rank) {
  const uint32_t ordered = rank >> 32;
  return opforge::bit_cast<float>(ordered >> 31 ? ordered ^ 1u << 31 : ~ordered);
}

__device__ inline Rank better(Rank a, Rank b) { return b > a ? b : a; }

// ByScore is rule.by_score, which keeps the scores and groups out of the plain kernel.
template <typename T, bool ByScore, bool Wide>
struct Token {
  struct Expert {
    T logit;
    float bias;
  };

  const Rule& rule;
  const T* logits;
  const float* bias;
  Scores scores;
  const Rank* group_ranks = nullptr;
  Rank last_group = 0;  // The rank of the worst group that may be chosen from.

  __device__ Token(const Rule& rule, const T* logits, const float* bias)
      : rule(rule), logits(logits), bias(bias), scores{rule.sigmoid} {
    if (ByScore && !rule.sigmoid) scores = softmax_of<Wide>(logits, rule.experts);
  }

  __device__ Expert read(int place) const {
    return {logits[place], ByScore && bias ? bias[place] : 0.0f};
  }

  // It is computed again wherever it is needed. The exact division keeps the compiler from fusing
  // the addition into it in some of those places, which would round differently.
  __device__ float key(Expert expert) const {
    const float logit = expert.logit;
    if (!ByScore) return logit;
    const float power = expf(rule.sigmoid ? -logit : logit - scores.largest);
    return (rule.sigmoid ? 1.0f : power) / (rule.sigmoid ? 1.0f + power : scores.divisor) +
           expert.bias;
  }

  // Calls use(rank, slot) for the experts first, first + step and so on that may be chosen.
  template <int Batch, typename Use>
  __device__ void each_rank(int first, int step, const Use& use) const {
    const auto rank = [&](Expert expert, int place, int slot) {
      if (ByScore && rule.groups > 1 && group_ranks[place / rule.group_size] < last_group) return;
      use(rank_of(key(expert), place), slot);
    };
    in_batches<Batch>(first, step, rule.experts, [&](int place) { return read(place); }, rank);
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
      if (group < rule.groups) {
        in_batches<row_batch>(
            member, lanes, rule.group_size,
            [&](int i) { return read(group * rule.group_size + i); },
            [&](Expert expert, int, int) { admit(key(expert)); });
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
  __device__ void weigh(T* weights, int count, Rank best, const Chosen& chosen) const {
    Scores shares = scores;
    if (rule.normalize) {
      const float largest =
          ByScore && !rule.sigmoid ? team_max<Wide, 1>(count, chosen) : key_of(best);
      shares = normalized<Wide>(rule.sigmoid, largest, count, chosen);
      if (ByScore && scores.divisor != scores.divisor) shares.divisor = scores.divisor;
    } else if (!ByScore && !rule.sigmoid) {
      shares = softmax_of<Wide>(logits, rule.experts, key_of(best));
    }
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      weights[i] = shares(chosen(i)) * rule.scale;
    }
  }
};
