#include "op.h"

struct ReduceRows {
  Status launch(const Args& args, const Context&) const {
    const int64_t columns = args.x.size(1);
    for (int64_t row = 0; row < args.x.size(0); ++row) {
      float value = 0;
      for (int64_t i = 0; i < columns; ++i) value += args.x.data<float>()[row * columns + i];
      if (args.mode == "mean" || args.mode == "moyenne pondérée") value /= columns;
      if (args.bias) value += args.bias.data<float>()[row];
      if (args.negate) value = -value;
      args.result.data<float>()[row] = args.limit && value > *args.limit ? *args.limit : value;
    }
    *args.count.data<int64_t>() = args.x.numel();
    return ok;
  }
};

OPFORGE_KERNEL(ReduceRows)
