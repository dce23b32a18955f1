// Chooses and launches a kernel for decode_linear or decode_gated_linear.
#pragma once

#include <initializer_list>

#include "op.h"
#include "product_fma_gpu.h"
#ifdef __NVCC__
#include "product_mma_gpu.h"
#endif

template <typename T, bool Gated>
class Multiplier {
 public:
  Status plan(const Args& args, Plan& plan, std::initializer_list<Input> weights) {
    constexpr int64_t limit = int64_t{1} << 29;
    if (args.x.size(0) > limit || args.x.size(1) > limit || args.out.numel() > limit) {
      return plan.decline("takes up to 2^29 columns and results");
    }
    packed_ = gpu::packable(args.x) && gpu::packable(args.norm_weight);
    for (const Input& weight : weights) packed_ = packed_ && gpu::packable(weight);
#ifdef __NVCC__
    if constexpr (sizeof(T) == 2) {
      const float offset = args.offset;
      tensor_cores_ = packed_ && args.x.size(1) > 0 && float{T(offset)} == offset &&
                      mma_product::available<T, Gated>();
    }
#endif
    return gpu::check(plan, gpu::processor_count(&processors_, plan.device_index()));
  }

  // Fills in what both operators have. The caller has set the weights and the rest.
  Status launch(const Args& args, const Context& context, Product<T, Gated> p) const {
    if (args.out.numel() == 0) return ok;
    p.x = args.x.data<T>();
    p.bias = args.bias.data<T>();
    p.scales = args.scales.data<float>();
    p.norm_weight = args.norm_weight.data<T>();
    p.norm = Norm::of(args);
    p.out = args.out.address();
    p.wide_out = args.out.dtype() == opforge::dtype_of<float>;
    p.rows = args.x.size(0), p.width = args.x.size(1), p.outputs = args.out.size(1);
    return args.scales ? launch_for<int8_t>(context, p) : launch_for<T>(context, p);
  }

 private:
  template <typename W>
  Status launch_for(const Context& context, const Product<T, Gated>& p) const {
#ifdef __NVCC__
    if constexpr (sizeof(T) == 2) {
      if (tensor_cores_) return mma_product::launch<T, W>(context, p, processors_);
    }
#endif
    return fma_product::launch<T, W>(context, p, packed_);
  }

  bool packed_ = false, tensor_cores_ = false;
  int processors_ = 0;
};
