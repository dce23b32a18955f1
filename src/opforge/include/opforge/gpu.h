// What a gpu.cu needs to be one source for every CUDA-like platform.
#pragma once

#include <opforge/gpu_runtime.h>
#include <opforge/kernel.h>

namespace opforge::gpu {

// The narrowest hardware warp. Shuffles within groups of this size are right on 64 lanes too.
inline constexpr int lane_group = 32;

inline Stream stream(const Context& context) { return static_cast<Stream>(context.stream()); }

inline Status check(const Phase& phase, Error error) {
  return error == success ? ok : phase.fail("%s", error_text(error));
}

struct LaunchOptions {
  // Dynamic shared memory for each block, up to all that the device has.
  size_t shared_bytes = 0;
  // Programmatic dependent launch: the kernel may start before the one ahead of it on the stream
  // has ended, and must call wait_for_previous. An ordinary launch where the code has no such wait.
  bool overlap = false;
};

// Launches on the caller's stream. An empty grid is no work rather than an error.
template <typename... Parameters, typename... Values>
Status launch(const Context& context, const LaunchOptions& options, void (*kernel)(Parameters...),
              dim3 grid, dim3 block, Values... values) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return ok;
  if (options.shared_bytes > 0) {
    OPFORGE_TRY(check(context, allow_shared(kernel, options.shared_bytes, context.device_index())));
  }
  const auto outcome = [&] {
    const Error error = last_error();
    if (error == success || options.shared_bytes == 0) return check(context, error);
    return context.fail("%s, with %zu bytes of dynamic shared memory", error_text(error),
                        options.shared_bytes);
  };
#if defined(__NVCC__) && CUDART_VERSION >= 11080
  if (options.overlap) {
    // The code decides, not the device: a new GPU also runs PTX for an old one, which never waits.
    cudaFuncAttributes traits;
    OPFORGE_TRY(check(context, cudaFuncGetAttributes(&traits, kernel)));
    if (traits.ptxVersion >= 90) {
      cudaLaunchAttribute early{};
      early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
      early.val.programmaticStreamSerializationAllowed = 1;
      const cudaLaunchConfig_t config{grid,   block, options.shared_bytes, stream(context),
                                      &early, 1};
      cudaLaunchKernelEx(&config, kernel, values...);
      return outcome();
    }
  }
#endif
  kernel<<<grid, block, options.shared_bytes, stream(context)>>>(values...);
  return outcome();
}

template <typename... Parameters, typename... Values>
Status launch(const Context& context, void (*kernel)(Parameters...), dim3 grid, dim3 block,
              Values... values) {
  return launch(context, LaunchOptions{}, kernel, grid, block, values...);
}

