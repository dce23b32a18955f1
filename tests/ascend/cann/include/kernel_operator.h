// Just enough of Ascend C to run the skeleton's tiling on the host, one block after another.
#pragma once

#include <assert.h>
#include <stdint.h>
#include <string.h>

#include <vector>

#define __global__
#define __aicore__
#define __gm__
#define GM_ADDR uint8_t*
#define KERNEL_TASK_TYPE_DEFAULT(type)

enum { PIPE_V };
struct half {};

namespace AscendC {

inline thread_local int64_t block_index, block_count;
inline int64_t GetBlockIdx() { return block_index; }
inline int64_t GetBlockNum() { return block_count; }

template <typename T>
struct GlobalTensor {
  T* data;
  void SetGlobalBuffer(T* start, uint64_t) { data = start; }
  GlobalTensor operator[](uint64_t offset) const { return {data + offset}; }
};

template <typename T>
struct LocalTensor {
  T* data;
  size_t bytes;
};

enum class TPosition { VECIN, VECOUT };

template <TPosition, int>
struct TQue {
  std::vector<char> buffer;
  enum { free, allocated, queued, taken } state = free;

  template <typename T>
  LocalTensor<T> advance(int from) {
    assert(state == from);
    state = decltype(state)((from + 1) % 4);
    return {reinterpret_cast<T*>(buffer.data()), buffer.size()};
  }
  template <typename T>
  LocalTensor<T> AllocTensor() {
    return advance<T>(free);
  }
  template <typename T>
  void EnQue(LocalTensor<T>) {
    advance<T>(allocated);
  }
  template <typename T>
  LocalTensor<T> DeQue() {
    return advance<T>(queued);
  }
  template <typename T>
  void FreeTensor(LocalTensor<T>) {
    advance<T>(taken);
  }
};

struct TPipe {
  template <typename Queue>
  void InitBuffer(Queue& queue, uint8_t, uint32_t bytes) {
    queue.buffer.resize(bytes);
  }
};

struct DataCopyExtParams {
  uint16_t rows;
  uint32_t bytes, source_gap, target_gap, reserved;
};

template <typename T>
struct DataCopyPadExtParams {
  bool pad;
  uint8_t left, right;
  T value;
};

template <typename T>
void DataCopyPad(LocalTensor<T> to, GlobalTensor<T> from, DataCopyExtParams extent,
                 DataCopyPadExtParams<T>) {
  assert(extent.bytes <= to.bytes);
  memcpy(to.data, from.data, extent.bytes);
}

template <typename T>
void DataCopyPad(GlobalTensor<T> to, LocalTensor<T> from, DataCopyExtParams extent) {
  memcpy(to.data, from.data, extent.bytes);
}

template <typename T>
void Muls(LocalTensor<T> to, LocalTensor<T> from, T factor, int32_t count) {
  for (int32_t i = 0; i < count; ++i) to.data[i] = from.data[i] * factor;
}

template <typename T>
void Add(LocalTensor<T> to, LocalTensor<T> left, LocalTensor<T> right, int32_t count) {
  for (int32_t i = 0; i < count; ++i) to.data[i] = left.data[i] + right.data[i];
}

template <int>
void PipeBarrier() {}

}  // namespace AscendC

// The stand-in compiler turns kernel<<<...>>> into a call of this.
namespace wavefronts {

template <typename Kernel>
auto launcher(Kernel kernel, uint32_t blocks, uint32_t /* bytes of dynamic buffer */, void*) {
  return [=](auto... values) {
    using namespace AscendC;
    for (block_count = blocks, block_index = 0; block_index < blocks; ++block_index) {
      kernel(values...);
    }
  };
}

}  // namespace wavefronts
