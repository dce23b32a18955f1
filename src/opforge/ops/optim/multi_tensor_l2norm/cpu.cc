#include <math.h>

#include "../lists_cpu.h"

// Each chunk's sum has its own place, so the result does not depend on the number of threads.
template <typename T>
struct L2Norm {
  static constexpr bool strided = true;

  Status plan(const Args& args, Plan& plan) {
    plan.set_workspace(chunks_in_all(args.tensors) * sizeof(float));
    return require_flat(plan, args.tensors);
  }

  Status launch(const Args& args, const Context& context) const {
    float* sums = context.workspace<float>();
    for_each_chunk(context, args.tensors, [&](auto isa, const Chunk& chunk) OPFORGE_INLINE {
      using Vec = typename decltype(isa)::Vec;
      const T* x = args.tensors[chunk.tensor].data<T>() + chunk.start;
      sums[chunk.number] = simd::sum<Vec>(chunk.size, [=](auto at, const Vec& sum) OPFORGE_INLINE {
        return at.load(x).fma(at.load(x), sum);
      });
    });
    double total = 0;
    for (int64_t i = 0; i < args.tensors.size(); ++i) {
      double own = 0;
      for (int64_t left = chunks_in(args.tensors[i]); left > 0; --left) own += *sums++;
      if (args.norms) args.norms.data<float>()[i] = sqrt(own);
      total += own;
    }
    *args.norm.data<float>() = sqrt(total);
    return ok;
  }
};

OPFORGE_KERNEL(L2Norm, float, half, bfloat16)
