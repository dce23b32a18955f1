// A task is a stretch of one sequence with all its heads, so that it reads the caches in the order
// in which they lie in memory. The tasks' softmaxes are merged at the end.
#include <math.h>
#include <opforge/simd.h>

#include <initializer_list>

#include "../../indices.h"
#include "op.h"

namespace simd = opforge::simd;

constexpr int tile = simd::max_lanes;  // Tokens between two updates of the softmax.
constexpr int together = 4;            // Query heads that share each load of a key or value.
constexpr int64_t min_split_tokens = 128;

// One query head's running softmax. `width` floats of the query follow, then as many of the result.
struct Head {
  float shares[tile];
  float largest, total;
  float padding[tile - 2];

  float* query() { return reinterpret_cast<float*>(this + 1); }
  float* result(int64_t width) { return query() + width; }
};

// The heads of every task, in the workspace.
struct Heads {
  float* memory;
  int64_t width;

  int64_t floats() const { return sizeof(Head) / sizeof(float) + 2 * width; }
  Head& operator[](int64_t index) const {
    return *reinterpret_cast<Head*>(memory + index * floats());
  }
  Heads from(int64_t index) const { return {memory + index * floats(), width}; }
};

template <typename T>
struct Cache {
  const T* data;
  int64_t block_stride, slot_stride, head_stride;

  explicit Cache(const opforge::Input& tensor)
      : data(tensor.data<T>()),
        block_stride(tensor.stride(0)),
        slot_stride(tensor.stride(1)),
        head_stride(tensor.stride(2)) {}

  const T* token(int64_t block, int64_t slot) const {
    return data + block * block_stride + slot * slot_stride;
  }
};

// Calls body(a, b, c, d) on each four of a group's heads. The last repeats to fill the four.
template <typename Body>
OPFORGE_INLINE inline void in_fours(Heads heads, int64_t group, const Body& body) {
  for (int64_t first = 0; first < group; first += together) {
    const auto head = [&](int index) -> Head& {
      return heads[opforge::clamp(first + index, 0, group - 1)];
    };
    body(head(0), head(1), head(2), head(3));
  }
}

template <typename Vec, typename T>
OPFORGE_INLINE inline void score(Heads heads, int64_t group, const T* key, int64_t size,
                                 int token) {
  if (group == 1) {
    const float* query = heads[0].query();
    heads[0].shares[token] = simd::sum<Vec>(size, [=](auto at, const Vec& sum) OPFORGE_INLINE {
      return at.load(key).fma(Vec::load(query + at.index), sum);
    });
    return;
  }
  in_fours(heads, group, [=](Head& a, Head& b, Head& c, Head& d) OPFORGE_INLINE {
    Vec sum_a(0.0f), sum_b(0.0f), sum_c(0.0f), sum_d(0.0f);
    simd::for_each<Vec>(size, [&](auto at) OPFORGE_INLINE {
      const Vec part = at.load(key);
      sum_a = part.fma(Vec::load(a.query() + at.index), sum_a);
      sum_b = part.fma(Vec::load(b.query() + at.index), sum_b);
      sum_c = part.fma(Vec::load(c.query() + at.index), sum_c);
      sum_d = part.fma(Vec::load(d.query() + at.index), sum_d);
    });
    a.shares[token] = sum_a.sum(), b.shares[token] = sum_b.sum();
    c.shares[token] = sum_c.sum(), d.shares[token] = sum_d.sum();
  });
}

