#include "../scores_gpu.h"
#include "op.h"

constexpr int per_thread = 8;  // Experts in a tile, for each thread of the team.
constexpr int min_threads = 128, max_threads = 512;

// With w the weights, a choice adds w * dy to its logit's gradient. Dividing by a sum takes the
// mean, which is the sum of w * dy, from all that the sum covers. A sigmoid's own slope is 1 -
// itself.
template <typename T>
__global__ __launch_bounds__(max_threads) void differentiate(const T* __restrict__ dy,
                                                             const T* __restrict__ logits,
                                                             const int64_t* __restrict__ ids,
                                                             T* __restrict__ grad, int64_t tokens,
                                                             int experts, int k, bool normalize,
                                                             bool sigmoid, float scale) {
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int length = token < tokens ? experts : 0;  // Spare threads still reach the barriers.
  if (token >= tokens) k = 0;
  dy += token * k, ids += token * k, logits += token * length, grad += token * length;

  struct Choice {
    int64_t id;
    float logit, dy;
  };
  const auto read = [&](int j) {
    const int64_t id = ids[j];
    return id >= 0 && id < length ? Choice{id, logits[id], dy[j]} : Choice{-1, -INFINITY, 0.0f};
  };
  const Choice first = threadIdx.x < k ? read(threadIdx.x) : Choice{};
  const auto choice = [&](int j) { return j == threadIdx.x ? first : read(j); };

  const bool dense = !normalize && !sigmoid;  // Only then do unchosen logits have a gradient.
  Scores weight{sigmoid};
  if (dense) weight = normalized(false, length, [&](int i) { return float(logits[i]); });
  if (normalize) weight = normalized(sigmoid, k, [&](int j) { return choice(j).logit; });
  const float mean = team_sum(k, [&](int j) { return weight(choice(j).logit) * choice(j).dy; });
  const float spread = -mean * scale / weight.divisor;

  // An expert may be listed twice, so its terms are added up before they are rounded.
  __shared__ float tiles[max_threads * per_thread];
  const int width = blockDim.x, span = width * per_thread;
  float* tile = tiles + threadIdx.y * span;
  for (int start = 0; start < experts; start += span) {
#pragma unroll
    for (int i = 0; i < per_thread; ++i) {
      const int at = threadIdx.x + i * width;
      tile[at] = dense && start + at < length ? weight.undivided(logits[start + at]) * spread : 0;
    }
    __syncthreads();
    for (int j = threadIdx.x; j < k; j += width) {
      const Choice each = choice(j);
      if (each.id < start || each.id >= start + span) continue;
      const float share = weight(each.logit) * (sigmoid ? sigmoid_of(-each.logit) : 1.0f) * scale;
      atomicAdd(&tile[each.id - start], share * (each.dy - (normalize ? mean : 0.0f)));
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < per_thread; ++i) {
      const int at = threadIdx.x + i * width;
      if (start + at < length) grad[start + at] = tile[at];
    }
  }
}

template <typename T>
struct MoeTopkBackward {
  dim3 grid, block;

  Status plan(const Args& args, Plan& plan) {
    const int64_t experts = args.logits.size(-1), tokens = args.logits.rows();
    if (experts > 1 << 30 || args.dy.size(-1) > 1 << 30 || tokens > INT32_MAX) {
      return plan.decline("has too large a row or grid");
    }
    const bool busy = tokens >= 1024;  // The tokens fill the device, even with few threads each.
    const bool narrow = busy && experts <= 1024 && args.dy.size(-1) <= 64;
    const unsigned width = team_size(opforge::ceil_div(experts, per_thread), 8,
                                     narrow ? gpu::lane_group : max_threads);
    block = dim3(width, width <= gpu::lane_group ? min_threads / width : 1);
    grid = dim3(opforge::ceil_div(tokens, block.y));
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    return gpu::launch(context, differentiate<T>, grid, block, args.dy.data<T>(),
                       args.logits.data<T>(), args.expert_ids.data<int64_t>(),
                       args.grad_logits.data<T>(), args.logits.rows(), args.logits.size(-1),
                       args.dy.size(-1), args.normalize, args.scoring == "sigmoid", args.scale);
  }
};

OPFORGE_KERNEL(MoeTopkBackward, float, half, bfloat16)
