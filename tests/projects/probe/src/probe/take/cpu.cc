#include "op.h"

// Reads every index as int32, so that an int64 one shows what a wrong element type does.
template <typename T>
struct Take {
  Status launch(const Args& args, const Context&) const {
    int64_t count = 1;
    for (const int64_t size : args.shape) count *= size;
    for (int64_t i = 0; i < count; ++i) {
      args.out.data<T>()[i] = args.x.data<T>()[args.index.data<int32_t>()[i]];
    }
    return ok;
  }
};

OPFORGE_KERNEL(Take, float, int32_t)
