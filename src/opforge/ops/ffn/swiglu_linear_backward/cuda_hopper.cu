#include "../gate_gpu.h"
#include "../product_hopper.h"

template <typename T>
struct Differentiate {
  static constexpr bool paired = false;
  struct Fetched {
    gpu::Packed<T, 8> gate, up;
  };
  const T *gates, *ups;
  T *grad_gate, *grad_up, *out;

  __device__ Fetched fetch(int64_t index) const {
    return {product::stream_in(gates + index), product::stream_in(ups + index)};
  }

  __device__ void apply(const T* products, const Fetched& fetched, int64_t index) const {
    const auto found =
        gradients<Silu>(gpu::load<8>(products), fetched.gate.unpack(), fetched.up.unpack());
    product::stream_out(grad_gate + index, found.gate);
    product::stream_out(grad_up + index, found.up);
    product::stream_out(out + index, found.result);
  }
};

template <typename T>
struct SwigluLinearBackward {
  product::Launcher<T, Differentiate<T>> launcher;

  Status plan(const Args& args, Plan& plan) {
    return launcher.plan(plan, args.dy, args.weight.size(1), {&args.weight, &args.gate, &args.up});
  }

  Status launch(const Args& args, const Context& context) const {
    return launcher.launch(context, args.dy, {&args.weight},
                           {args.gate.data<T>(), args.up.data<T>(), args.grad_gate.data<T>(),
                            args.grad_up.data<T>(), args.out.data<T>()});
  }
};

OPFORGE_KERNEL(SwigluLinearBackward, half, bfloat16)
