#include <opforge/gpu.h>

#include "op.h"

namespace gpu = opforge::gpu;

__global__ void copy_late(const float* x, float* staged, volatile int* running, int count,
                          int64_t delay) {
  *running = 1;
  staged[0] = -1;
  __threadfence();
  gpu::release_next();
  for (const int64_t start = clock64(); clock64() - start < delay;) {
  }
  for (int i = 0; i < count; ++i) staged[i] = x[i];
  *running = 0;
}

__global__ void flip(const float* __restrict__ staged, volatile int* running, float* out,
                     int* early, int count) {
  extern __shared__ float row[];
  const int was_running = *running;
  gpu::wait_for_previous(staged);
  for (int i = threadIdx.x; i < count; i += blockDim.x) row[i] = staged[i];
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) out[i] = row[count - 1 - i];
  *early = was_running;
}

struct LateFlip {
  Status plan(const Args& args, Plan& plan) {
    plan.set_workspace(4 * (args.x.numel() + 1));
    int blocks;
    return gpu::resident_blocks(plan, flip, 256, blocks, 4 * args.x.numel());
  }

  Status launch(const Args& args, const Context& context) const {
    const int count = args.x.numel();
    float* staged = context.workspace<float>();
    int* running = context.workspace<int>() + count;
    OPFORGE_TRY(gpu::launch(context, copy_late, 1, 1, args.x.data<float>(), staged, running, count,
                            args.delay));
    return gpu::launch(context, {.shared_bytes = 4u * count, .overlap = args.overlap}, flip, 1, 256,
                       staged, running, args.out.data<float>(), args.early.data<int>(), count);
  }
};

OPFORGE_KERNEL(LateFlip)
