// Hands a GPU kernel many tensors at once, and gives each block a chunk of one of them.
#pragma once

#include <opforge/gpu.h>

#include "lists.h"

namespace gpu = opforge::gpu;

constexpr int threads = 256;

struct Chunk {
  int tensor;
  int64_t start;
  int size;
};

// The addresses travel as the kernel's parameters, of which every GPU takes 4 KB. So nothing is
// copied to the device beforehand, and a captured graph holds all that it needs.
template <int Lists, int ChunkSize>
struct Batch {
  static constexpr int lists = Lists, chunk_size = ChunkSize;
  static constexpr int capacity = 3900 / (Lists * sizeof(void*) + sizeof(int64_t) + sizeof(int));

  const void* addresses[Lists][capacity];
  int64_t sizes[capacity];
  unsigned first_chunk[capacity + 1];
  int count;

  unsigned chunks() const { return first_chunk[count]; }

  __device__ Chunk own_chunk() const {
    int low = 0, high = count;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (first_chunk[middle] <= blockIdx.x ? low : high) = middle;
    }
    const int64_t start = int64_t{blockIdx.x - first_chunk[low]} * ChunkSize;
    return {low, start, static_cast<int>(opforge::clamp(sizes[low] - start, 0, ChunkSize))};
  }

  template <typename T>
  __device__ T* data(int list, const Chunk& chunk) const {
    return static_cast<T*>(const_cast<void*>(addresses[list][chunk.tensor])) + chunk.start;
  }
};

// Calls launch(batch, its first tensor) until the lists are done.
template <typename Batch, typename Launch, typename First, typename... Others>
Status for_each_batch(const Launch& launch, const First& first, const Others&... others) {
  static_assert(Batch::lists == 1 + sizeof...(Others));
  for (int64_t begin = 0; begin < first.size(); begin += Batch::capacity) {
    Batch batch{};
    batch.count = opforge::clamp(first.size() - begin, 0, Batch::capacity);
    for (int i = 0; i < batch.count; ++i) {
      const void* addresses[] = {first[begin + i].address(), others[begin + i].address()...};
      for (int list = 0; list < Batch::lists; ++list) batch.addresses[list][i] = addresses[list];
      batch.sizes[i] = first[begin + i].numel();
      batch.first_chunk[i + 1] =
          batch.first_chunk[i] + opforge::ceil_div(batch.sizes[i], Batch::chunk_size);
    }
    OPFORGE_TRY(launch(batch, begin));
  }
  return ok;
}

// Says how many elements an access takes.
template <int Size>
struct Width {
  static constexpr int size = Size;
};

// Calls step(width, index) over a chunk: in packs of Size if its addresses allow, then singly.
template <int Size, typename Step, typename... Types>
__device__ void for_each_pack(const Chunk& chunk, const Step& step, const Types*... data) {
  const bool aligned = ((reinterpret_cast<uintptr_t>(data) % (Size * sizeof(Types)) == 0) && ...);
  const int packed = aligned ? chunk.size / Size * Size : 0, thread = threadIdx.x;
#pragma unroll 4
  for (int index = thread * Size; index < packed; index += threads * Size)
    step(Width<Size>{}, index);
#pragma unroll 1
  for (int index = packed + thread; index < chunk.size; index += threads) step(Width<1>{}, index);
}
