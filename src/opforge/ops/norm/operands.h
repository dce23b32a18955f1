// The arguments of the norms as their kernels see them. The plain norms' Args lack the fields that
// only Added reads, so whatever names one is a template over Args.
#pragma once

#include <initializer_list>

#include "op.h"

template <typename T>
struct Rows {
  const T* data;
  int64_t stride;

  explicit Rows(const Input& tensor) : data(tensor.data<T>()), stride(tensor.row_stride()) {}
  OPFORGE_ANYWHERE const T* operator[](int64_t row) const { return data + row * stride; }
};

inline Status require_rows(Plan& plan, std::initializer_list<const Input*> tensors) {
  for (const Input* tensor : tensors) {
    if (tensor->row_stride() < 0) return plan.copy(*tensor);
  }
  return ok;
}

// Without Added, these three give another tensor of the same shape, which the kernel leaves alone.
template <bool Added, typename Arguments>
const Input& residual_of(const Arguments& args) {
  if constexpr (Added)
    return args.residual;
  else
    return args.x;
}

template <bool Added, typename Arguments>
const opforge::Output& summed_of(const Arguments& args) {
  if constexpr (Added)
    return args.summed;
  else
    return args.out;
}

template <bool Added, typename Arguments>
const Input& dx_of(const Arguments& args) {
  if constexpr (Added)
    return args.dx;
  else
    return args.dy;
}

template <typename T, bool Added>
struct ForwardOperands {
  Rows<T> x, residual;
  const T* weight;
  T *out, *summed;
  int64_t rows, hidden;
  float eps;

  template <typename Arguments>
  explicit ForwardOperands(const Arguments& args)
      : x(args.x),
        residual(residual_of<Added>(args)),
        weight(args.weight.template data<T>()),
        out(args.out.template data<T>()),
        summed(summed_of<Added>(args).template data<T>()),
        rows(args.x.rows()),
        hidden(args.x.size(-1)),
        eps(args.eps) {}
};

template <typename T, bool Added>
struct BackwardOperands {
  Rows<T> dy, dx, x;
  const T* weight;
  T* grad_x;
  int64_t rows, hidden;
  float eps;

  template <typename Arguments>
  explicit BackwardOperands(const Arguments& args)
      : dy(args.dy),
        dx(dx_of<Added>(args)),
        x(args.x),
        weight(args.weight.template data<T>()),
        grad_x(args.grad_x.template data<T>()),
        rows(args.x.rows()),
        hidden(args.x.size(-1)),
        eps(args.eps) {}
};
