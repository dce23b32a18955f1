// What the CPU and GPU kernels of rope and its backward share. For a pair of columns (a, b):
//
//   forward:  out[a] = x[a] * cos[a] - x[b] * sin[a]    out[b] = x[b] * cos[b] + x[a] * sin[b]
//   backward: out[a] = x[a] * cos[a] + x[b] * sin[b]    out[b] = x[b] * cos[b] - x[a] * sin[a]
#pragma once

#include "op.h"

enum class Direction { forward, backward };

// Dense rows, found by batch, position and head. A table has one head.
template <typename T>
struct Rows {
  T* data;
  int64_t batch_stride, position_stride, head_stride;

  OPFORGE_ANYWHERE T* at(int64_t batch, int64_t position, int64_t head = 0) const {
    return data + batch * batch_stride + position * position_stride + head * head_stride;
  }
};

template <typename T>
struct Heads {
  Rows<const T> in;
  Rows<T> out;
  int64_t count;

  Heads(const Input& x, const opforge::Output& y, int axis)
      : in{x.data<T>(), x.stride(0), x.stride(3 - axis), x.stride(axis)},
        out{y.data<T>(), y.stride(0), y.stride(3 - axis), y.stride(axis)},
        count(x.size(axis)) {}
};

template <typename T>
struct Operands {
  Heads<T> q, k;
  Rows<const T> cos, sin;
  int64_t batch, length;
  int64_t width, passed;  // Columns that rotate, and those after them, which are copied.

  explicit Operands(const Args& args)
      : q(args.q, args.q_out, args.unsqueeze_dim),
        k(args.k, args.k_out, args.unsqueeze_dim),
        cos(table(args.cos)),
        sin(table(args.sin)),
        batch(args.q.size(0)),
        length(args.q.size(3 - args.unsqueeze_dim)),
        width(args.cos.size(-1)),
        passed(args.q.size(3) - width) {}

 private:
  static Rows<const T> table(const Input& tensor) {
    const bool batched = tensor.ndim() == 3 && tensor.size(0) > 1;
    return {tensor.data<T>(), batched ? tensor.stride(0) : 0, tensor.stride(-2), 0};
  }
};

// Rows may lie anywhere, as after a transpose of [B, S, heads, D], but each must be dense.
inline Status require_dense_rows(const Args& args, Plan& plan) {
  const Input* tensors[] = {&args.q, &args.k, &args.cos, &args.sin};
  for (const Input* tensor : tensors) {
    if (tensor->numel() > 0 && tensor->stride(-1) != 1) return plan.copy(*tensor);
  }
  return ok;
}
