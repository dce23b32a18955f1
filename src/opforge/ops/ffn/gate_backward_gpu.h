// The GPU kernel of the backward passes of swiglu and geglu. With Again, it also writes the
// forward result, which costs one more store.
#pragma once

#include "gate_gpu.h"

template <typename T, typename Activation, int Size, bool Again>
__global__ __launch_bounds__(threads) void differentiate(Extent extent, Rows<T> dys, Rows<T> gates,
                                                         Rows<T> ups, T* grad_gate, T* grad_up,
                                                         T* out) {
  const int64_t pack = own_pack(), index = pack * Size;
  if (pack >= extent.packs) return;
  const unsigned row = extent.row_of(pack);
  const auto dy = dys.template load<Size>(index, row);
  const auto gate = gates.template load<Size>(index, row), up = ups.template load<Size>(index, row);
  const auto found = gradients<Activation>(dy, gate, up);
  gpu::store(grad_gate + index, found.gate);
  gpu::store(grad_up + index, found.up);
  if constexpr (Again) gpu::store(out + index, found.result);
}

template <typename T, typename Gate, bool Again = false>
struct Backward : Layout<T> {
  void (*kernel)(Extent, Rows<T>, Rows<T>, Rows<T>, T*, T*, T*);

  Status plan(const Args& args, Plan& plan) {
    OPFORGE_TRY(this->arrange(plan, {&args.dy, &args.gate, &args.up}));
    kernel = Gate::choose(args, [&](auto activation) {
      using Activation = decltype(activation);
      return this->packed ? differentiate<T, Activation, gpu::widest<T>, Again>
                          : differentiate<T, Activation, 1, Again>;
    });
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    return gpu::launch(context, kernel, this->blocks(), threads, this->extent, Rows<T>(args.dy),
                       Rows<T>(args.gate), Rows<T>(args.up), args.grad_gate.data<T>(),
                       args.grad_up.data<T>(), result_of<Again>(args).template data<T>());
  }
};
