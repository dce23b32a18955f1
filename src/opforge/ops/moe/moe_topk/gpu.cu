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

__device__ inline Rank team_best(Rank rank) {
  return across_lanes(rank, blockDim.x, [](Rank a, Rank b) { return better(a, b); });
}

// The team's best among the ranks that visit() gives which are worse than `taken`.
template <typename Visit>
__device__ Rank next_best(Rank taken, const Visit& visit) {
  Rank best = no_rank;
  visit([&](Rank each, int) { best = each < taken ? better(best, each) : best; });
  return team_best(best);
}

// Visits a thread's share of some stored ranks.
__device__ inline auto each_of(const Rank* ranks, int count) {
  return [=](const auto& use) {
    in_batches<1>(
        threadIdx.x, blockDim.x, count, [=](int i) { return ranks[i]; },
        [&](Rank rank, int, int slot) { use(rank, slot); });
  };
}

// For a few choices: a team within one lane group makes one in each round. A register holds the
// best of every span-th expert, and when that wins, the team finds the next best of those together.
template <typename T, bool ByScore>
__global__ __launch_bounds__(threads) void route_in_rounds(Tensors<T> all, Rule rule,
                                                           int group_lanes) {
  const int lane = threadIdx.x, width = blockDim.x, span = held * width;
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const bool real = row < all.tokens;  // Spare threads still take part in the shuffles.
  Token<T, ByScore, false> token(rule, all.logits + (real ? row : 0) * rule.experts, all.bias);
  if (ByScore && rule.groups > 1) {
    __shared__ Rank group_ranks[threads * groups_per_thread];
    Rank* own = group_ranks + threadIdx.y * width * groups_per_thread;
    token.rank_groups(own, group_lanes);
    Rank last = ~Rank{0};
    for (int i = 0; i < rule.top_groups; ++i) last = next_best(last, each_of(own, rule.groups));
    token.last_group = last;
  }

  Rank kept[held] = {};
  token.template each_rank<held>(
      lane, width, [&](Rank rank, int slot) { kept[slot] = better(kept[slot], rank); });
  int64_t* ids = all.ids + row * rule.k;
  Rank top = no_rank, own = rank_of(0.0f, 0);  // The first choice, and the first of this thread's.
#pragma unroll 1
  for (int choice = 0; choice < rule.k; ++choice) {
    const Rank best = team_best(better(better(better(kept[0], kept[1]), better(kept[2], kept[3])),
                                       better(better(kept[4], kept[5]), better(kept[6], kept[7]))));
    const int expert = place_of(best);
    if (choice == 0) top = best;
    if (choice == lane) own = best;
    if (real && (choice & (width - 1)) == lane) ids[choice] = expert;
    Rank next = no_rank;
    if (rule.experts > span && choice + 1 < rule.k) {
      next = next_best(best, [&](const auto& use) {
        token.template each_rank<1>((expert & (span - 1)) + lane * span, width * span, use);
      });
    }
#pragma unroll
    for (int i = 0; i < held; ++i) kept[i] = place_of(kept[i]) == expert ? next : kept[i];
  }
  const float own_logit = ByScore ? float(token.logits[place_of(own)]) : key_of(own);
  token.weigh(all.weights + row * rule.k, real ? rule.k : 0, top, [&](int choice) {
    return choice == lane ? own_logit : float(token.logits[ids[choice]]);
  });
}

// For many choices or a long row: a block finds a bound on the best ranks, and sorts those.
template <typename T, bool ByScore>
__global__ __launch_bounds__(1024) void route_by_sorting(Tensors<T> all, Rule rule, int group_lanes,
                                                         int spare, Rank* group_ranks) {
  __shared__ Rank shared[sorted_in_shared];
  __shared__ int count;
  const int64_t row = blockIdx.x;
  Token<T, ByScore, true> token(rule, all.logits + row * rule.experts, all.bias);
  if (ByScore && rule.groups > 1) {
    Rank* own = group_ranks + row * rule.groups;
    token.rank_groups(own, group_lanes);
    token.last_group = bound_of_best(rule.top_groups, 0, each_of(own, rule.groups));
  }

  if (threadIdx.x == 0) count = 0;
  const auto each_expert = [&](const auto& use) {
    token.template each_rank<(ByScore ? 2 : row_batch)>(threadIdx.x, blockDim.x, use);
  };
  const Rank bound = bound_of_best(rule.k, spare, each_expert);
  int64_t* ids = all.ids + row * rule.k;
  Rank* ranks = rule.k <= sorted_in_shared ? shared : reinterpret_cast<Rank*>(ids);
  each_expert([&](Rank rank, int) {
    if (rank >= bound) ranks[atomicAdd(&count, 1)] = rank;
  });
  __syncthreads();
  sort_ranks(ranks, count);
  const Rank top = ranks[0];
  __syncthreads();
  for (int i = threadIdx.x; i < rule.k; i += blockDim.x) ids[i] = place_of(ranks[i]);
  token.weigh(all.weights + row * rule.k, rule.k, top,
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
      // A thread has its first choice's logit at hand, and must read those of any others.
      const unsigned width = team_size(wanted, team_size(rule.k, 1, 8), gpu::lane_group);
      block = dim3(width, threads / width);
    } else {
      const unsigned most = busy && rule.k <= sorted_in_shared ? 256 : 1024;
      block = dim3(team_size(wanted > rule.k / 2 ? wanted : rule.k / 2, 128, most));
      // Sorting a few ranks too many is cheaper than the passes that would tell them apart.
      spare = rule.k > sorted_in_shared ? 0 : team_size(rule.k + 32, 1, sorted_in_shared) - rule.k;
      if (rule.groups > 1) plan.set_workspace(tokens * rule.groups * sizeof(Rank));
    }
    grid = dim3(opforge::ceil_div(tokens, block.y));
    group_lanes = team_size(block.x / rule.groups / 2 + 1, 1, gpu::lane_group);
    return ok;
  }

  // Measured on an H100, from 8 to 16,384 experts.
  bool rounds_are_faster(bool busy) const {
    if (busy) return rule.k <= 24;
    return rule.experts <= 256 ? rule.k <= 16 : rule.experts <= 1024 && rule.k <= 4;
  }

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
