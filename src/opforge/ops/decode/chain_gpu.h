// A step is a chain of short kernels. Each starts early and fetches what it can while it waits.
#pragma once

#include <opforge/gpu.h>

namespace gpu = opforge::gpu;

using opforge::ceil_div;
using opforge::clamp;

// Kernels overlap only in a graph. Outside one the host is slower than they are, and the kernel
// ahead may be anything, such as one that is still writing the weights.
template <typename... Parameters, typename... Values>
opforge::Status launch_chained(const opforge::Context& context, void (*kernel)(Parameters...),
                               dim3 grid, dim3 block, Values... values) {
  gpu::LaunchOptions options;
#ifdef __NVCC__
  cudaStreamCaptureStatus capture;
  OPFORGE_TRY(gpu::check(context, cudaStreamIsCapturing(gpu::stream(context), &capture)));
  options.overlap = capture == cudaStreamCaptureStatusActive;
#endif
  return gpu::launch(context, options, kernel, grid, block, values...);
}

// Starts to bring the whole 16-byte pieces of a range into the L2 cache. This is safe before the
// wait even if the range is still to be written.
__device__ inline void prefetch([[maybe_unused]] const void* begin, [[maybe_unused]] int bytes) {
#if defined(__NVCC__) && __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ >= 12
  const uint64_t address = __cvta_generic_to_global(begin);
  const int skipped = -address % 16, whole = (bytes - skipped) / 16 * 16;
  if (whole > 0) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address + skipped), "r"(whole));
  }
#endif
}

// A value read before the wait. It may be out of date, so it only chooses what to prefetch.
__device__ inline int64_t guess(const int64_t* address) {
  return *static_cast<const volatile int64_t*>(address);
}
