#include <offset.h>
#include <opforge/gpu.h>

#include "op.h"

namespace gpu = opforge::gpu;

template <typename T>
__global__ void weigh(const T* x, T* out, T* slope, float gain, float offset, int64_t count) {
  for (int64_t i = blockIdx.x * 128 + threadIdx.x; i < count; i += gridDim.x * 128) {
    out[i] = gain * x[i] * x[i] + offset;
    slope[i] = 2 * gain * x[i];
  }
}

template <typename T>
struct Weigh {
  int blocks;

  Status plan(const Args&, Plan& plan) { return gpu::resident_blocks(plan, weigh<T>, 128, blocks); }

  Status launch(const Args& args, const Context& context) const {
    const unsigned grid = opforge::clamp(gpu::grid_for(args.x.numel(), 128), 0, blocks);
    return gpu::launch(context, weigh<T>, grid, 128, args.x.data<T>(), args.out.data<T>(),
                       args.slope.data<T>(), args.gain, offset(), args.x.numel());
  }
};

OPFORGE_KERNEL(Weigh, float, half, bfloat16)
