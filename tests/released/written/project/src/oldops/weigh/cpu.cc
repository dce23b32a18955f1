#include <offset.h>

#include "op.h"

template <typename T>
struct Weigh {
  static constexpr bool strided = true;
  int64_t stride;

  Status plan(const Args& args, Plan& plan) {
    if (args.gain == 0) return plan.decline("has nothing to weigh");
    stride = args.x.stride(0);
    return stride > 2 ? plan.copy(args.x) : ok;
  }

  Status launch(const Args& args, const Context& context) const {
    context.parallel_for(args.x.numel(), GRAIN, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const float x = args.x.data<T>()[i * stride], gain = args.gain;
        args.out.data<T>()[i] = gain * x * x + offset();
        args.slope.data<T>()[i] = 2 * gain * x;
      }
    });
    return ok;
  }
};

OPFORGE_KERNEL(Weigh, float, half, bfloat16)
