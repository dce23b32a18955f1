// The GPU kernel of swiglu and geglu.
#pragma once

#include "gate_gpu.h"

template <typename T, typename Activation, int Size>
__global__ __launch_bounds__(threads) void activate(Extent extent, Rows<T> gates, Rows<T> ups,
                                                    T* out) {
  const int64_t pack = own_pack(), index = pack * Size;
  if (pack >= extent.packs) return;
  const unsigned row = extent.row_of(pack);
  const auto gate = gates.template load<Size>(index, row), up = ups.template load<Size>(index, row);
  gpu::store(out + index, gated<Activation>(gate, up));
}

template <typename T, typename Gate>
struct Forward : Layout<T> {
  void (*kernel)(Extent, Rows<T>, Rows<T>, T*);

  Status plan(const Args& args, Plan& plan) {
    OPFORGE_TRY(this->arrange(plan, {&args.gate, &args.up}));
    kernel = Gate::choose(args, [&](auto activation) {
      using Activation = decltype(activation);
      return this->packed ? activate<T, Activation, gpu::widest<T>> : activate<T, Activation, 1>;
    });
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    return gpu::launch(context, kernel, this->blocks(), threads, this->extent, Rows<T>(args.gate),
                       Rows<T>(args.up), args.out.data<T>());
  }
};
