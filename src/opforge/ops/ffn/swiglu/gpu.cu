#include "../swiglu_gpu.h"

template <typename T, int Size>
__global__ __launch_bounds__(threads) void activate(Extent extent, Rows<T> gates, Rows<T> ups,
                                                    T* out) {
  const int64_t pack = own_pack(), index = pack * Size;
  if (pack >= extent.packs) return;
  const unsigned row = extent.row_of(pack);
  const auto gate = gates.template load<Size>(index, row), up = ups.template load<Size>(index, row);
  gpu::Pack<T, Size> result;
#pragma unroll
  for (int i = 0; i < Size; ++i) result[i] = T(gate[i] * sigmoid(gate[i])) * up[i];
  gpu::store(out + index, result);
}

template <typename T>
struct Swiglu : Layout<T> {
  Status plan(const Args& args, Plan& plan) { return this->arrange(plan, {&args.gate, &args.up}); }

  Status launch(const Args& args, const Context& context) const {
    const auto kernel = this->packed ? activate<T, gpu::widest<T>> : activate<T, 1>;
    return gpu::launch(context, kernel, this->blocks(), threads, this->extent, Rows<T>(args.gate),
                       Rows<T>(args.up), args.out.data<T>());
  }
};

OPFORGE_KERNEL(Swiglu, float, half, bfloat16)