// Turns a tile's scores into shares, and rescales what came before if the largest has risen.
template <typename Vec>
OPFORGE_INLINE inline void soften(Head& head, int count, int64_t width) {
  for (int token = count; token < tile; ++token) head.shares[token] = -INFINITY;
  Vec most(head.largest), sum(0.0f);
  for (int at = 0; at < tile; at += Vec::lanes) most = Vec::load(head.shares + at).max(most);
  if (const float largest = most.largest(); largest > head.largest) {
    const float decay = expf(head.largest - largest);
    float* result = head.result(width);
    for (int64_t at = 0; at < width; at += Vec::lanes) {
      (Vec::load(result + at) * Vec(decay)).store(result + at);
    }
    head.total *= decay, head.largest = largest;
  }
  for (int at = 0; at < tile; at += Vec::lanes) {
    const Vec shares = simd::exp(Vec::load(head.shares + at) - Vec(head.largest));
    shares.store(head.shares + at);
    sum = sum + shares;
  }
  head.total += sum.sum();
}

template <typename Vec, typename T>
OPFORGE_INLINE inline void gather(Heads heads, int64_t group, const T* const* values, int count,
                                  int64_t offset, int64_t size) {
  in_fours(heads, group, [=](Head& a, Head& b, Head& c, Head& d) OPFORGE_INLINE {
    simd::for_each<Vec>(size, [&](auto at) OPFORGE_INLINE {
      const auto result = [&](Head& head) { return head.result(heads.width) + at.index; };
      Vec sum_a = Vec::load(result(a)), sum_b = Vec::load(result(b));
      Vec sum_c = Vec::load(result(c)), sum_d = Vec::load(result(d));
      for (int token = 0; token < count; ++token) {
        const Vec part = at.load(values[token] + offset);
        sum_a = part.fma(Vec(a.shares[token]), sum_a);
        sum_b = part.fma(Vec(b.shares[token]), sum_b);
        sum_c = part.fma(Vec(c.shares[token]), sum_c);
        sum_d = part.fma(Vec(d.shares[token]), sum_d);
      }
      sum_a.store(result(a)), sum_b.store(result(b));
      sum_c.store(result(c)), sum_d.store(result(d));
    });
  });
}

template <typename T>
struct PagedAttention {
  static constexpr bool strided = true;
  int64_t splits, width;

  Status plan(const Args& args, Plan& plan) {
    for (const opforge::Input& tensor : {args.q, args.block_table, args.seq_lens}) {
      if (!tensor.contiguous()) return plan.copy(tensor);
    }
    const int64_t size = args.q.size(2);
    for (const opforge::Input& cache : {args.k_cache, args.v_cache}) {
      if (size > 1 && cache.stride(3) != 1 && cache.numel()) return plan.copy(cache);
    }
    const int64_t capacity = args.block_table.size(1) * args.k_cache.size(1);
    const int64_t wanted = opforge::ceil_div(4 * plan.threads(), args.q.size(0) + !args.q.size(0));
    splits = opforge::clamp(capacity / min_split_tokens, 1, wanted);
    width = opforge::ceil_div(size, simd::max_lanes) * simd::max_lanes;
    plan.set_workspace(splits * args.q.rows() * Heads{nullptr, width}.floats() * sizeof(float));
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    const int64_t batch = args.q.size(0), table_width = args.block_table.size(1);
    const int64_t block_size = args.k_cache.size(1);
    OPFORGE_TRY(check_range(context, "seq_lens", args.seq_lens, table_width * block_size + 1));
    for (int64_t sequence = 0; sequence < batch; ++sequence) {
      const int64_t first = sequence * table_width;
      const int64_t used = opforge::ceil_div(Indices(args.seq_lens)[sequence], block_size);
      OPFORGE_TRY(check_range(context, "block_table", args.block_table, args.k_cache.size(0), first,
                              first + used));
    }
    if (args.q.numel() == 0) return ok;

    const Heads all{context.workspace<float>(), width};
    const auto tasks = [&](auto isa, int64_t begin, int64_t end) OPFORGE_INLINE {
      // Neighbouring tasks take different sequences, which evens out the threads' work.
      for (int64_t task = begin; task < end; ++task) {
        attend<typename decltype(isa)::Vec>(args, all.from(task * args.q.size(1)), task % batch,
                                            task / batch);
      }
    };
    const int64_t task_elements = table_width * block_size / splits * args.q.size(1) * width;
    simd::parallel_for(context, batch * splits, simd::grain_for(task_elements), tasks);
    const auto rows = [&](auto isa, int64_t begin, int64_t end) OPFORGE_INLINE {
      for (int64_t row = begin; row < end; ++row)
        merge<typename decltype(isa)::Vec>(args, all, row);
    };
    simd::parallel_for(context, args.q.rows(), simd::grain_for(splits * width), rows);
    return ok;
  }

