// Shares the elements of a list of tensors evenly among the CPU's threads.
#pragma once

#include <opforge/simd.h>

#include "lists.h"

namespace simd = opforge::simd;

constexpr int64_t chunk_size = 16384;

// Some neighbouring elements of one tensor. Chunks are numbered through the whole list.
struct Chunk {
  int64_t number, tensor, start, size;
};

inline int64_t chunks_in(const Input& tensor) {
  return opforge::ceil_div(tensor.numel(), chunk_size);
}

template <typename List>
int64_t chunks_in_all(const List& list) {
  int64_t count = 0;
  for (const Input& tensor : list) count += chunks_in(tensor);
  return count;
}

// Calls body(isa, chunk) for each chunk.
template <typename List, typename Body>
void for_each_chunk(const Context& context, const List& list, const Body& body) {
  const auto share = [&](auto isa, int64_t begin, int64_t end) OPFORGE_INLINE {
    for (int64_t tensor = 0, first = 0; first < end; first += chunks_in(list[tensor++])) {
      const int64_t numel = list[tensor].numel();
      for (int64_t number = begin > first ? begin : first; number < end; ++number) {
        const int64_t start = (number - first) * chunk_size;
        if (start >= numel) break;
        body(isa, Chunk{number, tensor, start, opforge::clamp(numel - start, 0, chunk_size)});
      }
    }
  };
  simd::parallel_for(context, chunks_in_all(list), 2, share);
}
