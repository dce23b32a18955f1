// A few lanes share each place of the cache, eight columns to a lane, and keep a running softmax.
//
// A short cache gets a block for each query head, and one launch. A long one is cut into splits of
// its live part, where a block serves two query heads from one read, and a second launch
// merges them. The grid depends on the capacity alone, so a graph can replay it at any length.
#include <type_traits>

#include "../chain_gpu.h"
#include "op.h"

constexpr int threads = 256, warps = threads / gpu::lane_group;
constexpr int columns = 8, widest_head = columns * gpu::lane_group;
constexpr int most_splits = 64;
constexpr float lowest = -3e38f;  // Not -inf, which could be subtracted from itself.

// Tuned on an H100, over whole steps of Llama-3.2-1B and Llama-3-8B.
constexpr int shared_heads = 2;
constexpr int longest_unsplit = 1024;
constexpr int shortest_split = 128;
constexpr int blocks_per_processor = 2;
constexpr int prefetch_kb = 128;  // Of keys, and of values, for each block.

struct Span {
  int64_t begin, end;
};

template <typename T>
struct Attention {
  const T *q, *k, *v;
  const int64_t *starts, *slot;
  T* out;
  float*
      partial;  // [R, H, splits, D + 2]: the weighted values, the top score and the weights' sum.
  int64_t capacity, window;
  int tokens, groups, heads_per_group, blocks_per_group, size, lanes, splits, least_split,
      prefetch_bytes;
  float scale, soft_cap;

  __device__ Span span(int64_t start, int64_t last, int split) const {
    const int64_t end = clamp(last, -1, capacity - 1) + 1;
    const int64_t begin = clamp(start, last < window ? 0 : last - window + 1, INT64_MAX);
    if (begin >= end) return {0, 0};
    if (splits == 1) return {begin, end};
    const int64_t length =
        clamp(unsigned(end - begin + splits - 1) / splits, least_split, capacity);
    return {clamp(begin + split * length, 0, end), clamp(begin + (split + 1) * length, 0, end)};
  }

  // This lane's columns of a head, with zeros beyond its end.
  template <bool Packed>
  __device__ gpu::Packed<T, columns> load(const T* head, int column, bool live) const {
    gpu::Packed<T, columns> piece{};
    if constexpr (Packed) {
      using Words = gpu::Pack<uint32_t, 4>;
#pragma unroll
      for (int i = 0; i < sizeof(T) / 2; ++i) {
        const Words words = live ? reinterpret_cast<const Words*>(head + column)[i] : Words{};
#pragma unroll
        for (int j = 0; j < 4; ++j) piece.words[4 * i + j] = words[j];
      }
    } else {
      using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
#pragma unroll
      for (int i = 0; i < columns; ++i) {
        const uint32_t bits =
            live && column + i < size ? opforge::bit_cast<Bits>(head[column + i]) : 0;
        piece.words[i * sizeof(T) / 4] |= bits << i * sizeof(T) % 4 * 8;
      }
    }
    return piece;
  }
};

// One column of a softmax's weighted sum, to which parts with other top scores can be added.
struct Running {
  float top = lowest, total = 0, value = 0;

  __device__ void add(float other_top, float other_total, float other_value) {
    const float new_top = fmaxf(top, other_top);
    const float ours = __expf(top - new_top), theirs = __expf(other_top - new_top);
    total = total * ours + other_total * theirs;
    value = value * ours + other_value * theirs;
    top = new_top;
  }
  __device__ float result() const { return total == 0 ? 0 : value / total; }
};

// Combines each value over the lanes whose numbers differ only in the bits from `low` to `high`.
template <int Count, typename Combine>
__device__ void across_lanes(float (&values)[Count], int low, int high, Combine combine) {
#pragma unroll 1
  for (int distance = low; distance < high; distance *= 2) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      values[i] = combine(values[i], gpu::shuffle_xor(values[i], distance));
    }
  }
}

