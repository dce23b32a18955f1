#include "op.h"
#include "radix.h"

constexpr int held = 8;  // Ranks in each thread's registers.
constexpr int threads = 128;
constexpr int groups_per_thread = held / 2;
constexpr int sorted_in_shared = 2048;

template <typename T>
struct Tensors {
  const T* logits;
  const float* bias;
  T* weights;
  int64_t* ids;
  int64_t tokens;
};

// The team's best among rank(first), rank(first + step) and so on that is worse than `taken`.
template <typename RankAt>
__device__ Rank next_best(Rank taken, int first, int step, int count, const RankAt& rank) {
  Rank best = excluded;
  for (int i = first + threadIdx.x * step; i < count; i += blockDim.x * step) {
    if (const Rank each = rank(i); each < taken) best = better(best, each);
  }
  return across_lanes(best, blockDim.x, [](Rank a, Rank b) { return better(a, b); });
}

// For a few choices: a team within one lane group makes one in each round. A register holds the
// best of every span-th expert, and when that wins, the team finds the next best of those together.
template <typename T, bool ByScore>
__global__ __launch_bounds__(threads) void route_in_rounds(Tensors<T> all, Rule rule,
                                                           int group_lanes) {
  const int lane = threadIdx.x, width = blockDim.x, span = held * width;
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const bool real = row < all.tokens;  // Spare threads still take part in the shuffles.
  Token<T, ByScore> token(rule, all.logits + (real ? row : 0) * rule.experts, all.bias);
  if (ByScore && rule.groups > 1) {
    __shared__ Rank group_ranks[threads * groups_per_thread];
    Rank* own = group_ranks + threadIdx.y * width * groups_per_thread;
    token.rank_groups(own, group_lanes);
    Rank last = ~Rank{0};
    for (int i = 0; i < rule.top_groups; ++i) {
      last = next_best(last, 0, 1, rule.groups, [=](int group) { return own[group]; });
    }
    token.last_group = last;
  }

  Rank kept[held] = {};
  for (int first = lane; first < rule.experts; first += span) {
#pragma unroll
    for (int i = 0; i < held; ++i) {
      // Reading the last expert again, unlike skipping the read, lets all the loads start at once.
      const int expert = first + i * width;
      const Rank rank = token.rank(expert < rule.experts ? expert : rule.experts - 1);
      if (expert < rule.experts) kept[i] = better(kept[i], rank);
    }
  }
  int64_t* ids = all.ids + row * rule.k;
  int first_id = 0;
  for (int choice = 0; choice < rule.k; ++choice) {
    Rank best = better(better(better(kept[0], kept[1]), better(kept[2], kept[3])),
                       better(better(kept[4], kept[5]), better(kept[6], kept[7])));
    best = across_lanes(best, width, [](Rank a, Rank b) { return better(a, b); });
    const int expert = place_of(best);
    if (choice == lane) first_id = expert;
    if (real && (choice & (width - 1)) == lane) ids[choice] = expert;
    Rank next = excluded;
    if (rule.experts > span && choice + 1 < rule.k) {
      next = next_best(best, expert & (span - 1), span, rule.experts,
                       [&](int other) { return token.rank(other); });
    }
#pragma unroll
    for (int i = 0; i < held; ++i) kept[i] = place_of(kept[i]) == expert ? next : kept[i];
  }
  const float first_logit = token.logits[first_id];
  token.weigh(all.weights + row * rule.k, real ? rule.k : 0, [&](int choice) {
    return choice == lane ? first_logit : float(token.logits[ids[choice]]);
  });
}

// For many choices or a long row: a block finds a bound on the best ranks, and sorts those.
template <typename T, bool ByScore>
__global__ __launch_bounds__(1024) void route_by_sorting(Tensors<T> all, Rule rule, int group_lanes,
                                                         int spare, Rank* group_ranks) {
  __shared__ Rank shared[sorted_in_shared];
  __shared__ int count;
  const int64_t row = blockIdx.x;
  Token<T, ByScore> token(rule, all.logits + row * rule.experts, all.bias);
  if (ByScore && rule.groups > 1) {
    Rank* own = group_ranks + row * rule.groups;
    token.rank_groups(own, group_lanes);
    token.last_group =
        bound_of_best(rule.groups, rule.top_groups, 0, [=](int group) { return own[group]; });
  }

  if (threadIdx.x == 0) count = 0;
  const Rank bound =
      bound_of_best(rule.experts, rule.k, spare, [&](int expert) { return token.rank(expert); });
  int64_t* ids = all.ids + row * rule.k;
  Rank* ranks = rule.k <= sorted_in_shared ? shared : reinterpret_cast<Rank*>(ids);
#pragma unroll 4
  for (int expert = threadIdx.x; expert < rule.experts; expert += blockDim.x) {
    if (const Rank rank = token.rank(expert); rank >= bound) ranks[atomicAdd(&count, 1)] = rank;
  }
  __syncthreads();
  sort_ranks(ranks, count);
  for (int i = threadIdx.x; i < rule.k; i += blockDim.x) ids[i] = place_of(ranks[i]);
  token.weigh(all.weights + row * rule.k, rule.k,
              [&](int choice) { return float(token.logits[ids[choice]]); });
}

template <typename T>
struct MoeTopk {
  Rule rule;
  dim3 grid, block;
  bool in_rounds;
  int group_lanes, spare;

  Status plan(const Args& args, Plan& plan) {
    OPFORGE_TRY(rule.read(args, plan));
    const int64_t tokens = args.logits.rows();
    if (tokens > INT32_MAX) return plan.decline("has too many tokens");
    const int64_t wanted = opforge::ceil_div(rule.experts, held);
    const bool busy = tokens >= 1024;  // The tokens fill the device, even with few threads each.
    in_rounds = rounds_are_faster(busy) && rule.groups <= gpu::lane_group * groups_per_thread;
    if (in_rounds) {
      const unsigned width = team_size(wanted, 1, gpu::lane_group);
      block = dim3(width, threads / width);
    } else {
      block = dim3(team_size(wanted > rule.k / 2 ? wanted : rule.k / 2, 128, busy ? 256 : 1024));
      // Sorting a few ranks too many is cheaper than the passes that would tell them apart.
      spare = rule.k > sorted_in_shared ? 0 : team_size(rule.k + 32, 1, sorted_in_shared) - rule.k;
      if (rule.groups > 1) plan.set_workspace(tokens * rule.groups * sizeof(Rank));
    }
    grid = dim3(opforge::ceil_div(tokens, block.y));
    group_lanes = team_size(block.x / rule.groups / 2 + 1, 1, gpu::lane_group);
    return ok;
  }

  bool rounds_are_faster(bool busy) const { return rule.k <= 32 && (busy || rule.experts <= 4096); }

  Status launch(const Args& args, const Context& context) const {
    const Tensors<T> all{args.logits.data<T>(), args.bias.data<float>(), args.weights.data<T>(),
                         args.expert_ids.data<int64_t>(), args.logits.rows()};
    if (in_rounds) {
      const auto kernel = rule.by_score ? route_in_rounds<T, true> : route_in_rounds<T, false>;
      return gpu::launch(context, kernel, grid, block, all, rule, group_lanes);
    }
    const auto kernel = rule.by_score ? route_by_sorting<T, true> : route_by_sorting<T, false>;
    return gpu::launch(context, kernel, grid, block, all, rule, group_lanes, spare,
                       context.workspace<Rank>());
  }
};

OPFORGE_KERNEL(MoeTopk, float, half, bfloat16)
