// The arguments of the norms as their kernels see them. Each operator's Args has only some of the
// fields named here, so whatever names one is a template over Args.
#pragma once

#include "op.h"

enum class Norm { rms, added_rms, layer };

// layer_norm finds a row's mean as its first element plus the mean distance from that, which is
// exact for a constant row. Rounding the mean to float32 still shifts a float32 row whose mean is
// far larger than its spread, so another pass finds what was lost.
template <typename T>
constexpr bool refines_mean = sizeof(T) == sizeof(float);

template <typename T>
struct Rows {
  const T* data = nullptr;
  int64_t stride = 0;

  Rows() = default;
  explicit Rows(const Input& tensor) : data(tensor.data<T>()), stride(tensor.row_stride()) {}
  OPFORGE_ANYWHERE const T* operator[](int64_t row) const { return data + row * stride; }
};

// What a kernel has no use for stays null, and so does an absent weight or bias.
template <typename T, Norm Kind>
struct ForwardOperands {
  Rows<T> x, residual;
  const T *weight, *bias = nullptr;
  T *out, *summed = nullptr;
  int64_t rows, hidden;
  float eps, offset = 0.0f;
  bool round_first = false;

  template <typename Arguments>
  explicit ForwardOperands(const Arguments& args)
      : x(args.x),
        weight(args.weight.template data<T>()),
        out(args.out.template data<T>()),
        rows(args.x.rows()),
        hidden(args.x.size(-1)),
        eps(args.eps) {
    if constexpr (Kind == Norm::layer) {
      bias = args.bias.template data<T>();
    } else {
      offset = args.offset, round_first = args.round_first;
    }
    if constexpr (Kind == Norm::added_rms) {
      residual = Rows<T>(args.residual), summed = args.summed.template data<T>();
    }
  }

  template <typename Arguments, typename Visit>
  static Status each_input(const Arguments& args, const Visit& visit) {
    if constexpr (Kind == Norm::layer) OPFORGE_TRY(visit(args.bias));
    if constexpr (Kind == Norm::added_rms) OPFORGE_TRY(visit(args.residual));
    OPFORGE_TRY(visit(args.weight));
    return visit(args.x);
  }
};

template <typename T, Norm Kind>
struct BackwardOperands {
  // How many gradients are sums over the rows: the weight's, and layer_norm's bias's.
  static constexpr int vectors = Kind == Norm::layer ? 2 : 1;

  Rows<T> dy, dx, x;
  const T* weight;
  T *grad_x, *grad_weight, *grad_bias = nullptr;
  int64_t rows, hidden;
  float eps, offset = 0.0f;

  template <typename Arguments>
  explicit BackwardOperands(const Arguments& args)
      : dy(args.dy),
        x(args.x),
        weight(args.weight.template data<T>()),
        grad_x(args.grad_x.template data<T>()),
        grad_weight(args.grad_weight.template data<T>()),
        rows(args.x.rows()),
        hidden(args.x.size(-1)),
        eps(args.eps) {
    if constexpr (Kind == Norm::layer) {
      grad_bias = args.grad_bias.template data<T>();
    } else {
      offset = args.offset;
    }
    if constexpr (Kind == Norm::added_rms) dx = Rows<T>(args.dx);
  }

  template <typename Arguments, typename Visit>
  static Status each_input(const Arguments& args, const Visit& visit) {
    if constexpr (Kind == Norm::added_rms) OPFORGE_TRY(visit(args.dx));
    OPFORGE_TRY(visit(args.dy));
    OPFORGE_TRY(visit(args.weight));
    return visit(args.x);
  }
};

template <typename Operands>
Status require_rows(const Args& args, Plan& plan) {
  return Operands::each_input(args, [&](const Input& tensor) {
    return tensor && tensor.row_stride() < 0 ? plan.copy(tensor) : ok;
  });
}
