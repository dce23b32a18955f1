// A row of a block takes one head, and each thread a column: the call is all latency.
#include "../chain_gpu.h"
#include "../norm_gpu.h"
#include "op.h"

template <typename T>
struct Heads {
  const T *qkv, *cos, *sin, *q_norm_weight, *k_norm_weight;
  const int64_t *slot, *positions;
  T *q, *k_cache, *v_cache;
  int64_t capacity, table_rows;
  int count, tokens, queries, groups, size, rotated;
  bool interleaved;
  Norm norm;
};

template <typename T>
__global__ void rotate_and_store(const Heads<T> p) {
  gpu::release_next();
  const int index = blockIdx.x * blockDim.y + threadIdx.y, each_row = p.queries + 2 * p.groups;
  const int own = index < p.count ? index : 0;  // Spare threads still take part in the sum.
  const int row = own / each_row, head = own % each_row;
  const bool is_q = head < p.queries, is_v = head >= p.queries + p.groups;
  const T* x = p.qkv + int64_t{own} * p.size;
  const T* weight = is_q ? p.q_norm_weight : is_v ? nullptr : p.k_norm_weight;
  const auto table_row = [&](int64_t position) {
    return clamp(position, 0, p.table_rows - 1) * p.rotated;
  };
  if (p.cos && head == 0 && threadIdx.x < 2) {
    prefetch((threadIdx.x ? p.sin : p.cos) + table_row(guess(p.positions + row)),
             p.rotated * sizeof(T));
  }

  gpu::wait_for_previous();
  const int64_t slot = *p.slot + row % p.tokens, angles = table_row(p.positions[row]);
  float squares[1] = {};
  if (p.q_norm_weight || p.k_norm_weight) {
    for (int column = threadIdx.x; column < p.size; column += blockDim.x) {
      squares[0] += float{x[column]} * float{x[column]};
    }
    gpu::row_sum(squares);
  }
  if (index >= p.count || (!is_q && (slot < 0 || slot >= p.capacity))) return;

  const float factor = p.norm.factor(squares[0], p.size);
  const auto normed = [&](int column) {
    return weight ? p.norm.apply(x[column], factor, weight[column]) : x[column];
  };
  const int64_t cached = int64_t{row / p.tokens} * p.groups + (head - p.queries) % p.groups;
  T* out = is_q ? p.q + (int64_t{row} * p.queries + head) * p.size
                : (is_v ? p.v_cache : p.k_cache) + (cached * p.capacity + slot) * p.size;
  const int half_way = p.rotated / 2;
  for (int column = threadIdx.x; column < p.size; column += blockDim.x) {
    if (is_v || column >= p.rotated) {
      out[column] = normed(column);
      continue;
    }
    const bool leads = p.interleaved ? column % 2 == 0 : column < half_way;
    const int distance = p.interleaved ? 1 : half_way;
    const float cos = p.cos[angles + column], sin = p.sin[angles + column];
    const float value = normed(column), partner = normed(column + (leads ? distance : -distance));
    out[column] = value * cos + (leads ? -partner : partner) * sin;
  }
}

template <typename T>
struct RopeCache {
  Status plan(const Args& args, Plan& plan) {
    return args.qkv.numel() >> 30 ? plan.decline("takes under 2^30 elements") : ok;
  }

  Status launch(const Args& args, const Context& context) const {
    Heads<T> p{};
    p.qkv = args.qkv.data<T>();
    p.cos = args.cos.data<T>(), p.sin = args.sin.data<T>();
    p.q_norm_weight = args.q_norm_weight.data<T>(), p.k_norm_weight = args.k_norm_weight.data<T>();
    p.slot = args.slot.data<int64_t>(), p.positions = args.positions.data<int64_t>();
    p.q = args.q.data<T>(), p.k_cache = args.k_cache.data<T>(), p.v_cache = args.v_cache.data<T>();
    p.queries = args.q.size(1), p.groups = args.k_cache.size(1);
    p.capacity = args.k_cache.size(2), p.size = args.k_cache.size(3);
    p.count = args.qkv.numel() / p.size;
    p.tokens = p.count ? args.q.size(0) / args.k_cache.size(0) : 1;
    p.table_rows = args.cos ? args.cos.size(0) : 1, p.rotated = args.cos ? args.cos.size(1) : 0;
    p.interleaved = args.interleaved;
    p.norm = Norm::of(args);
    const dim3 block = gpu::row_block(clamp(p.size, 1, 256));
    return launch_chained(context, rotate_and_store<T>, ceil_div(p.count, block.y), block, p);
  }
};

OPFORGE_KERNEL(RopeCache, float, half, bfloat16)
