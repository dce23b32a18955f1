#include <math.h>

#include "op.h"

struct Pick {
  Status plan(const Args& args, Plan& plan) {
    plan.set_workspace(args.index.numel() * sizeof(float));
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    if (args.step < 0) return context.fail("time runs %s", "forward");
    float shift = args.bias ? *args.bias.data<float>() : 0;
    for (const int64_t each : args.shifts) shift += each;

    float* values = context.workspace<float>();
    const double limit = args.limit.value_or(DEFAULT_LIMIT);
    int64_t kept = 0;
    for (int64_t i = 0; i < args.index.numel(); ++i) {
      values[i] = args.x.data<float>()[args.index.data<int32_t>()[i]] + shift;
      if (args.side == "above" ? values[i] > limit : values[i] < limit) {
        args.out.data<float>()[kept++] = args.signed_ ? values[i] : fabsf(values[i]);
      }
    }
    *args.out_size.data<int64_t>() = kept;
    *args.clock.data<float>() += args.step;
    return ok;
  }
};

OPFORGE_KERNEL(Pick)
