#include "../linear_gpu.h"

template <typename T>
struct DecodeGatedLinear {
  Multiplier<T, true> multiplier;

  Status plan(const Args& args, Plan& plan) {
    return multiplier.plan(args, plan, {args.gate_weight, args.up_weight});
  }

  Status launch(const Args& args, const Context& context) const {
    Product<T, true> p{};
    p.weight = args.gate_weight.address();
    p.weight2 = args.up_weight.address();
    p.start2 = args.gate_weight.size(0);
    p.start3 = 2 * p.start2;
    p.activation = args.activation == "silu"   ? Activation::silu
                   : args.activation == "gelu" ? Activation::gelu
                                               : Activation::gelu_tanh;
    return multiplier.launch(args, context, p);
  }
};

OPFORGE_KERNEL(DecodeGatedLinear, float, half, bfloat16)
