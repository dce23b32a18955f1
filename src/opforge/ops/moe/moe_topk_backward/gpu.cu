#include "../scores_gpu.h"
#include "op.h"

constexpr int per_thread = 8;  // Experts in a tile, for each thread of the team.
constexpr int narrow_threads = 128, wide_threads = 512;  // In a block.

// With w the weights, a choice adds w * dy to its logit's gradient. Dividing by a sum takes the
// mean, which is the sum of w * dy, from all that the sum covers. A sigmoid's own slope is 1 -
// itself.
template <typename T, bool Wide>
__global__ __launch_bounds__(wide_threads) void differentiate(const T* __restrict__ dy,
                                                              const T* __restrict__ logits,
                                                              const int64_t* __restrict__ ids,
                                                              T* __restrict__ grad, int64_t tokens,
                                                              int experts, int k, bool normalize,
                                                              bool sigmoid, float scale) {
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const bool real = token < tokens;  // Spare threads repeat the first token, and write nothing.
  const int64_t row = real ? token : 0;
  dy += row * k, ids += row * k, logits += row * experts, grad += row * experts;

  struct Choice {
    int64_t id;
    float logit, dy;
  };
  const auto read = [&](int j) {
    const int64_t id = ids[j];
    return id >= 0 && id < experts ? Choice{id, logits[id], dy[j]} : Choice{-1, -INFINITY, 0.0f};
  };
  const Choice first = threadIdx.x < k ? read(threadIdx.x) : Choice{};
  const auto choice = [&](int j) { return j == threadIdx.x ? first : read(j); };

  const bool dense = !normalize && !sigmoid;  // Only then do unchosen logits have a gradient.
  Scores weight{sigmoid};
  if (dense) weight = softmax_of<Wide>(logits, experts);
  if (normalize) {
    const auto chosen = [&](int j) { return choice(j).logit; };
    weight = normalized<Wide>(sigmoid, sigmoid ? 0.0f : team_max<Wide, 1>(k, chosen), k, chosen);
  }
  const float mean =
      team_sum<Wide, 1>(k, choice, [&](Choice each) { return weight(each.logit) * each.dy; });
  const float spread = -mean * scale / weight.divisor;

  // An expert may be listed twice, so its terms are added up before they are rounded.
  __shared__ float tiles[(Wide ? wide_threads : narrow_threads) * per_thread];
  const int width = blockDim.x, span = width * per_thread;
  float* tile = tiles + threadIdx.y * span;
  for (int start = 0; start < experts; start += span) {
    const int count = experts - start < span ? experts - start : span;
    if (dense) {
      in_batches<per_thread>(
          threadIdx.x, width, count, [&](int at) { return logits[start + at]; },
          [&](float logit, int at, int) { tile[at] = expf(logit - weight.largest) * spread; });
    } else {
#pragma unroll
      for (int i = 0; i < per_thread; ++i) tile[threadIdx.x + i * width] = 0.0f;
    }
    __syncthreads();
    in_batches<1>(threadIdx.x, width, k, choice, [&](Choice each, int, int) {
      if (each.id < start || each.id >= start + span) return;
      const float share = weight(each.logit) * (sigmoid ? sigmoid_of(-each.logit) : 1.0f) * scale;
      atomicAdd(&tile[each.id - start], share * (each.dy - (normalize ? mean : 0.0f)));
    });
    __syncthreads();
#pragma unroll
    for (int i = 0; i < per_thread; ++i) {
      const int at = threadIdx.x + i * width;
      if (real && at < count) grad[start + at] = tile[at];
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
    const int64_t k = args.dy.size(-1), tiled = opforge::ceil_div(experts, per_thread);
    const unsigned most = busy && experts <= 2048 && k <= 64 ? gpu::lane_group : wide_threads;
    const unsigned width = team_size(tiled > k ? tiled : k, 4, most);
    block = dim3(width, width <= gpu::lane_group ? narrow_threads / width : 1);
    grid = dim3(opforge::ceil_div(tokens, block.y));
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    const auto kernel =
        block.x > gpu::lane_group ? differentiate<T, true> : differentiate<T, false>;
    return gpu::launch(context, kernel, grid, block, args.dy.data<T>(), args.logits.data<T>(),
                       args.expert_ids.data<int64_t>(), args.grad_logits.data<T>(),
                       args.logits.rows(), args.logits.size(-1), args.dy.size(-1), args.normalize,
                       args.scoring == "sigmoid", args.scale);
  }
};

OPFORGE_KERNEL(MoeTopkBackward, float, half, bfloat16)
