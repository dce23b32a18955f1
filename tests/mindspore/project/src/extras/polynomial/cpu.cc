#include "op.h"

struct Polynomial {
  Status launch(const Args& args, const Context&) const {
    for (int64_t i = 0; i < args.x.numel(); ++i) {
      double sum = 0;
      for (const double factor : args.factors) sum = sum * args.x.data<float>()[i] + factor;
      args.out.data<float>()[i] = sum;
    }
    return ok;
  }
};

OPFORGE_KERNEL(Polynomial)
