#include "../gate_gpu.h"
#include "../product_hopper.h"

template <typename T>
struct Activate {
  static constexpr bool paired = true;
  struct Fetched {};
  T *out, *gates, *ups;

  __device__ Fetched fetch(int64_t) const { return {}; }

  __device__ void apply(const T* products, const Fetched&, int64_t index) const {
    const auto gate = gpu::load<8>(products);
    const auto up = gpu::load<8>(products + product::tile_columns / 2);
    product::stream_out(gates + index, gate);
    product::stream_out(ups + index, up);
    product::stream_out(out + index, gated<Silu>(gate, up));
  }
};

template <typename T>
struct LinearSwiglu {
  product::Launcher<T, Activate<T>> launcher;

  Status plan(const Args& args, Plan& plan) {
    return launcher.plan(plan, args.x, args.gate_weight.size(0),
                         {&args.gate_weight, &args.up_weight});
  }

  Status launch(const Args& args, const Context& context) const {
    return launcher.launch(context, args.x, {&args.gate_weight, &args.up_weight},
                           {args.out.data<T>(), args.gate.data<T>(), args.up.data<T>()});
  }
};

OPFORGE_KERNEL(LinearSwiglu, half, bfloat16)
