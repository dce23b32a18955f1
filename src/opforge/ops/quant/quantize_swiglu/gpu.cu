#include <initializer_list>

#include "../tiles_gpu.h"

// The gate's value, or with Backward its two gradients.
template <typename T, bool Backward>
struct Gate {
  using Element = T;
  static constexpr int inputs = Backward ? 3 : 2, planes = Backward ? 2 : 1;
  Matrix<T> matrices[3];  // gate, up and dy

  __device__ const T* at(int input, int64_t row, int64_t column) const {
    return matrices[input].at(row, column);
  }
  __device__ static float compute(int plane, const float (&given)[inputs]) {
    const float gate = given[0], up = given[1];
    const float open = __fdividef(1.0f, 1.0f + __expf(-gate));
    if constexpr (Backward) {
      return plane == 0 ? given[2] * fmaf(gate, open * (1.0f - open), open) * up
                        : given[2] * (gate * open);
    } else {
      return gate * open * up;
    }
  }
};

template <typename T>
struct QuantizeSwiglu {
  static constexpr bool strided = true;
  Tiles<Gate<T, false>> forward;
  Tiles<Gate<T, true>> backward;

  Status plan(const Args& args, Plan& plan) {
    bool whole = true;
    for (const Input* tensor : {&args.gate, &args.up, &args.dy}) {
      if (*tensor && tensor->row_stride() < 0) return plan.copy(*tensor);
      whole &= has_whole_runs(*tensor);
    }
    const int64_t rows = args.gate.size(0), columns = args.gate.size(1);
    return args.dy ? backward.plan(plan, rows, columns, whole)
                   : forward.plan(plan, rows, columns, whole);
  }

  Status launch(const Args& args, const Context& context) const {
    const Matrix<T> gate(args.gate), up(args.up), dy(args.dy);
    const auto start = [&](const auto& tiles) {
      return tiles.launch(context, {{gate, up, dy}}, format_of(args.dtype), args.codes.address(),
                          args.transposed.address(), args.scale.data<float>(), args.headroom);
    };
    return args.dy ? start(backward) : start(forward);
  }
};

OPFORGE_KERNEL(QuantizeSwiglu, float, half, bfloat16)
