// Two launches, and no sort. The first scores the classes and finds the best of each chunk of 256.
// The second has a block for each row. It finds the cuts of top-k and top-p by histograms, and
// skips the chunks whose best is below the cut so far. Its sums are integers, so a draw repeats
// exactly.
#include "../chain_gpu.h"
#include "op.h"

constexpr int each_lane = 8, chunk_size = each_lane * gpu::lane_group;
constexpr int scoring_threads = 128, threads = 1024, warps = threads / gpu::lane_group;

using Wide = unsigned long long;
using Keys = gpu::Pack<uint32_t, 4>;

// Keys are in the order of their scores.
__device__ inline uint32_t key_of(float score) {
  const uint32_t bits = opforge::bit_cast<uint32_t>(score == 0 ? 0.0f : score);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

__device__ inline float score_of(uint32_t key) {
  return opforge::bit_cast<float>(key >> 31 ? key ^ 1u << 31 : ~key);
}

struct Choice {
  const float *logits, *uniform;
  const bool* seen;
  const int64_t* banned;
  int64_t* out;
  uint32_t* keys;  // [R, chunks * chunk_size], for a draw.
  Wide* bests;  // [R, chunks]: a key, then the complement of its id, so the lowest id wins a tie.
  int64_t banned_count;
  int classes, chunks, all_chunks, top_k;
  float penalty, temperature, top_p, min_p;
};

__device__ inline Wide group_max(Wide value) {
  for (int distance = 1; distance < gpu::lane_group; distance *= 2) {
    const Wide other = gpu::shuffle_xor(value, distance);
    if (other > value) value = other;
  }
  return value;
}

template <typename Number>
struct Scan {
  Number before, total;
};

template <typename Number>
__device__ Scan<Number> group_scan(Number value) {
  Scan<Number> scan{0, value};
  for (int distance = 1; distance < gpu::lane_group; distance *= 2) {
    const Number other = gpu::shuffle_xor(scan.total, distance);
    if (threadIdx.x & distance) scan.before += other;
    scan.total += other;
  }
  return scan;
}

// Given each group's total, the sum of the groups before this one, and of all.
template <typename Number>
__device__ Scan<Number> scan_groups(Number total) {
  __shared__ Number totals[warps], befores[warps];
  const int warp = threadIdx.x / gpu::lane_group, lane = threadIdx.x % gpu::lane_group;
  if (lane == 0) totals[warp] = total;
  __syncthreads();
  const Scan<Number> scan = group_scan(totals[lane]);
  if (lane == warp) befores[warp] = scan.before;
  __syncthreads();
  return {befores[warp], scan.total};
}

__global__ void __launch_bounds__(scoring_threads) score(const Choice p) {
  gpu::release_next();
  const int64_t thread = int64_t{blockIdx.x} * scoring_threads + threadIdx.x;
  const int index = thread / gpu::lane_group, lane = thread % gpu::lane_group;
  const bool is_spare = index >= p.all_chunks;
  const int first = index % p.chunks * chunk_size + lane * each_lane;
  const int64_t at = int64_t{index / p.chunks} * p.classes + first;
  gpu::wait_for_previous();

  float scores[each_lane];
  bool seen[each_lane];
#pragma unroll
  for (int i = 0; i < each_lane; ++i) {
    const bool exists = !is_spare && first + i < p.classes;
    scores[i] = exists ? p.logits[at + i] : -INFINITY;
    seen[i] = exists && p.seen && p.seen[at + i];
  }
  unsigned banned = 0;
  for (int64_t i = 0; i < p.banned_count; ++i) {
    const Wide place = static_cast<Wide>(p.banned[i]) - first;
    if (place < each_lane) banned |= 1u << place;
  }

  Keys keys[2];
  Wide best = 0;
#pragma unroll
  for (int i = 0; i < each_lane; ++i) {
    float value = scores[i];
    if (seen[i]) value = value < 0 ? value * p.penalty : value / p.penalty;
    if (p.uniform) value /= p.temperature;
    const uint32_t key = key_of(banned >> i & 1 ? -INFINITY : value != value ? INFINITY : value);
    const Wide ranked = Wide{key} << 32 | ~static_cast<uint32_t>(first + i);
    if (ranked > best) best = ranked;
    keys[i / 4][i % 4] = key;
  }
  best = group_max(best);
  if (is_spare) return;
  if (lane == 0) p.bests[index] = best;
  if (!p.uniform) return;
  gpu::store(p.keys + thread * each_lane, keys[0]);
  gpu::store(p.keys + thread * each_lane + 4, keys[1]);
}

// A lane's classes in one chunk.
struct Share {
  Keys keys[2];

  __device__ void load(const uint32_t* row_keys, int chunk) {
    keys[0] = gpu::load<4>(row_keys + first_id(chunk));
    keys[1] = gpu::load<4>(row_keys + first_id(chunk) + 4);
  }
  __device__ uint32_t operator[](int i) const { return keys[i / 4][i % 4]; }
  __device__ static int first_id(int chunk) {
    return chunk * chunk_size + threadIdx.x % gpu::lane_group * each_lane;
  }
};

// A row's keys. Each group of lanes has a run of chunks, from `begin`.
struct Row {
  const uint32_t* keys;
  const Wide* bests;
  int chunks, begin, run;

  __device__ bool reaches(int chunk, uint32_t cut) const {
    return chunk < chunks && bests[chunk] >> 32 >= cut;
  }

  // Calls visit(key) for this lane's keys from low to high. Every thread of the block calls.
  template <typename Visit>
  __device__ void between(uint32_t low, uint32_t high, const Visit& visit) const {
    constexpr int depth = 4;
    const int lane = threadIdx.x % gpu::lane_group;
    for (int done = 0; done < run; done += gpu::lane_group) {
      const bool is_live = done + lane < run && reaches(begin + done + lane, low);
      uint32_t live = group_scan(uint32_t{is_live} << lane).total;
      for (int chunk = begin + done; live; live >>= depth, chunk += depth) {
        Share shares[depth];
#pragma unroll
        for (int j = 0; j < depth; ++j) {
          if (live >> j & 1) shares[j].load(keys, chunk + j);
        }
#pragma unroll
        for (int j = 0; j < depth; ++j) {
          if (!(live >> j & 1)) continue;
#pragma unroll
          for (int i = 0; i < each_lane; ++i) {
            if (shares[j][i] - low <= high - low) visit(shares[j][i]);
          }
        }
      }
    }
  }
};

// The highest key from low to high such that the amounts at or above it come to `need`, or else
// low; or a key up to `slack` below that one. walk(low, high, add) calls add(key, amount) for this
// thread's keys in that range.
template <typename Walk>
__device__ uint32_t find_cut(uint32_t low, uint32_t high, uint32_t need, uint32_t slack,
                             const Walk& walk) {
  __shared__ uint32_t bins[threads], found_bin, found_above;
  while (high - low > slack) {
    int shift = 0;
    while ((high - low) >> shift >= threads) ++shift;
    bins[threadIdx.x] = 0;
    __syncthreads();
    walk(low, high,
         [&](uint32_t key, uint32_t amount) { atomicAdd(&bins[(high - key) >> shift], amount); });
    __syncthreads();
    const uint32_t own = bins[threadIdx.x];
    const Scan<uint32_t> lanes = group_scan(own), groups = scan_groups(lanes.total);
    if (groups.total < need) break;
    const uint32_t above = groups.before + lanes.before;
    if (above < need && need <= above + own) found_bin = threadIdx.x, found_above = above;
    __syncthreads();
    need -= found_above;
    high -= found_bin << shift;
    if ((high - low) >> shift) low = high - ((1u << shift) - 1);
  }
  return low;
}

__device__ inline Wide best_of(const Wide* bests, int chunks) {
  __shared__ Wide maxima[warps];
  Wide best = 0;
  for (int chunk = threadIdx.x; chunk < chunks; chunk += threads) {
    if (bests[chunk] > best) best = bests[chunk];
  }
  best = group_max(best);
  if (threadIdx.x % gpu::lane_group == 0) maxima[threadIdx.x / gpu::lane_group] = best;
  __syncthreads();
  return group_max(maxima[threadIdx.x % gpu::lane_group]);
}

// Probabilities as whole numbers, in which the best class has `unit`.
struct Masses {
  static constexpr float unit = 0x1p32f;
  static constexpr float range = 23;  // A score this far below the best has no mass.
  uint32_t top_key;

  __device__ float top() const { return score_of(top_key); }
  __device__ float weight(uint32_t key) const { return __expf(score_of(key) - top()); }
  __device__ Wide of(uint32_t key, float least) const {
    return weight(key) >= least ? static_cast<Wide>(weight(key) * unit) : 0;
  }
  __device__ Wide of_run(const Row& row, uint32_t cut, float least) const {
    Wide mass = 0;
    row.between(cut, top_key, [&](uint32_t key) { mass += of(key, least); });
    return group_scan(mass).total;
  }
};

__device__ inline uint32_t cut_of_top_k(const Row& row, uint32_t cut, uint32_t top_key, int k) {
  // At least k classes reach the k-th best of the chunks' bests, so a rough one rules out most.
  cut = find_cut(cut, top_key, k, 1 << 13, [&](uint32_t low, uint32_t high, const auto& add) {
    for (int chunk = threadIdx.x; chunk < row.chunks; chunk += threads) {
      const uint32_t key = row.bests[chunk] >> 32;
      if (low <= key && key <= high) add(key, 1);
    }
  });
  return find_cut(cut, top_key, k, 0, [&](uint32_t low, uint32_t high, const auto& add) {
    row.between(low, high, [&](uint32_t key) { add(key, 1); });
  });
}

__device__ inline uint32_t cut_of_top_p(const Row& row, uint32_t cut, Masses masses, float top_p) {
  constexpr float whole = 0x1p31f;
  const float scale = whole * Masses::unit / scan_groups(masses.of_run(row, cut, 0)).total;
  // The classes below this score have less than 1 - top_p between them.
  const uint32_t bound = key_of(masses.top() + logf((1 - top_p) / (row.chunks * chunk_size)));
  const auto walk = [&](uint32_t low, uint32_t high, const auto& add) {
    row.between(low, high, [&](uint32_t key) { add(key, masses.weight(key) * scale + 0.5f); });
  };
  return find_cut(bound > cut ? bound : cut, masses.top_key, fmaxf(top_p * whole, 1), 0, walk);
}

// The runs' masses narrow the draw to one run, and then the whole block takes that run's chunks.
__device__ inline void draw(const Row& row, uint32_t cut, Masses masses, float min_p, float uniform,
                            int64_t* out) {
  __shared__ int drawn_begin;
  __shared__ Wide drawn_rest;
  const Wide own = masses.of_run(row, cut, min_p);
  const Scan<Wide> runs = scan_groups(own);
  Wide rest = static_cast<double>(fminf(fmaxf(uniform, 0), 1 - 0x1p-24f)) * runs.total;
  if (threadIdx.x % gpu::lane_group == 0 && runs.before <= rest && rest < runs.before + own) {
    drawn_begin = row.begin, drawn_rest = rest - runs.before;
  }
  __syncthreads();
  rest = drawn_rest;
  for (int first = drawn_begin; first < row.chunks; first += warps) {
    const int chunk = first + threadIdx.x / gpu::lane_group;
    Share share{};
    if (row.reaches(chunk, cut)) share.load(row.keys, chunk);
    Wide sums[each_lane + 1] = {};
#pragma unroll
    for (int i = 0; i < each_lane; ++i) {
      sums[i + 1] = sums[i] + (share[i] >= cut ? masses.of(share[i], min_p) : 0);
    }
    const Scan<Wide> lanes = group_scan(sums[each_lane]), chunks = scan_groups(lanes.total);
    const Wide before = chunks.before + lanes.before;
#pragma unroll
    for (int i = 0; i < each_lane; ++i) {
      if (before + sums[i] <= rest && rest < before + sums[i + 1])
        *out = Share::first_id(chunk) + i;
    }
    if (rest < chunks.total) break;
    rest -= chunks.total;
  }
}

__global__ void __launch_bounds__(threads) choose(const Choice p) {
  gpu::release_next();
  const int run = ceil_div(p.chunks, warps), begin = threadIdx.x / gpu::lane_group * run;
  const int64_t first_chunk = int64_t{blockIdx.x} * p.chunks;
  const Row row{p.keys + first_chunk * chunk_size, p.bests + first_chunk, p.chunks, begin, run};
  gpu::wait_for_previous();

  const Wide best = best_of(row.bests, p.chunks);
  const Masses masses{static_cast<uint32_t>(best >> 32)};
  if (!p.uniform || fabsf(masses.top()) == INFINITY) {
    if (threadIdx.x == 0) p.out[blockIdx.x] = ~static_cast<uint32_t>(best);
    return;
  }
  const float uniform = p.uniform[blockIdx.x];
  uint32_t cut = key_of(masses.top() - Masses::range);
  if (p.top_k > 0) cut = cut_of_top_k(row, cut, masses.top_key, p.top_k);
  if (p.top_p < 1) cut = cut_of_top_p(row, cut, masses, p.top_p);
  draw(row, cut, masses, p.min_p, uniform, p.out + blockIdx.x);
}

struct Sample {
  int64_t chunks, key_bytes;

  Status plan(const Args& args, Plan& plan) {
    chunks = ceil_div(args.logits.size(1), chunk_size);
    const int64_t all_chunks = args.logits.size(0) * chunks;
    if ((args.logits.size(1) | all_chunks) >> 30) return plan.decline("takes under 2^30 classes");
    key_bytes = args.uniform ? all_chunks * chunk_size * sizeof(uint32_t) : 0;
    plan.set_workspace(key_bytes + all_chunks * sizeof(Wide));
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    Choice p{};
    p.logits = args.logits.data<float>(), p.uniform = args.uniform.data<float>();
    p.seen = args.seen.data<bool>(), p.banned = args.banned.data<int64_t>();
    p.out = args.out.data<int64_t>();
    p.keys = context.workspace<uint32_t>();
    p.bests = reinterpret_cast<Wide*>(context.workspace<char>() + key_bytes);
    p.banned_count = args.banned ? args.banned.numel() : 0;
    p.classes = args.logits.size(1), p.chunks = chunks, p.all_chunks = args.out.numel() * chunks;
    p.top_k = args.top_k < p.classes ? args.top_k : 0;
    p.penalty = args.repetition_penalty, p.temperature = args.temperature;
    p.top_p = args.top_p, p.min_p = args.min_p;
    const int64_t blocks = ceil_div(p.all_chunks, scoring_threads / gpu::lane_group);
    OPFORGE_TRY(launch_chained(context, score, blocks, scoring_threads, p));
    return launch_chained(context, choose, args.out.numel(), threads, p);
  }
};

OPFORGE_KERNEL(Sample)
