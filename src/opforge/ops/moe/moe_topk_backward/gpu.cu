#include <opforge/gpu.h>

#include "op.h"

namespace gpu = opforge::gpu;

constexpr int width = 8;  // Threads for each token.
constexpr int tokens_per_block = 16;

// With p the softmax, a logit's gradient is p * (its own dy - the sum of p * dy over the choices).
template <typename T>
__global__ void differentiate(const T* __restrict__ dy, const T* __restrict__ logits,
                              const int64_t* __restrict__ ids, T* __restrict__ grad, int64_t tokens,
                              int experts, int k, bool normalize) {
  const int64_t token = int64_t{blockIdx.x} * tokens_per_block + threadIdx.y;
  if (token >= tokens) experts = k = 0;  // Spare threads still take part in the shuffles.
  dy += token * k, ids += token * k, logits += token * experts, grad += token * experts;
  const auto chosen = [&](int j) {
    return ids[j] >= 0 && ids[j] < experts ? float(logits[ids[j]]) : -INFINITY;
  };
  const auto in_softmax = [&](int i) { return normalize ? chosen(i) : float(logits[i]); };
  const int count = normalize ? k : experts;

  float largest = -INFINITY, sum = 0.0f, mean = 0.0f;
  for (int i = threadIdx.x; i < count; i += width) largest = fmaxf(largest, in_softmax(i));
  for (int distance = width / 2; distance > 0; distance /= 2) {
    largest = fmaxf(largest, gpu::shuffle_xor(largest, distance));
  }
  for (int i = threadIdx.x; i < count; i += width) sum += expf(in_softmax(i) - largest);
  for (int j = threadIdx.x; j < k; j += width) mean += expf(chosen(j) - largest) * dy[j];
  sum = gpu::group_sum(sum, width);
  mean = gpu::group_sum(mean, width) / sum;

  for (int expert = threadIdx.x; expert < experts; expert += width) {
    float own = normalize ? 0.0f : -mean;
    for (int j = 0; j < k; ++j) {
      if (ids[j] == expert) own += normalize ? dy[j] - mean : float(dy[j]);
    }
    grad[expert] = own == 0.0f ? 0.0f : expf(logits[expert] - largest) / sum * own;
  }
}

template <typename T>
struct MoeTopkBackward {
  dim3 grid;

  Status plan(const Args& args, Plan& plan) {
    if (args.scoring != "softmax" || args.scale != 1) {
      return plan.decline("routes by a plain softmax only");
    }
    const int64_t blocks = opforge::ceil_div(args.logits.rows(), tokens_per_block);
    if (args.logits.size(-1) > 1 << 30 || args.dy.size(-1) > 1 << 30 || blocks > INT32_MAX) {
      return plan.decline("has too large a row or grid");
    }
    grid = dim3(blocks);
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    return gpu::launch(context, differentiate<T>, grid, dim3(width, tokens_per_block),
                       args.dy.data<T>(), args.logits.data<T>(), args.expert_ids.data<int64_t>(),
                       args.grad_logits.data<T>(), args.logits.rows(), args.logits.size(-1),
                       args.dy.size(-1), args.normalize);
  }
};

OPFORGE_KERNEL(MoeTopkBackward, float, half, bfloat16)
