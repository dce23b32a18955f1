#include <opforge/gpu.h>

#include "op.h"  // Generated from op.py. It defines Args.

namespace gpu = opforge::gpu;

// Wide is float, unless T is double.
template <typename T, typename Wide = decltype(T{} * 1.0f)>
__global__ void scale_add(const T* x, const T* y, T* out, Wide alpha, int64_t count) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step) {
    out[i] = alpha * x[i] + y[i];
  }
}

template <typename T>
struct ScaleAdd {
  Status launch(const Args& args, const Context& context) const {
    const int64_t count = args.x.numel();
    return gpu::launch(context, scale_add<T>, gpu::grid_for(count, 256), 256, args.x.data<T>(),
                       args.y.data<T>(), args.out.data<T>(), args.alpha, count);
  }
};

OPFORGE_KERNEL(ScaleAdd, float, half, bfloat16, double)
