// A token's scores and the weights of its choices, on a GPU.
//
// The threads that share threadIdx.y are a team, and work on one token. blockDim.x is a power of
// two. A Wide team is its whole block, and any other is within a lane group. Every thread of the
// block calls each function that combines values.
#pragma once

#include <opforge/gpu.h>

#include "scores.h"

namespace gpu = opforge::gpu;

// Combines over aligned groups of `width` lanes, a power of two up to a lane group.
template <typename Value, typename Combine>
__device__ Value across_lanes(Value value, int width, const Combine& combine) {
#pragma unroll
  for (int distance = gpu::lane_group / 2; distance > 0; distance /= 2) {
    if (distance < width) value = combine(value, gpu::shuffle_xor(value, distance));
  }
  return value;
}

template <bool Wide, typename Combine>
__device__ float across_team(float value, const Combine& combine) {
  if (!Wide) return across_lanes(value, blockDim.x, combine);
  __shared__ float partial[1024 / gpu::lane_group];
  const int count = blockDim.x / gpu::lane_group;
  value = across_lanes(value, gpu::lane_group, combine);
  __syncthreads();
  if (threadIdx.x % gpu::lane_group == 0) partial[threadIdx.x / gpu::lane_group] = value;
  __syncthreads();
  return across_lanes(partial[threadIdx.x & (count - 1)], count, combine);
}

// Calls use(read(i), i, its slot in the batch) for i = offset, offset + step and so on below count.
// It starts Batch reads before it waits for one: reading the last item again, unlike skipping the
// read, leaves no branch between them.
//
// Every thread goes round as often. When lanes left a loop of atomics at different times, CUDA 13.0
// let some of them reach the next barrier alone, and the block's warps fell out of step.
template <int Batch, typename Read, typename Use>
__device__ void in_batches(int offset, int step, int count, const Read& read, const Use& use) {
#pragma unroll 1
  for (int done = 0; done < count; done += Batch * step) {
    const int first = done + offset;
    if (first >= count) continue;
    decltype(read(0)) items[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      items[i] = read(i == 0 || first + i * step < count ? first + i * step : count - 1);
    }
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      if (first + i * step < count) use(items[i], first + i * step, i);
    }
  }
}

// The sum of term(read(i)) for i below count. Thread i % blockDim.x reads item i.
template <bool Wide, int Batch, typename Read, typename Term>
__device__ float team_sum(int count, const Read& read, const Term& term) {
  float sum = 0.0f;
  in_batches<Batch>(threadIdx.x, blockDim.x, count, read,
                    [&](auto item, int, int) { sum += term(item); });
  return across_team<Wide>(sum, [](float a, float b) { return a + b; });
}

template <bool Wide, int Batch, typename Read>
__device__ float team_max(int count, const Read& read) {
  float most = -INFINITY;
  in_batches<Batch>(threadIdx.x, blockDim.x, count, read,
                    [&](float item, int, int) { most = fmaxf(most, item); });
  return across_team<Wide>(most, [](float a, float b) { return fmaxf(a, b); });
}

__device__ inline float sigmoid_of(float logit) { return 1.0f / (1.0f + expf(-logit)); }

// A score is the sigmoid, or else exp(logit - largest), over the divisor.
struct Scores {
  bool sigmoid;
  float largest = 0.0f, divisor = 1.0f;

  __device__ float undivided(float logit) const {
    return sigmoid ? sigmoid_of(logit) : expf(logit - largest);
  }
  __device__ float operator()(float logit) const { return undivided(logit) / divisor; }
};

inline constexpr int row_batch = 8;

// The softmax of a row whose largest logit is known.
template <bool Wide, typename T>
__device__ Scores softmax_of(const T* logits, int experts, float largest) {
  const auto term = [=](float logit) { return expf(logit - largest); };
  return {false, largest,
          team_sum<Wide, row_batch>(experts, [=](int i) { return logits[i]; }, term)};
}

template <bool Wide, typename T>
__device__ Scores softmax_of(const T* logits, int experts) {
  const float largest = team_max<Wide, row_batch>(experts, [=](int i) { return logits[i]; });
  return softmax_of<Wide>(logits, experts, largest);
}

// The scores of the logits chosen(0) to chosen(k - 1), scaled to a sum of one.
template <bool Wide, typename Chosen>
__device__ Scores normalized(bool sigmoid, float largest, int k, const Chosen& chosen) {
  Scores scores{sigmoid, largest};
  scores.divisor =
      team_sum<Wide, 1>(k, chosen, [&](float logit) { return scores.undivided(logit); });
  if (sigmoid) scores.divisor += sigmoid_epsilon;
  return scores;
}

// The least power of two from `low` to `high` that is at least `wanted`, or else `high`.
inline unsigned team_size(int64_t wanted, unsigned low, unsigned high) {
  while (low < wanted && low < high) low *= 2;
  return low;
}
