#include "../lists_cpu.h"

template <typename T>
struct Scale {
  static constexpr bool strided = true;

  Status plan(const Args& args, Plan& plan) { return require_flat(plan, args.tensors); }

  Status launch(const Args& args, const Context& context) const {
    const float scale = *args.scale.data<float>();
    bool found = false;
    for_each_chunk(context, args.tensors, [&](auto isa, const Chunk& chunk) OPFORGE_INLINE {
      using Vec = typename decltype(isa)::Vec;
      T* x = args.tensors[chunk.tensor].data<T>() + chunk.start;
      // Zero times a result is NaN unless that is finite.
      const float probe = simd::sum<Vec>(chunk.size, [=](auto at, const Vec& sum) OPFORGE_INLINE {
        const Vec result = at.load(x) * Vec(scale);
        at.store(x, result);
        return result.rounded(T{}).fma(Vec(0.0f), sum);
      });
      if (probe != probe) __atomic_store_n(&found, true, __ATOMIC_RELAXED);
    });
    if (found && args.found_inf) *args.found_inf.data<float>() = 1.0f;
    return ok;
  }
};

OPFORGE_KERNEL(Scale, float, half, bfloat16)