// Lets the next kernel on the stream start, if it is launched with `overlap`, once every block of
// this one has called this or ended.
__device__ inline void release_next() {
#if defined(__NVCC__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

#ifdef __NVCC__
// The compiler no longer knows where the pointer came from, so no access through it moves up.
template <typename Pointer>
__device__ void hide_origin(Pointer& pointer) {
  asm volatile("" : "+l"(pointer));
}
#endif

// Waits until the kernels ahead on the stream have ended and their writes are visible. Before it, a
// kernel launched with `overlap` may read only what none of them writes, and may write nothing.
// Pass each __restrict__ pointer that is read afterwards: the compiler may otherwise load early.
template <typename... Pointers>
__device__ void wait_for_previous([[maybe_unused]] Pointers&... pointers) {
#if defined(__NVCC__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  (hide_origin(pointers), ...);
#endif
}

// How many blocks of this kernel the whole device runs at once: the size of a persistent grid.
template <typename... Parameters>
Status resident_blocks(const Plan& plan, void (*kernel)(Parameters...), int threads, int& blocks,
                       size_t shared_bytes = 0) {
  int processors = 0, each = 0;
  OPFORGE_TRY(check(plan, processor_count(&processors, plan.device_index())));
  if (shared_bytes > 0)
    OPFORGE_TRY(check(plan, allow_shared(kernel, shared_bytes, plan.device_index())));
  OPFORGE_TRY(check(plan, blocks_per_processor(&each, kernel, threads, shared_bytes)));
  blocks = processors * (each > 0 ? each : 1);
  return ok;
}

// A grid for a grid-stride loop: one item a thread, up to the hardware's limit on blocks.
inline unsigned grid_for(int64_t items, int64_t items_per_block) {
  return static_cast<unsigned>(clamp(ceil_div(items, items_per_block), 0, 1 << 22));
}

// Size elements that move in one load or store.
template <typename T, int Size>
struct alignas(sizeof(T) * Size) Pack {
  T items[Size];

  __device__ T& operator[](int index) { return items[index]; }
  __device__ const T& operator[](int index) const { return items[index]; }
};

// Elements in the widest access, of 16 bytes.
template <typename T>
inline constexpr int widest = 16 / sizeof(T);

template <int Size, typename T>
__device__ Pack<T, Size> load(const T* address) {
  return *reinterpret_cast<const Pack<T, Size>*>(address);
}

template <int Size, typename T>
__device__ void store(T* address, const Pack<T, Size>& pack) {
  *reinterpret_cast<Pack<T, Size>*>(address) = pack;
}

// A Pack as whole words, for one that is loaded long before it is used. The compiler splits a
// Pack of 16-bit elements as soon as it arrives, which makes the thread wait for it there.
template <typename T, int Size>
struct Packed {
  Pack<uint32_t, sizeof(T) * Size / 4> words;

  __device__ void load(const T* address) {
    words = *reinterpret_cast<const decltype(words)*>(address);
  }
  __device__ Pack<T, Size> unpack() const {
    Pack<T, Size> pack;
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      if constexpr (sizeof(T) == 1) {
        pack[i] = bit_cast<T>(static_cast<uint8_t>(words[i / 4] >> i % 4 * 8));
      } else if constexpr (sizeof(T) == 2) {
        pack[i] = bit_cast<T>(static_cast<uint16_t>(words[i / 2] >> i % 2 * 16));
      } else {
        pack[i] = bit_cast<T>(words[i]);
      }
    }
    return pack;
  }
};

template <typename T>
struct Packed<T, 1> {
  T item;

  __device__ void load(const T* address) { item = *address; }
  __device__ Pack<T, 1> unpack() const { return {item}; }
};

// Whether every row of the tensor starts on 16 bytes and holds whole widest packs.
inline bool packable(const Input& tensor) {
  if (!tensor) return true;
  const int64_t pack = 128 / tensor.dtype().bits;
  if (tensor.alignment() < 16 || tensor.size(-1) % pack != 0) return false;
  for (int axis = 0; axis + 1 < tensor.ndim(); ++axis) {
    if (tensor.size(axis) > 1 && tensor.stride(axis) % pack != 0) return false;
  }
  return tensor.size(-1) == 0 || tensor.stride(-1) == 1;
}

// Sums over aligned groups of `width` lanes, a power of two up to lane_group.
__device__ inline float group_sum(float value, int width = lane_group) {
  for (int distance = width / 2; distance > 0; distance /= 2) value += shuffle_xor(value, distance);
  return value;
}

// Sums each value over the threads that share threadIdx.y, and gives all of them the totals.
// blockDim.x is a power of two or a multiple of lane_group, and every thread of the block calls.
// A loop alternates `turn` between 0 and 1, which saves it a second barrier.
template <int Count>
__device__ void row_sum(float (&values)[Count], int turn = 0) {
  __shared__ float partial[2][Count][1024 / lane_group];
  if (blockDim.x <= lane_group) {
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = group_sum(values[i], blockDim.x);
    return;
  }
  const int groups = blockDim.x / lane_group, first = threadIdx.y * groups;
  const int lane = threadIdx.x % lane_group;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const float sum = group_sum(values[i]);
    if (lane == 0) partial[turn][i][first + threadIdx.x / lane_group] = sum;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    values[i] = group_sum(lane < groups ? partial[turn][i][first + lane] : 0.0f);
  }
}

// A block for row_sum: `wanted` threads or a few more along x, and rows along y to reach 256.
inline dim3 row_block(int64_t wanted) {
  unsigned across = 1;
  while (across < wanted && across < lane_group) across *= 2;
  if (wanted > lane_group) across = clamp(ceil_div(wanted, lane_group) * lane_group, 0, 1024);
  return dim3(across, across < 256 ? 256 / across : 1);
}

}  // namespace opforge::gpu
