// For any GPU and any size: one thread for each element of the result.
#include <opforge/gpu.h>

#include "op.h"

namespace gpu = opforge::gpu;

__global__ void dot_products(const bfloat16* x, const bfloat16* weight, bfloat16* out,
                             int64_t count, int64_t n, int64_t k) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step) {
    float sum = 0;
    for (int64_t j = 0; j < k; ++j) sum += float(x[i / n * k + j]) * float(weight[i % n * k + j]);
    out[i] = sum;
  }
}

struct General {
  Status launch(const Args& args, const Context& context) const {
    const int64_t count = args.out.numel();
    return gpu::launch(context, dot_products, gpu::grid_for(count, 256), 256,
                       args.x.data<bfloat16>(), args.weight.data<bfloat16>(),
                       args.out.data<bfloat16>(), count, args.weight.size(0), args.x.size(1));
  }
};

OPFORGE_KERNEL(General)
