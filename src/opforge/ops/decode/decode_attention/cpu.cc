// A task is one stretch of one key-value head, with all the query heads that share it. The tasks'
// softmaxes are merged at the end.
#include <math.h>

#include "../product_cpu.h"
#include "../rows_cpu.h"
#include "../scratch_cpu.h"

constexpr int run_tokens = 256;  // Between two updates of the softmax.
constexpr int run_heads = 8;     // That share each load of a key or value.
constexpr int min_split_tokens = 16;

// A query head's running softmax is a row of floats: the unscaled result, and then this.
struct Softmax {
  float largest, total;

  static int64_t row_floats(int64_t size) { return Scratch::padded(size + 2); }
  static Softmax& of(float* row, int64_t size) { return *reinterpret_cast<Softmax*>(row + size); }
};

// Adds shares[h] times `values` to results[h], in `Vectors` vectors of columns from `at`.
template <typename Vec, int Heads, int Vectors, typename At, typename T>
OPFORGE_INLINE inline void gather_tile(At at, Matrix<const float> shares, Matrix<const T> values,
                                       Matrix<float> results) {
  constexpr int lanes = Vec::lanes, tokens_ahead = 16;
  Tile<Vec, Heads, Vectors> tile;
  for (int64_t token = 0; token < values.rows; ++token) {
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) {
      const T* value = values[token] + vector * lanes;
      if (vector * lanes * sizeof(T) % cache_line == 0) {
        prefetch(value + at.index, tokens_ahead * values.stride * sizeof(T));
      }
      const Vec part = at.load(value);
#pragma GCC unroll 3
      for (int head = 0; head < Heads; ++head) {
        tile.sums[head][vector] = part.fma(Vec(shares[head][token]), tile.sums[head][vector]);
      }
    }
  }
#pragma GCC unroll 3
  for (int head = 0; head < Heads; ++head) {
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) {
      float* result = results[head] + vector * lanes;
      at.store(result, at.load(result) + tile.sums[head][vector]);
    }
  }
}

template <typename T>
__attribute__((noinline)) void gather(Matrix<const float> shares, Matrix<const T> values,
                                      int64_t size, Matrix<float> results) {
  simd::run([=](auto isa) OPFORGE_INLINE {
    using Vec = typename decltype(isa)::Vec;
    int64_t column = 0;
    for (; column + 4 * Vec::lanes <= size; column += 4 * Vec::lanes) {
      const auto tile = [&](int64_t head, auto heads) OPFORGE_INLINE {
        gather_tile<Vec, heads(), 4>(simd::Whole<Vec>{column}, shares.slice(head, heads), values,
                                     results.slice(head, heads));
      };
      shares.rows == 1 ? tile(0, std::integral_constant<int, 1>{})
                       : for_each_tile(shares.rows, tile);
    }
    for (int64_t head = 0; head < shares.rows; ++head) {
      simd::for_each<Vec>(size - column, [&](auto at) OPFORGE_INLINE {
        at.index += column;
        gather_tile<Vec, 1, 1>(at, shares.slice(head, 1), values, results.slice(head, 1));
      });
    }
  });
}

// Turns one head's products with a run of keys into shares, and rescales its result so far if the
// largest score has risen. `cap` is 0 for none.
__attribute__((noinline)) static void soften(float* scores, int64_t count, float scale, float cap,
                                             float* result, int64_t size) {
  for (int64_t token = 0; token < count; ++token) scores[token] *= scale;
  if (cap > 0.0f) {
    for (int64_t token = 0; token < count; ++token)
      scores[token] = cap * tanhf(scores[token] / cap);
  }
  const int64_t padded = Scratch::padded(count);
  for (int64_t token = count; token < padded; ++token) scores[token] = -INFINITY;

  simd::run([=](auto isa) OPFORGE_INLINE {
    using Vec = typename decltype(isa)::Vec;
    Softmax& softmax = Softmax::of(result, size);
    Vec most(softmax.largest), sum(0.0f);
    for (int64_t at = 0; at < padded; at += Vec::lanes) most = Vec::load(scores + at).max(most);
    const float largest = most.largest(), decay = expf(softmax.largest - largest);
    for (int64_t at = 0; at < padded; at += Vec::lanes) {
      const Vec shares = simd::exp(Vec::load(scores + at) - Vec(largest));
      shares.store(scores + at);
      sum = sum + shares;
    }
    simd::for_each<Vec>(
        size, [=](auto at) OPFORGE_INLINE { at.store(result, at.load(result) * Vec(decay)); });
    softmax = {largest, softmax.total * decay + sum.sum()};
  });
}

// Leaves a head's result in the first of its splits' rows.
static void merge(Matrix<float> parts, int64_t size) {
  const auto softmax = [=](int64_t split) -> Softmax& { return Softmax::of(parts[split], size); };
  float largest = softmax(0).largest, total = 0.0f;
  for (int64_t split = 1; split < parts.rows; ++split) {
    largest = fmaxf(largest, softmax(split).largest);
  }
  const auto share = [=](int64_t split) { return expf(softmax(split).largest - largest); };
  for (int64_t split = 0; split < parts.rows; ++split) total += share(split) * softmax(split).total;
  if (total == 0.0f) return;  // No place is live, and the result is still zero.
  for (int64_t split = 0; split < parts.rows; ++split) {
    const float factor = share(split) / total;
    for (int64_t at = 0; at < size; ++at) {
      parts[0][at] = (split == 0 ? 0.0f : parts[0][at]) + parts[split][at] * factor;
    }
  }
}

