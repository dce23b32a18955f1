#include <opforge/gpu.h>

#include "op.h"

namespace gpu = opforge::gpu;

template <typename From, typename To>
__global__ void convert(const From* x, To* out, int64_t count) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) out[i] = float{x[i]};
}

template <typename T>
struct Cast {
  Status launch(const Args& args, const Context& context) const {
    return opforge::dispatch<float, half, bfloat16, float8_e4m3fn, float8_e5m2>(
        context, args.dtype, [&](auto to) {
          using To = decltype(to);
          const int64_t count = args.x.numel();
          return gpu::launch(context, convert<T, To>, gpu::grid_for(count, 256), 256,
                             args.x.data<T>(), args.out.data<To>(), count);
        });
  }
};

OPFORGE_KERNEL(Cast, float, half, bfloat16, float8_e4m3fn, float8_e5m2)
