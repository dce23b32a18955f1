#include "../swiglu_gpu.h"

template <typename T, int Size>
__global__ __launch_bounds__(threads) void differentiate(Extent extent, Rows<T> dys, Rows<T> gates,
                                                         Rows<T> ups, T* grad_gate, T* grad_up) {
  const int64_t pack = own_pack(), index = pack * Size;
  if (pack >= extent.packs) return;
  const unsigned row = extent.row_of(pack);
  const auto dy = dys.template load<Size>(index, row);
  const auto gate = gates.template load<Size>(index, row), up = ups.template load<Size>(index, row);
  gpu::Pack<T, Size> for_gate, for_up;
#pragma unroll
  for (int i = 0; i < Size; ++i) {
    const float x = gate[i], open = sigmoid(x), passed = dy[i] * open;
    for_gate[i] = passed * up[i] * fmaf(x, 1.0f - open, 1.0f);
    for_up[i] = passed * x;
  }
  gpu::store(grad_gate + index, for_gate);
  gpu::store(grad_up + index, for_up);
}

template <typename T>
struct SwigluBackward : Layout<T> {
  Status plan(const Args& args, Plan& plan) {
    return this->arrange(plan, {&args.dy, &args.gate, &args.up});
  }

  Status launch(const Args& args, const Context& context) const {
    const auto kernel = this->packed ? differentiate<T, gpu::widest<T>> : differentiate<T, 1>;
    return gpu::launch(context, kernel, this->blocks(), threads, this->extent, Rows<T>(args.dy),
                       Rows<T>(args.gate), Rows<T>(args.up), args.grad_gate.data<T>(),
                       args.grad_up.data<T>());
  }
};

OPFORGE_KERNEL(SwigluBackward, float, half, bfloat16)