// A lane loads Depth places at once.
template <typename T, int Heads, int Depth, bool Packed>
__global__ void __launch_bounds__(threads) attend(const Attention<T> p) {
  __shared__ float warp_values[warps][widest_head], warp_tops[warps], warp_totals[warps];
  const auto plus = [](float a, float b) { return a + b; };

  gpu::release_next();
  const int group = blockIdx.x / p.blocks_per_group, row = group / p.groups, split = blockIdx.y;
  const int first_in_group = blockIdx.x % p.blocks_per_group * Heads;
  const int heads = clamp(p.heads_per_group - first_in_group, 0, Heads);
  const int64_t first_head = int64_t{group} * p.heads_per_group + first_in_group;
  const int sequence = row / p.tokens, token = row % p.tokens;
  const int64_t cached = (sequence * p.groups + group % p.groups) * p.capacity * p.size;
  const T *k = p.k + cached, *v = p.v + cached;
  const int column = threadIdx.x % p.lanes * columns, team = threadIdx.x / p.lanes;
  const int teams = threads / p.lanes;
  const bool has_columns = column < p.size;
  if (threadIdx.x < 2 && first_in_group == 0) {
    const Span likely = p.span(guess(p.starts + sequence), guess(p.slot) + token, split);
    prefetch((threadIdx.x ? v : k) + likely.begin * p.size,
             clamp((likely.end - likely.begin) * p.size * sizeof(T), 0, p.prefetch_bytes));
  }

  gpu::wait_for_previous();
  const int64_t start = p.starts[sequence], last = *p.slot + token;
  gpu::Packed<T, columns> queries[Heads];
  float tops[Heads], sums[Heads][columns + 1] = {};  // The last is the sum of the weights.
#pragma unroll
  for (int h = 0; h < Heads; ++h) {
    queries[h] =
        p.template load<Packed>(p.q + (first_head + h) * p.size, column, has_columns && h < heads);
    tops[h] = lowest;
  }
  const Span span = p.span(start, last, split);
  k += span.begin * p.size, v += span.begin * p.size;

  for (int left = span.end - span.begin; left > 0; left -= teams * Depth) {
    gpu::Packed<T, columns> keys[Depth], values[Depth];
#pragma unroll
    for (int i = 0; i < Depth; ++i) {
      const int place = i * teams + team;
      keys[i] = p.template load<Packed>(k + place * p.size, column, has_columns && place < left);
      values[i] = p.template load<Packed>(v + place * p.size, column, has_columns && place < left);
    }
    k += teams * Depth * p.size, v += teams * Depth * p.size;

    float scores[Heads * Depth] = {};
#pragma unroll
    for (int h = 0; h < Heads; ++h) {
      const auto query = queries[h].unpack();
#pragma unroll
      for (int i = 0; i < Depth; ++i) {
        const auto key = keys[i].unpack();
#pragma unroll
        for (int j = 0; j < columns; ++j) scores[h * Depth + i] += float{query[j]} * float{key[j]};
      }
    }
    across_lanes(scores, 1, p.lanes, plus);
#pragma unroll
    for (float& score : scores) score *= p.scale;
    if (p.soft_cap > 0) {
#pragma unroll
      for (float& score : scores) score = p.soft_cap * tanhf(__fdividef(score, p.soft_cap));
    }

#pragma unroll
    for (int h = 0; h < Heads; ++h) {
      float top = tops[h];
#pragma unroll
      for (int i = 0; i < Depth; ++i) {
        if (i * teams + team >= left) scores[h * Depth + i] = -INFINITY;
        top = fmaxf(top, scores[h * Depth + i]);
      }
      const float shrink = __expf(tops[h] - top);
      tops[h] = top;
#pragma unroll
      for (float& sum : sums[h]) sum *= shrink;
#pragma unroll
      for (int i = 0; i < Depth; ++i) {
        const float weight = __expf(scores[h * Depth + i] - top);
        const auto value = values[i].unpack();
#pragma unroll
        for (int j = 0; j < columns; ++j) sums[h][j] += weight * float{value[j]};
        sums[h][columns] += weight;
      }
    }
  }

  const int warp = threadIdx.x / gpu::lane_group, lane = threadIdx.x % gpu::lane_group;
#pragma unroll
  for (int h = 0; h < Heads; ++h) {
    if (h >= heads) break;
    float top[1] = {tops[h]};
    across_lanes(top, p.lanes, gpu::lane_group, [](float a, float b) { return fmaxf(a, b); });
    const float shrink = __expf(tops[h] - top[0]);
#pragma unroll
    for (float& sum : sums[h]) sum *= shrink;
    across_lanes(sums[h], p.lanes, gpu::lane_group, plus);
    if (h > 0) __syncthreads();
    if (lane < p.lanes) {
#pragma unroll
      for (int j = 0; j < columns; ++j) warp_values[warp][column + j] = sums[h][j];
    }
    if (lane == 0) warp_tops[warp] = top[0], warp_totals[warp] = sums[h][columns];
    __syncthreads();
    if (threadIdx.x >= p.size) continue;

    Running all;
#pragma unroll
    for (int each = 0; each < warps; ++each) {
      all.add(warp_tops[each], warp_totals[each], warp_values[each][threadIdx.x]);
    }
    if (p.splits == 1) {
      p.out[(first_head + h) * p.size + threadIdx.x] = all.result();
    } else {
      float* partial = p.partial + ((first_head + h) * p.splits + split) * (p.size + 2);
      partial[threadIdx.x] = all.value;
      if (threadIdx.x == 0) partial[p.size] = all.top, partial[p.size + 1] = all.total;
    }
  }
}