  template <typename Vec>
  OPFORGE_INLINE void attend(const Args& args, Heads heads, int64_t sequence, int64_t split) const {
    const int64_t head_count = args.q.size(1), size = args.q.size(2);
    const int64_t block_size = args.k_cache.size(1), kv_heads = args.k_cache.size(2);
    const int64_t group = head_count / kv_heads, table = sequence * args.block_table.size(1);
    const Cache<T> k_cache(args.k_cache), v_cache(args.v_cache);
    const Indices block_table(args.block_table);

    const float scale = args.scale.value_or(1 / sqrt(size));
    const T* q = args.q.data<T>() + sequence * head_count * size;
    memset(heads.memory, 0, head_count * heads.floats() * sizeof(float));
    for (int64_t head = 0; head < head_count; ++head) {
      heads[head].largest = -3.0e38f;
      simd::for_each<Vec>(size, [=](auto at) OPFORGE_INLINE {
        at.store(heads[head].query(), at.load(q + head * size) * Vec(scale));
      });
    }

    const int64_t length = Indices(args.seq_lens)[sequence];
    const int64_t share = opforge::ceil_div(length, splits * tile) * tile;
    const int64_t end = opforge::clamp((split + 1) * share, 0, length);
    for (int64_t first = split * share; first < end; first += tile) {
      const int count = opforge::clamp(end - first, 0, tile);
      const T* values[tile];
      for (int token = 0; token < count; ++token) {
        const int64_t block = block_table[table + (first + token) / block_size];
        const int64_t slot = (first + token) % block_size;
        const T* keys = k_cache.token(block, slot);
        values[token] = v_cache.token(block, slot);
        for (int64_t kv = 0; kv < kv_heads; ++kv) {
          // The values are read across tokens, an order that the hardware does not foresee.
          const T* value = values[token] + kv * v_cache.head_stride;
          for (int64_t at = 0; at < size; at += 64 / sizeof(T))
            __builtin_prefetch(value + at, 0, 2);
          score<Vec>(heads.from(kv * group), group, keys + kv * k_cache.head_stride, size, token);
        }
      }
      for (int64_t head = 0; head < head_count; ++head) soften<Vec>(heads[head], count, width);
      for (int64_t kv = 0; kv < kv_heads; ++kv) {
        gather<Vec>(heads.from(kv * group), group, values, count, kv * v_cache.head_stride, size);
      }
    }
  }

  template <typename Vec>
  OPFORGE_INLINE void merge(const Args& args, Heads all, int64_t row) const {
    const int64_t rows = args.q.rows(), size = args.q.size(2);
    float largest = all[row].largest, total = 0.0f;
    for (int64_t split = 1; split < splits; ++split) {
      largest = fmaxf(largest, all[split * rows + row].largest);
    }
    for (int64_t split = 0; split < splits; ++split) {
      Head& head = all[split * rows + row];
      head.shares[0] = expf(head.largest - largest);
      total += head.shares[0] * head.total;
    }
    T* out = args.out.data<T>() + row * size;
    simd::for_each<Vec>(size, [&](auto at) OPFORGE_INLINE {
      Vec sum(0.0f);
      for (int64_t split = 0; split < splits; ++split) {
        Head& head = all[split * rows + row];
        sum = Vec::load(head.result(width) + at.index).fma(Vec(head.shares[0]), sum);
      }
      at.store(out, sum / Vec(total == 0.0f ? 1.0f : total));
    });
  }
};

OPFORGE_KERNEL(PagedAttention, float, half, bfloat16)
