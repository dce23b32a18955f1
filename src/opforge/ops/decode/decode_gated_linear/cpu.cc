#include "../../ffn/activations_cpu.h"
#include "../linear_cpu.h"

template <typename Activation>
void activate(const float* gates, float* ups, int64_t count) {
  simd::run([=](auto isa) OPFORGE_INLINE {
    simd::for_each<typename decltype(isa)::Vec>(count, [=](auto at) OPFORGE_INLINE {
      const auto gate = at.load(gates);
      at.store(ups, Activation::at(gate).value(gate) * at.load(ups));
    });
  });
}

template <typename T>
struct DecodeGatedLinear {
  static constexpr bool strided = true;

  Status plan(const Args& args, Plan& plan) {
    OPFORGE_TRY(require_dense(plan, {args.gate_weight, args.up_weight}));
    return Products<T>::plan(args, plan);
  }

  Status launch(const Args& args, const Context& context) const {
    const Products<T> products(args, context);
    const int64_t height = args.out.size(1);
    const auto activation = args.activation == "silu"   ? activate<Silu>
                            : args.activation == "gelu" ? activate<GeluErf>
                                                        : activate<GeluTanh>;

    products.for_each_block(height, 2, [&](const Block& block) {
      alignas(cache_line) Block::Sums gates, ups;
      products.multiply(block, args.gate_weight, 0, gates);
      products.multiply(block, args.up_weight, 0, ups);
      for (int64_t index = 0; index < block.rows; ++index) {
        products.finish(block, block.column, gates[index]);
        products.finish(block, height + block.column, ups[index]);
        activation(gates[index], ups[index], block.columns);
        narrow(ups[index], block.columns,
               args.out.data<T>() + (block.row + index) * height + block.column);
      }
    });
    return ok;
  }
};

OPFORGE_KERNEL(DecodeGatedLinear, float, half, bfloat16)