// A block for each head, and a thread for each column.
template <typename T>
__global__ void merge(const float* partial, T* out, int splits, int size) {
  constexpr int depth = 16;
  gpu::release_next();
  gpu::wait_for_previous();
  Running all;
  for (int first = 0; first < splits; first += depth) {
    Running parts[depth];
#pragma unroll
    for (int i = 0; i < depth; ++i) {
      const float* part = partial + (int64_t{blockIdx.x} * splits + first + i) * (size + 2);
      if (first + i < splits) parts[i] = {part[size], part[size + 1], part[threadIdx.x]};
    }
#pragma unroll
    for (const Running& part : parts) all.add(part.top, part.total, part.value);
  }
  out[int64_t{blockIdx.x} * size + threadIdx.x] = all.result();
}

template <typename T>
struct DecodeAttention {
  Attention<T> layout;
  void (*kernel)(Attention<T>);
  int64_t blocks;

  Status plan(const Args& args, Plan& plan) {
    Attention<T>& p = layout;
    if (args.q.size(2) > widest_head) return plan.decline("takes heads of up to %d", widest_head);
    if ((args.k_cache.size(2) | args.q.rows()) >> 30) {
      return plan.decline("takes under 2^30 places and heads");
    }
    p.groups = args.k_cache.size(1), p.capacity = args.k_cache.size(2), p.size = args.q.size(2);
    p.tokens = args.q.size(0) ? args.q.size(0) / args.k_cache.size(0) : 1;
    p.heads_per_group = args.q.size(1) / p.groups;
    p.window = args.window.value_or(INT64_MAX);
    p.scale = args.scale, p.soft_cap = args.soft_cap.value_or(0);
    p.least_split = shortest_split, p.prefetch_bytes = prefetch_kb * 1024;
    for (p.lanes = 1; p.lanes * columns < p.size;) p.lanes *= 2;

    const int64_t longest = clamp(p.window, 1, p.capacity);
    const bool is_long = longest > longest_unsplit;
    const bool packed = p.size % columns == 0 && gpu::packable(args.q) &&
                        gpu::packable(args.k_cache) && gpu::packable(args.v_cache);
    const bool shares = packed && is_long && p.heads_per_group > 1;
    kernel = shares   ? attend<T, shared_heads, 4, true>
             : packed ? attend<T, 1, gpu::widest<T>, true>
                      : attend<T, 1, 1, false>;
    p.blocks_per_group = ceil_div(p.heads_per_group, shares ? shared_heads : 1);
    blocks = args.q.size(0) * p.groups * p.blocks_per_group;

    int processors = 0;
    OPFORGE_TRY(gpu::check(plan, gpu::processor_count(&processors, plan.device_index())));
    const int64_t useful = clamp(longest / shortest_split, 1, most_splits);
    p.splits = is_long && blocks ? clamp(processors * blocks_per_processor / blocks, 1, useful) : 1;
    if (p.splits > 1) plan.set_workspace(args.q.rows() * p.splits * (p.size + 2) * sizeof(float));
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    Attention<T> p = layout;
    p.q = args.q.data<T>(), p.k = args.k_cache.data<T>(), p.v = args.v_cache.data<T>();
    p.starts = args.starts.data<int64_t>(), p.slot = args.slot.data<int64_t>();
    p.out = args.out.data<T>(), p.partial = context.workspace<float>();
    OPFORGE_TRY(launch_chained(context, kernel, dim3(blocks, p.splits), threads, p));
    if (p.splits == 1) return ok;
    return launch_chained(context, merge<T>, args.q.rows(), p.size, p.partial, p.out, p.splits,
                          p.size);
  }
};

OPFORGE_KERNEL(DecodeAttention, float, half, bfloat16)
