// The CPU kernel of the backward passes of swiglu and geglu. With Again, it also writes the
// forward result.
#pragma once

#include "gate_cpu.h"

template <typename T, typename Gate, bool Again = false>
struct Backward {
  static constexpr bool strided = true;

  Status plan(const Args& args, Plan& plan) {
    return require_rows(plan, args.dy, args.gate, args.up);
  }

  Status launch(const Args& args, const Context& context) const {
    const auto dys = rows_of<T>(args.dy), gates = rows_of<T>(args.gate), ups = rows_of<T>(args.up);
    const auto grad_gates = rows_of<T>(args.grad_gate), grad_ups = rows_of<T>(args.grad_up);
    const auto outs = rows_of<T>(result_of<Again>(args));
    Gate::choose(args, [&](auto activation) {
      using Activation = decltype(activation);
      const auto span = [=](auto isa, int64_t row, int64_t column, int64_t count) OPFORGE_INLINE {
        using Vec = typename decltype(isa)::Vec;
        const T *dy = dys.at(row, column), *gate = gates.at(row, column), *up = ups.at(row, column);
        T *grad_gate = grad_gates.at(row, column), *grad_up = grad_ups.at(row, column);
        T* out = outs.at(row, column);
        simd::for_each<Vec>(count, [=](auto at) OPFORGE_INLINE {
          const Vec x = at.load(gate), grad = at.load(dy), factor = at.load(up);
          const Opening<Vec> opening = Activation::at(x);
          at.store(grad_gate, grad * opening.slope(x) * factor);
          at.store(grad_up, grad * opening.value(x));
          if constexpr (Again) at.store(out, opening.value(x).rounded(T{}) * factor);
        });
      };
      for_each_span(context, args.gate, span);
    });
    return ok;
  }
};
