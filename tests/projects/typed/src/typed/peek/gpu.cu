#include <opforge/gpu.h>

#include "op.h"

__global__ void peek(const volatile int* flag, int* out) {
  const int before = *flag;
  opforge::gpu::wait_for_previous();
  out[0] = before, out[1] = *flag;
}

struct Peek {
  Status launch(const Args& args, const Context& context) const {
    return opforge::gpu::launch(context, {.overlap = true}, peek, 1, 1, args.flag.data<int>(),
                                args.out.data<int>());
  }
};

OPFORGE_KERNEL(Peek)
