// A token's heads are too little work to share between threads.
#include "../rows_cpu.h"
#include "../scratch_cpu.h"

// Rotates in place the pairs (i, i + 1) if interleaved, and otherwise (i, i + width / 2).
static void rotate(float* x, const float* cos, const float* sin, int64_t width, bool interleaved) {
  const auto turn = [=](int64_t first, int64_t second) {
    const float a = x[first], b = x[second];
    x[first] = a * cos[first] - b * sin[first];
    x[second] = b * cos[second] + a * sin[second];
  };
  if (interleaved) {
    for (int64_t i = 0; i < width; i += 2) turn(i, i + 1);
  } else {
    for (int64_t i = 0; i < width / 2; ++i) turn(i, i + width / 2);
  }
}

template <typename T>
struct RopeCache {
  static constexpr bool strided = true;

  // One head, and one row of each table.
  static int64_t floats(const Args& args) { return 3 * args.q.size(2); }

  Status plan(const Args& args, Plan& plan) {
    Scratch::reserve(plan, floats(args));
    return require_dense(plan, {args.qkv, args.k_cache, args.v_cache, args.positions, args.cos,
                                args.sin, args.q_norm_weight, args.k_norm_weight});
  }

  Status launch(const Args& args, const Context& context) const {
    const Scratch scratch(context, floats(args));
    for (int64_t row = 0; row < args.q.size(0); ++row) split(args, row, scratch.data);
    return ok;
  }

  static void split(const Args& args, int64_t row, float* scratch) {
    const int64_t heads = args.q.size(1), size = args.q.size(2);
    const int64_t tokens = args.q.size(0) / args.k_cache.size(0);
    const int64_t slot = *args.slot.data<int64_t>() + row % tokens;
    const int64_t width = args.cos ? args.cos.size(1) : 0;
    const int64_t stored = slot >= 0 && slot < args.k_cache.size(2) ? args.k_cache.size(1) : 0;
    const T* qkv = args.qkv.data<T>() + row * args.qkv.stride(0);
    const auto place = [=](const opforge::Output& cache, int64_t group) {
      return cache.data<T>() + row / tokens * cache.stride(0) + group * cache.stride(1) +
             slot * cache.stride(2);
    };

    float *head = scratch, *cos = scratch + size, *sin = cos + size;
    if (width > 0) {
      const int64_t position =
          opforge::clamp(args.positions.data<int64_t>()[row], 0, args.cos.size(0) - 1);
      widen(args.cos.data<T>() + position * args.cos.stride(0), width, cos);
      widen(args.sin.data<T>() + position * args.sin.stride(0), width, sin);
    }
    for (int64_t index = 0; index < heads + stored; ++index) {
      const bool is_query = index < heads;
      const Input& weight = is_query ? args.q_norm_weight : args.k_norm_weight;
      widen(qkv + index * size, size, head, weight.data<T>(), args.eps, args.offset,
            args.round_first);
      rotate(head, cos, sin, width, args.interleaved);
      T* out = is_query ? args.q.data<T>() + (row * heads + index) * size
                        : place(args.k_cache, index - heads);
      narrow(head, size, out);
    }
    for (int64_t group = 0; group < stored; ++group) {
      memmove(place(args.v_cache, group), qkv + (heads + stored + group) * size, size * sizeof(T));
    }
  }
};

OPFORGE_KERNEL(RopeCache, float, half, bfloat16)
