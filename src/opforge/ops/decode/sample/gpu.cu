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

// A row's keys, of which each group of lanes has a run of chunks.
struct Row {
  const uint32_t* keys;
  const Wide* bests;
  int begin, end;

  __device__ bool reaches(int chunk, uint32_t cut) const { return bests[chunk] >> 32 >= cut; }

  __device__ static int first_id(int chunk) {
    return chunk * chunk_size + threadIdx.x % gpu::lane_group * each_lane;
  }

  // Calls visit(key, id) for this lane's classes in the chunk that reach the cut.
  template <typename Visit>
  __device__ void in_chunk(int chunk, uint32_t cut, const Visit& visit) const {
    const int first = first_id(chunk);
    const Keys own[2] = {gpu::load<4>(keys + first), gpu::load<4>(keys + first + 4)};
#pragma unroll
    for (int i = 0; i < each_lane; ++i) {
      if (own[i / 4][i % 4] >= cut) visit(own[i / 4][i % 4], first + i);
    }
  }

  template <typename Visit>
  __device__ void from(uint32_t cut, const Visit& visit) const {
    for (int chunk = begin; chunk < end; ++chunk) {
      if (reaches(chunk, cut)) in_chunk(chunk, cut, visit);
    }
  }
};

// The highest key from low to high such that the amounts at or above it come to `need`, or else
// low. walk(low, add) calls add(key, amount) for this thread's keys of at least low.
template <typename Walk>
__device__ uint32_t find_cut(uint32_t low, uint32_t high, uint32_t need, const Walk& walk) {
  __shared__ uint32_t bins[threads], found_bin, found_above;
  while (low < high) {
    int shift = 0;
    while ((high - low) >> shift >= threads) ++shift;
    bins[threadIdx.x] = 0;
    __syncthreads();
    walk(low, [&](uint32_t key, uint32_t amount) {
      if (key <= high) atomicAdd(&bins[(high - key) >> shift], amount);
    });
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

__global__ void __launch_bounds__(threads) choose(const Choice p) {
  gpu::release_next();
  const int run = ceil_div(p.chunks, warps), begin = threadIdx.x / gpu::lane_group * run;
  const int64_t first_chunk = int64_t{blockIdx.x} * p.chunks;
  const Row row{p.keys + first_chunk * chunk_size, p.bests + first_chunk, begin,
                static_cast<int>(clamp(begin + run, 0, p.chunks))};
  gpu::wait_for_previous();

  const Wide best = best_of(row.bests, p.chunks);
  const uint32_t top_key = best >> 32;
  const float top = score_of(top_key);
  if (!p.uniform || fabsf(top) == INFINITY) {
    if (threadIdx.x == 0) p.out[blockIdx.x] = ~static_cast<uint32_t>(best);
    return;
  }
  const float uniform = p.uniform[blockIdx.x];
  constexpr float unit = 0x1p32f;  // The mass of the best class.
  const auto weight_of = [&](uint32_t key) { return __expf(score_of(key) - top); };
  uint32_t cut = key_of(top - 23);  // Lower scores have no mass.
  const auto mass_of = [&](uint32_t key, float least) {
    const float weight = weight_of(key);
    return weight >= least ? static_cast<Wide>(weight * unit) : 0;
  };
  const auto mass_of_group = [&](float least) {
    Wide mass = 0;
    row.from(cut, [&](uint32_t key, int) { mass += mass_of(key, least); });
    return group_scan(mass).total;
  };

  if (p.top_k > 0) {
    // At least k classes reach the k-th best of the chunks' bests.
    cut = find_cut(cut, top_key, p.top_k, [&](uint32_t low, const auto& add) {
      for (int chunk = threadIdx.x; chunk < p.chunks; chunk += threads) {
        if (row.reaches(chunk, low)) add(row.bests[chunk] >> 32, 1);
      }
    });
    cut = find_cut(cut, top_key, p.top_k, [&](uint32_t low, const auto& add) {
      row.from(low, [&](uint32_t key, int) { add(key, 1); });
    });
  }
  if (p.top_p < 1) {
    constexpr float whole = 0x1p31f;
    const float scale = whole * unit / scan_groups(mass_of_group(0)).total;
    // The classes below this score have less than 1 - top_p between them.
    const uint32_t bound = key_of(top + logf((1 - p.top_p) / p.classes));
    cut = find_cut(bound > cut ? bound : cut, top_key, fmaxf(p.top_p * whole, 1),
                   [&](uint32_t low, const auto& add) {
                     row.from(low,
                              [&](uint32_t key, int) { add(key, weight_of(key) * scale + 0.5f); });
                   });
  }

  // The groups' masses narrow the draw to a run of chunks, and then the whole block takes that run.
  __shared__ int drawn_begin;
  __shared__ Wide drawn_rest;
  const Wide own = mass_of_group(p.min_p);
  const Scan<Wide> groups = scan_groups(own);
  Wide rest = static_cast<double>(fminf(fmaxf(uniform, 0), 1 - 0x1p-24f)) * groups.total;
  if (threadIdx.x % gpu::lane_group == 0 && groups.before <= rest && rest < groups.before + own) {
    drawn_begin = begin, drawn_rest = rest - groups.before;
  }
  __syncthreads();
  rest = drawn_rest;
  for (int first = drawn_begin; first < p.chunks; first += warps) {
    const int chunk = first + threadIdx.x / gpu::lane_group;
    const bool is_live = chunk < p.chunks && row.reaches(chunk, cut);
    Wide mass = 0;
    if (is_live)
      row.in_chunk(chunk, cut, [&](uint32_t key, int) { mass += mass_of(key, p.min_p); });
    const Scan<Wide> lanes = group_scan(mass), chunks = scan_groups(lanes.total);
    Wide sum = chunks.before + lanes.before;
    if (sum <= rest && rest < sum + mass) {
      row.in_chunk(chunk, cut, [&](uint32_t key, int id) {
        const Wide before = sum;
        sum += mass_of(key, p.min_p);
        if (before <= rest && rest < sum) p.out[blockIdx.x] = id;
      });
    }
    if (rest < chunks.total) break;
    rest -= chunks.total;
  }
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
