#include "describe.h"

template <typename T>
struct Limits {
  Status launch(const Args& args, const Context&) const {
    return describe<T>(args.out.data<float>()), ok;
  }
};

OPFORGE_KERNEL(Limits, half, bfloat16, float8_e4m3fn, float8_e5m2)
