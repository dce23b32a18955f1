#include <math.h>

#include "op.h"

template <typename T>
struct Finished {
  Status launch(const Args& args, const Context&) const {
    const int64_t width = args.weight.numel();
    for (int64_t start = 0; start < args.x.numel(); start += width) {
      const T* x = args.x.data<T>() + start;
      double mean = args.eps;
      for (int64_t i = 0; i < width; ++i) mean += x[i] * x[i] / width;
      for (int64_t i = 0; i < width; ++i) {
        args.out.data<T>()[start + i] = args.weight.data<T>()[i] * x[i] / sqrt(mean);
      }
    }
    return ok;
  }
};

OPFORGE_KERNEL(Finished, float)
