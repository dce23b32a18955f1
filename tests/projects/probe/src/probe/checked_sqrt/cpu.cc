#include <math.h>

#include <stdexcept>

#include "op.h"

struct CheckedSqrt {
  Status launch(const Args& args, const Context& context) const {
    context.parallel_for(args.x.numel(), 8, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const float value = args.x.data<float>()[i];
        if (value < 0) throw std::domain_error("a value is negative");
        args.out.data<float>()[i] = sqrtf(value);
      }
    });
    return ok;
  }
};

OPFORGE_KERNEL(CheckedSqrt)
