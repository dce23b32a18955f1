#include "../linear_cpu.h"

template <typename T>
struct DecodeLinear {
  static constexpr bool strided = true;

  Status plan(const Args& args, Plan& plan) {
    OPFORGE_TRY(require_dense(plan, {args.weight, args.weight2, args.weight3, args.residual}));
    return Products<T>::plan(args, plan);
  }

  Status launch(const Args& args, const Context& context) const {
    const Products<T> products(args, context);
    const int64_t total = args.out.size(1);
    const T* residual = args.residual.data<T>();
    const bool wide = args.out.dtype() == opforge::dtype_of<float>;

    products.for_each_block(total, 1, [&](const Block& block) {
      alignas(cache_line) Block::Sums sums;
      int64_t origin = 0;
      for (const Input& weight : {args.weight, args.weight2, args.weight3}) {
        if (!weight) continue;
        products.multiply(block, weight, origin, sums);
        origin += weight.size(0);
      }
      for (int64_t index = 0; index < block.rows; ++index) {
        const int64_t row = block.row + index, first = row * total + block.column;
        products.finish(block, block.column, sums[index]);
        if (residual) {
          add(sums[index], residual + row * args.residual.stride(0) + block.column, block.columns);
        }
        if (wide) {
          narrow(sums[index], block.columns, args.out.data<float>() + first);
        } else {
          narrow(sums[index], block.columns, args.out.data<T>() + first);
        }
      }
    });
    return ok;
  }
};

OPFORGE_KERNEL(DecodeLinear, float, half, bfloat16)