// The places [begin, end) of its sequence that a row attends to.
struct Live {
  int64_t sequence, begin, end;

  Live(const Args& args, int64_t row) {
    const int64_t tokens = args.q.size(0) / args.k_cache.size(0), capacity = args.k_cache.size(2);
    const int64_t slot = *args.slot.data<int64_t>() + row % tokens;
    sequence = row / tokens;
    end = opforge::clamp(slot, -1, capacity - 1) + 1;
    begin = opforge::clamp(args.starts.data<int64_t>()[sequence], 0, end);
    if (args.window && slot >= *args.window) {
      begin = opforge::clamp(slot - *args.window + 1, begin, end);
    }
  }
};

template <typename T>
struct DecodeAttention {
  static constexpr bool strided = true;
  int64_t most_splits, floats;

  Status plan(const Args& args, Plan& plan) {
    // Equal shares for every thread, unless there are heads enough for that without splitting.
    const int64_t kv_heads = args.q.size(0) * args.k_cache.size(1);
    most_splits = 1;
    while (kv_heads * most_splits % plan.threads() && kv_heads * most_splits < 8 * plan.threads()) {
      ++most_splits;
    }
    floats = (1 + most_splits) * args.q.rows() * Softmax::row_floats(args.q.size(2));
    Scratch::reserve(plan, floats);
    return require_dense(plan, {args.q, args.k_cache, args.v_cache, args.starts});
  }

  Status launch(const Args& args, const Context& context) const {
    if (args.q.numel() == 0) return ok;
    const int64_t rows = args.q.size(0), heads = args.q.size(1), size = args.q.size(2);
    const int64_t groups = args.k_cache.size(1), shared = heads / groups;
    int64_t tokens = 0;
    for (int64_t row = 0; row < rows; ++row) {
      const Live live(args, row);
      tokens += live.end - live.begin;
    }
    const int64_t splits = opforge::clamp(tokens / rows / min_split_tokens, 1, most_splits);

    // The queries as floats, and after them the results of each split.
    const Scratch scratch(context, floats);
    const Matrix<float> queries{scratch.data, rows * heads, Softmax::row_floats(size)};
    const Matrix<float> results = queries.slice(queries.rows, splits * queries.rows);
    for (int64_t index = 0; index < queries.rows; ++index) {
      const int64_t at = index / heads * args.q.stride(0) + index % heads * args.q.stride(1);
      widen(args.q.data<T>() + at, size, queries[index]);
    }

    // Neighbouring tasks take different rows, which evens out the threads' work.
    const auto tasks = [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t row = task % rows, split = task / rows % splits, group = task / rows / splits;
        const int64_t first = row * heads + group * shared;
        Live live(args, row);
        const int64_t length = live.end - live.begin;
        live.end = live.begin + length * (split + 1) / splits;
        live.begin += length * split / splits;
        attend(args, queries.slice(first, shared), cached(args.k_cache, group, live),
               cached(args.v_cache, group, live),
               results.slice(split * queries.rows + first, shared));
      }
    };
    const int64_t task_elements = tokens / rows / splits * 2 * shared * size;
    context.parallel_for(rows * groups * splits, simd::grain_for(task_elements), tasks);

    for (int64_t index = 0; index < queries.rows; ++index) {
      merge({results[index], splits, queries.rows * results.stride}, size);
      narrow(results[index], size, args.out.data<T>() + index * size);
    }
    return ok;
  }

  static Matrix<const T> cached(const Input& cache, int64_t group, Live live) {
    const T* head = cache.data<T>() + live.sequence * cache.stride(0) + group * cache.stride(1);
    return {head + live.begin * cache.stride(2), live.end - live.begin, cache.stride(2)};
  }

  static void attend(const Args& args, Matrix<const float> queries, Matrix<const T> keys,
                     Matrix<const T> values, Matrix<float> results) {
    const int64_t size = args.q.size(2);
    for (int64_t head = 0; head < results.rows; ++head) {
      memset(results[head], 0, size * sizeof(float));
      Softmax::of(results[head], size) = {std::numeric_limits<float>::lowest(), 0.0f};
    }
    alignas(cache_line) float memory[run_heads][run_tokens];
    for (int64_t token = 0; token < keys.rows; token += run_tokens) {
      const int64_t count = opforge::clamp(keys.rows - token, 0, run_tokens);
      for (int64_t first = 0; first < queries.rows; first += run_heads) {
        const int64_t heads = opforge::clamp(queries.rows - first, 0, run_heads);
        const Matrix<float> scores{memory[0], heads, run_tokens};
        multiply(queries.slice(first, heads), keys.slice(token, count), size, scores);
        for (int64_t head = 0; head < heads; ++head) {
          soften(scores[head], count, args.scale, args.soft_cap.value_or(0), results[first + head],
                 size);
        }
        gather<T>(scores, values.slice(token, count), size, results.slice(first, heads));
      }
    }
  }
};

OPFORGE_KERNEL(DecodeAttention, float, half, bfloat16)
