// A token's scores and the weights of its choices, on a GPU.
//
// The threads that share threadIdx.y are a team, and work on one token. blockDim.x is a power of
// two, and a team that is wider than a lane group is its whole block. Every thread of the block
// calls each function that combines values.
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

template <typename Combine>
__device__ float across_team(float value, const Combine& combine) {
  if (blockDim.x <= gpu::lane_group) return across_lanes(value, blockDim.x, combine);
  __shared__ float partial[1024 / gpu::lane_group];
  const int count = blockDim.x / gpu::lane_group;
  value = across_lanes(value, gpu::lane_group, combine);
  __syncthreads();
  if (threadIdx.x % gpu::lane_group == 0) partial[threadIdx.x / gpu::lane_group] = value;
  __syncthreads();
  return across_lanes(partial[threadIdx.x & (count - 1)], count, combine);
}

// The sum of term(i) for i below count. Thread i % blockDim.x asks for term(i).
template <typename Term>
__device__ float team_sum(int count, const Term& term) {
  float sum = 0.0f;
  for (int i = threadIdx.x; i < count; i += blockDim.x) sum += term(i);
  return across_team(sum, [](float a, float b) { return a + b; });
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

// The scores of logit(0) to logit(count - 1), scaled to a sum of one.
template <typename Logit>
__device__ Scores normalized(bool sigmoid, int count, const Logit& logit) {
  Scores scores{sigmoid, -INFINITY};
  if (!sigmoid) {
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      scores.largest = fmaxf(scores.largest, logit(i));
    }
    scores.largest = across_team(scores.largest, [](float a, float b) { return fmaxf(a, b); });
  }
  scores.divisor = team_sum(count, [&](int i) { return scores.undivided(logit(i)); });
  if (sigmoid) scores.divisor += sigmoid_epsilon;
  return scores;
}

// The least power of two from `low` to `high` that is at least `wanted`, or else `high`.
inline unsigned team_size(int64_t wanted, unsigned low, unsigned high) {
  while (low < wanted && low < high) low *= 2;
  return low;
}
