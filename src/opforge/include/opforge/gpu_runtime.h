// The few runtime calls that gpu.h needs, under one name for every CUDA-like platform.
#pragma once

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#define OPFORGE_GPU(name) hip##name
#define OPFORGE_GPU_PROCESSOR_COUNT hipDeviceAttributeMultiprocessorCount
#elif defined(__MACACC__)
#include <mc_runtime.h>
#define OPFORGE_GPU(name) mc##name
#define OPFORGE_GPU_PROCESSOR_COUNT mcDeviceAttributeMultiProcessorCount
#elif defined(__MUSACC__)
#include <musa_runtime.h>
#define OPFORGE_GPU(name) musa##name
#define OPFORGE_GPU_PROCESSOR_COUNT musaDevAttrMultiProcessorCount
#else
#include <cuda_runtime.h>
#define OPFORGE_GPU(name) cuda##name
#define OPFORGE_GPU_PROCESSOR_COUNT cudaDevAttrMultiProcessorCount
#endif

namespace opforge::gpu {

using Stream = OPFORGE_GPU(Stream_t);
using Error = OPFORGE_GPU(Error_t);
inline constexpr Error success = OPFORGE_GPU(Success);

inline Error last_error() { return OPFORGE_GPU(GetLastError)(); }
inline const char* error_text(Error error) { return OPFORGE_GPU(GetErrorString)(error); }

inline Error processor_count(int* count, int device) {
  return OPFORGE_GPU(DeviceGetAttribute)(count, OPFORGE_GPU_PROCESSOR_COUNT, device);
}

template <typename Kernel>
Error blocks_per_processor(int* count, Kernel kernel, int threads, size_t shared_bytes = 0) {
  return OPFORGE_GPU(OccupancyMaxActiveBlocksPerMultiprocessor)(count, kernel, threads,
                                                                shared_bytes);
}

// Under CUDA, a kernel must opt in to more than 48 KB of shared memory.
template <typename Kernel>
Error allow_shared([[maybe_unused]] Kernel kernel, [[maybe_unused]] size_t bytes,
                   [[maybe_unused]] int device) {
#ifdef __NVCC__
  cudaFuncAttributes traits;
  if (const Error error = cudaFuncGetAttributes(&traits, kernel)) return error;
  if (bytes <= static_cast<size_t>(traits.maxDynamicSharedSizeBytes)) return success;
  // All that there is, so that threads that launch with different sizes do not undo each other.
  int most = 0;
  if (const Error error =
          cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device))
    return error;
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                              most - static_cast<int>(traits.sharedSizeBytes));
#else
  return success;
#endif
}

// The value held by the lane whose number differs from this one's in the bits of `distance`.
template <typename T>
__device__ T shuffle_xor(T value, int distance) {
#if defined(__HIP__)
  return __shfl_xor(value, distance);
#elif defined(__MACACC__)  // The mask has a bit for each of 64 lanes.
  return __shfl_xor_sync(~0ULL, value, distance);
#else
  return __shfl_xor_sync(0xFFFFFFFF, value, distance);
#endif
}

}  // namespace opforge::gpu
