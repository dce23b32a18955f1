// Stands in for a CUDA-like runtime, and runs kernels on the host in wavefronts of LANES lanes.
//
// Each thread is a fiber. One wavefront runs until all its lanes wait at a barrier, and then the
// next. A shuffle from a lane that is absent, or outside the mask, gives NaN. The header that
// includes this defines LANES, Mask and VENDOR(name). Add an intrinsic here when a kernel needs it.
#pragma once

#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;
inline constexpr int warpSize = LANES;

namespace wavefronts {

enum class State { shuffling, at_barrier, done };

struct Thread {
  jmp_buf paused;
  bool started;
  dim3 index;
  State state;
  int distance;
  Mask mask;
  uint64_t offered, received;
  char stack[1 << 15];
};

inline constexpr int max_threads = 1024;
inline Thread threads[max_threads];
inline Thread* current;
inline jmp_buf scheduler;
inline void (*body)(const void*);
inline const void* closure;
inline int error;

// Not swapcontext, which makes a system call each time.
inline void pause(State state) {
  current->state = state;
  if (!_setjmp(current->paused)) _longjmp(scheduler, 1);
}

// A fiber serves one block after another.
inline void serve() {
  for (;; pause(State::done)) body(closure);
}

inline void resume() {
  threadIdx = current->index;
  if (_setjmp(scheduler)) return;
  if (current->started) _longjmp(current->paused, 1);
  current->started = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {current->stack, 0, sizeof current->stack};
  makecontext(&start, serve, 0);
  setcontext(&start);
}

// Whether any lane took part.
inline bool exchange(Thread* lanes, int count) {
  bool any = false;
  for (int lane = 0; lane < count; ++lane) {
    if (lanes[lane].state != State::shuffling) continue;
    const int source = (lane ^ lanes[lane].distance) % LANES;
    const bool named = lanes[lane].mask >> source % (8 * sizeof(Mask)) & 1;
    const bool present = source < count && lanes[source].state == State::shuffling;
    lanes[lane].received = named && present ? lanes[source].offered : ~uint64_t{0};
    any = true;
  }
  return any;
}

// Whether any lane waits at a barrier, rather than being done.
inline bool advance(Thread* lanes, int count) {
  State resumed = State::at_barrier;
  do {
    for (current = lanes; current < lanes + count; ++current) {
      if (current->state == resumed) resume();
    }
    resumed = State::shuffling;
  } while (exchange(lanes, count));
  for (int lane = 0; lane < count; ++lane) {
    if (lanes[lane].state == State::at_barrier) return true;
  }
  return false;
}

inline void run_block(int count) {
  for (int i = 0; i < count; ++i) {
    Thread& thread = threads[i];
    thread.index = dim3(i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y);
    thread.state = State::at_barrier;
  }
  for (bool waiting = true; waiting;) {
    waiting = false;
    for (int first = 0; first < count; first += LANES) {
      waiting |= advance(threads + first, count - first < LANES ? count - first : LANES);
    }
  }
}

inline void run_grid(dim3 grid, dim3 block) {
  const int count = block.x * block.y * block.z;
  error = count < 1 || count > max_threads || grid.y > 65535 || grid.z > 65535;
  gridDim = grid, blockDim = block;
  for (uint64_t i = 0; !error && i < uint64_t{grid.x} * grid.y * grid.z; ++i) {
    blockIdx = dim3(i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y);
    run_block(count);
  }
}

// What the stand-in compiler puts in place of kernel<<<grid, block, bytes, stream>>>.
template <typename... Parameters>
auto launcher(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t, void*) {
  return [=](Parameters... values) {
    const auto call = [&] { kernel(values...); };
    body = [](const void* function) { (*static_cast<decltype(&call)>(function))(); };
    closure = &call;
    run_grid(grid, block);
  };
}

}  // namespace wavefronts

inline void __syncthreads() { wavefronts::pause(wavefronts::State::at_barrier); }

template <typename T>
T __shfl_xor_sync(Mask mask, T value, int distance) {
  wavefronts::Thread& thread = *wavefronts::current;
  thread.mask = mask, thread.distance = distance;
  memcpy(&thread.offered, &value, sizeof value);
  wavefronts::pause(wavefronts::State::shuffling);
  memcpy(&value, &thread.received, sizeof value);
  return value;
}

template <typename T, typename Value>
T atomicExch(T* address, Value value) {
  const T old = *address;
  *address = value;
  return old;
}

template <typename T, typename Value>
T atomicAdd(T* address, Value value) {
  return atomicExch(address, *address + value);
}

template <typename T>
T atomicMax(T* address, T value) {
  return atomicExch(address, *address < value ? value : *address);
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selectors >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}

inline int __float2int_rn(float value) {
  return value != value ? 0 : fmin(fmax(rint(value), INT32_MIN), INT32_MAX);
}

inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline float __fdividef(float dividend, float divisor) { return dividend / divisor; }
#define __expf expf
#define __logf logf

using VENDOR(Stream_t) = struct VENDOR(Stream) *;
using VENDOR(Error_t) = int;
inline constexpr int VENDOR(Success) = 0;

inline int VENDOR(GetLastError)() { return wavefronts::error; }
inline const char* VENDOR(GetErrorString)(int) { return "invalid launch configuration"; }
inline int VENDOR(DeviceGetAttribute)(int* value, int, int) { return *value = 3, 0; }

template <typename Kernel>
int VENDOR(OccupancyMaxActiveBlocksPerMultiprocessor)(int* count, Kernel, int, size_t) {
  return *count = 2, 0;
}
