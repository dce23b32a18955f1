// What the CPU and GPU kernels of rope_matrix and its backward share.
//
//   forward:  out = x * cos + (x @ matrix) * sin
//   backward: out = x * cos + (x * sin) @ matrix.T
#pragma once

#include "op.h"

constexpr int max_width = 1024;

enum class Direction { forward, backward };

template <typename T>
struct Operands {
  const T *x, *matrix, *sin, *cos;
  T* out;
  int64_t batch, heads, length;
  int width;
  int64_t batch_stride, head_stride, row_stride, sin_stride, cos_stride;
  // Output column j takes matrix[k * from_stride + j * to_stride] of input column k.
  int64_t from_stride, to_stride;

  Operands(const Args& args, const Input& input, Direction direction)
      : x(input.data<T>()),
        matrix(args.matrix.data<T>()),
        sin(args.sin.data<T>()),
        cos(args.cos.data<T>()),
        out(args.out.data<T>()),
        batch(input.size(0)),
        heads(input.size(1)),
        length(input.size(2)),
        width(input.size(3)),
        batch_stride(input.stride(0)),
        head_stride(input.stride(1)),
        row_stride(input.stride(2)),
        sin_stride(args.sin.stride(-2)),
        cos_stride(args.cos.stride(-2)),
        from_stride(args.matrix.stride(direction == Direction::forward ? 0 : 1)),
        to_stride(args.matrix.stride(direction == Direction::forward ? 1 : 0)) {}
};

// Rows may lie anywhere, as after a transpose of [B, S, H, D], but each must be dense.
inline Status require_dense_rows(const Args& args, const Input& input, Plan& plan) {
  const Input* tensors[] = {&input, &args.sin, &args.cos, &args.matrix};
  for (const Input* tensor : tensors) {
    if (tensor->numel() > 0 && tensor->size(-1) > 1 && tensor->stride(-1) != 1) {
      return plan.copy(*tensor);
    }
  }
  return ok;
}
