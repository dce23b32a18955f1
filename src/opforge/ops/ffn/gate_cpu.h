// What the CPU kernels of the gates and their backward passes share.
#pragma once

#include <initializer_list>

#include "activations_cpu.h"
#include "op.h"

// Rows may be spaced apart, as the halves of one packed projection are.
template <typename... Inputs>
Status require_rows(Plan& plan, const Inputs&... tensors) {
  for (const Input* tensor : {&tensors...}) {
    if (tensor->row_stride() < 0) return plan.copy(*tensor);
  }
  return ok;
}

// Calls span(isa, row, column, count) over a tensor's elements. Threads split long rows too.
template <typename Span>
void for_each_span(const Context& context, const Input& tensor, const Span& span) {
  constexpr int64_t piece = 4096;
  const int64_t width = tensor.ndim() ? tensor.size(-1) : 1;
  const int64_t pieces = opforge::ceil_div(width, piece);
  const auto body = [&](auto isa, int64_t begin, int64_t end) OPFORGE_INLINE {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t column = item % pieces * piece;
      span(isa, item / pieces, column, opforge::clamp(width - column, 0, piece));
    }
  };
  const int64_t grain = simd::grain_for(2 * opforge::clamp(width, 0, piece));
  simd::parallel_for(context, tensor.rows() * pieces, grain, body);
}

template <typename T>
struct Rows {
  T* data;
  int64_t stride;

  T* at(int64_t row, int64_t column) const { return data + row * stride + column; }
};

template <typename T>
Rows<const T> rows_of(const Input& tensor) {
  return {tensor.data<T>(), tensor.row_stride()};
}

template <typename T>
Rows<T> rows_of(const opforge::Output& tensor) {
  return {tensor.data<T>(), tensor.row_stride()};
}
