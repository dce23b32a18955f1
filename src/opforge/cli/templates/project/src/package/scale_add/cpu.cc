#include "op.h"  // Generated from op.py. It defines Args.

template <typename T>
struct ScaleAdd {
  Status launch(const Args& args, const Context& context) const {
    const T* x = args.x.data<T>();
    const T* y = args.y.data<T>();
    T* out = args.out.data<T>();
    const decltype(T{} * 1.0f) alpha = args.alpha;  // float, unless T is double.

    context.parallel_for(args.x.numel(), 32768, [=](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) out[i] = alpha * x[i] + y[i];
    });
    return ok;
  }
};

OPFORGE_KERNEL(ScaleAdd, float, half, bfloat16, double)
