#include <opforge/gpu.h>

#include "op.h"

__global__ void hold(volatile int* flag, int64_t cycles) {
  *flag = 1;
  __threadfence();
  opforge::gpu::release_next();
  for (const int64_t start = clock64(); clock64() - start < cycles;) {
  }
  *flag = 0;
}

struct Hold {
  Status launch(const Args& args, const Context& context) const {
    return opforge::gpu::launch(context, hold, 1, 1, args.flag.data<int>(), args.cycles);
  }
};

OPFORGE_KERNEL(Hold)
