#include <opforge/gpu.h>

#include "describe.h"

template <typename T>
__global__ void on_device(float* out) {
  describe<T>(out);
}

template <typename T>
struct Limits {
  Status launch(const Args& args, const Context& context) const {
    return opforge::gpu::launch(context, on_device<T>, 1, 1, args.out.data<float>());
  }
};

OPFORGE_KERNEL(Limits, half, bfloat16, float8_e4m3fn, float8_e5m2)
