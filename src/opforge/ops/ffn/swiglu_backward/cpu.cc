#include "../swiglu_cpu.h"

template <typename T>
struct SwigluBackward {
  static constexpr bool strided = true;

  Status plan(const Args& args, Plan& plan) {
    return require_rows(plan, args.dy, args.gate, args.up);
  }

  Status launch(const Args& args, const Context& context) const {
    const auto dys = rows_of<T>(args.dy), gates = rows_of<T>(args.gate), ups = rows_of<T>(args.up);
    const auto grad_gates = rows_of<T>(args.grad_gate), grad_ups = rows_of<T>(args.grad_up);
    const auto span = [=](auto isa, int64_t row, int64_t column, int64_t count) OPFORGE_INLINE {
      using Vec = typename decltype(isa)::Vec;
      const T *dy = dys.at(row, column), *gate = gates.at(row, column), *up = ups.at(row, column);
      T *grad_gate = grad_gates.at(row, column), *grad_up = grad_ups.at(row, column);
      simd::for_each<Vec>(count, [=](auto at) OPFORGE_INLINE {
        const Vec x = at.load(gate), open = sigmoid(x), passed = at.load(dy) * open;
        at.store(grad_gate, passed * at.load(up) * x.fma(Vec(1.0f) - open, Vec(1.0f)));
        at.store(grad_up, passed * x);
      });
    };
    for_each_span(context, args.gate, span);
    return ok;
  }
};

OPFORGE_KERNEL(SwigluBackward, float, half, bfloat16)
