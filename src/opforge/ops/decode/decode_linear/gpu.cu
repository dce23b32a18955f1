#include "../linear_gpu.h"

template <typename T>
struct DecodeLinear {
  Multiplier<T, false> multiplier;

  Status plan(const Args& args, Plan& plan) {
    return multiplier.plan(args, plan, {args.weight, args.weight2, args.weight3});
  }

  Status launch(const Args& args, const Context& context) const {
    Product<T, false> p{};
    p.weight = args.weight.address();
    p.weight2 = args.weight2.address();
    p.weight3 = args.weight3.address();
    p.start2 = args.weight.size(0);
    p.start3 = p.start2 + (args.weight2 ? args.weight2.size(0) : 0);
    p.residual = args.residual.data<T>();
    return multiplier.launch(args, context, p);
  }
};

OPFORGE_KERNEL(DecodeLinear, float, half, bfloat16)
