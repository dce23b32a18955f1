// The CPU kernel of swiglu and geglu.
#pragma once

#include "gate_cpu.h"

template <typename T, typename Gate>
struct Forward {
  static constexpr bool strided = true;

  Status plan(const Args& args, Plan& plan) { return require_rows(plan, args.gate, args.up); }

  Status launch(const Args& args, const Context& context) const {
    const auto gates = rows_of<T>(args.gate), ups = rows_of<T>(args.up);
    const auto outs = rows_of<T>(args.out);
    Gate::choose(args, [&](auto activation) {
      using Activation = decltype(activation);
      const auto span = [=](auto isa, int64_t row, int64_t column, int64_t count) OPFORGE_INLINE {
        using Vec = typename decltype(isa)::Vec;
        const T *gate = gates.at(row, column), *up = ups.at(row, column);
        T* out = outs.at(row, column);
        simd::for_each<Vec>(count, [=](auto at) OPFORGE_INLINE {
          const Vec x = at.load(gate);
          at.store(out, Activation::at(x).value(x).rounded(T{}) * at.load(up));
        });
      };
      for_each_span(context, args.gate, span);
    });
    return ok;
  }
};
