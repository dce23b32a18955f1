#include <opforge/gpu.h>

#include "op.h"
#include "ranking.h"

namespace gpu = opforge::gpu;

// A thread keeps this many ranks in registers. Further experts are read again for each choice.
constexpr int held = 8;
constexpr int threads = 128;

// The blockDim.x threads of a token are within one lane group.
template <typename T>
__global__ __launch_bounds__(threads) void route(const T* __restrict__ all_logits, T* weights,
                                                 int64_t* ids, int64_t tokens, int experts, int k,
                                                 bool normalize) {
  const int lane = threadIdx.x, width = blockDim.x;
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const bool real = token < tokens;  // Spare threads still take part in the shuffles.
  const T* logits = all_logits + (real ? token : 0) * experts;

  Rank kept[held];
#pragma unroll
  for (int i = 0; i < held; ++i) {
    const int expert = lane + i * width;
    kept[i] = expert < experts ? rank_of(logits[expert], expert) : 0;
  }
  Rank taken = ~Rank{0};
  float largest = 0.0f, sum = 0.0f;
  for (int choice = 0; choice < k; ++choice) {
    Rank best = 0;
#pragma unroll
    for (int i = 0; i < held; ++i) best = better(best, kept[i], taken);
    for (int expert = lane + held * width; expert < experts; expert += width) {
      best = better(best, rank_of(logits[expert], expert), taken);
    }
    for (int distance = width / 2; distance > 0; distance /= 2) {
      best = better(best, gpu::shuffle_xor(best, distance), taken);
    }
    taken = best;
    if (choice == 0) largest = logit_of(best);
    sum += expf(logit_of(best) - largest);
    if (real && (choice & (width - 1)) == lane) ids[token * k + choice] = expert_of(best);
  }
  if (!normalize) {
    sum = 0.0f;
    for (int expert = lane; expert < experts; expert += width)
      sum += expf(logits[expert] - largest);
    sum = gpu::group_sum(sum, width);
  }
  for (int choice = lane; real && choice < k; choice += width) {
    weights[token * k + choice] = expf(logits[ids[token * k + choice]] - largest) / sum;
  }
}

template <typename T>
struct MoeTopk {
  dim3 grid, block;

  Status plan(const Args& args, Plan& plan) {
    if (args.scoring != "softmax" || args.bias || args.groups > 1 || args.scale != 1) {
      return plan.decline("routes by a plain softmax only");
    }
    const int64_t experts = args.logits.size(-1);
    unsigned width = 1;
    while (width < gpu::lane_group && width * held < experts) width *= 2;
    block = dim3(width, threads / width);
    const int64_t blocks = opforge::ceil_div(args.logits.rows(), block.y);
    if (experts > 1 << 30 || blocks > INT32_MAX) return plan.decline("has too large a row or grid");
    grid = dim3(blocks);
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    return gpu::launch(context, route<T>, grid, block, args.logits.data<T>(),
                       args.weights.data<T>(), args.expert_ids.data<int64_t>(), args.logits.rows(),
                       args.logits.size(-1), args.k, args.normalize);
  }
};

OPFORGE_KERNEL(MoeTopk, float, half, bfloat16)
