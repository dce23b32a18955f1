#include <opforge/gpu.h>

#include "op.h"

namespace gpu = opforge::gpu;

// GELU's tanh form is x * gate, where gate = 1 / (1 + exp(-scaled * (1 + bend))).
template <typename Wide>
__device__ Wide gelu_slope(Wide x) {
  const Wide scaled = Wide(1.5957691216057308) * x, bend = Wide(0.044715) * x * x;
  const Wide gate = 1 / (1 + exp(-scaled * (1 + bend)));
  return gate + gate * (1 - gate) * scaled * (1 + 3 * bend);
}

template <typename T, int Size>
__global__ void differentiate(const T* dy, const T* x, T* out, bool relu, int64_t packs) {
  using Wide = decltype(T{} * 1.0f);
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < packs; i += step) {
    auto gradients = gpu::load<Size>(dy + i * Size);
    const auto points = gpu::load<Size>(x + i * Size);
#pragma unroll
    for (int j = 0; j < Size; ++j) {
      const Wide gradient = gradients[j], at = points[j];
      gradients[j] = relu ? (at <= 0 ? Wide(0) : gradient) : gradient * gelu_slope(at);
    }
    gpu::store(out + i * Size, gradients);
  }
}

template <typename T>
struct ActivationBackward {
  Status launch(const Args& args, const Context& context) const {
    constexpr int size = gpu::widest<T>;
    const bool packed = args.x.numel() % size == 0 && args.dy.alignment() >= 16 &&
                        args.x.alignment() >= 16 && args.out.alignment() >= 16;
    const int64_t packs = args.x.numel() / (packed ? size : 1);
    return gpu::launch(context, packed ? differentiate<T, size> : differentiate<T, 1>,
                       gpu::grid_for(packs, 256), 256, args.dy.data<T>(), args.x.data<T>(),
                       args.out.data<T>(), args.activation == "relu", packs);
  }
};

OPFORGE_KERNEL(ActivationBackward, float, half, bfloat16, double)
