#include "../lists_gpu.h"

// Two packs a thread are 5% faster than one in bfloat16 on an H100, and four gain no more.
template <typename T>
using Tensors = Batch<1, threads * gpu::widest<T> * 2>;

template <typename T>
__global__ __launch_bounds__(threads) void multiply(const Tensors<T> tensors, const float* scale,
                                                    float* found_inf) {
  const Chunk chunk = tensors.own_chunk();
  T* x = tensors.template data<T>(0, chunk);
  const float factor = *scale;
  float probe = 0.0f;  // Zero times a result is NaN unless that is finite.
  const auto step = [&](auto width, int index) {
    constexpr int size = decltype(width)::size;
    auto pack = gpu::load<size>(x + index);
#pragma unroll
    for (int i = 0; i < size; ++i) {
      pack[i] = pack[i] * factor;
      probe += pack[i] * 0.0f;
    }
    gpu::store(x + index, pack);
  };
  for_each_pack<gpu::widest<T>>(chunk, step, x);
  if (found_inf && probe != probe) *found_inf = 1.0f;
}

template <typename T>
struct Scale {
  static constexpr bool strided = true;

  Status plan(const Args& args, Plan& plan) { return require_flat(plan, args.tensors); }

  Status launch(const Args& args, const Context& context) const {
    const auto launch = [&](const Tensors<T>& tensors, int64_t) {
      return gpu::launch(context, multiply<T>, tensors.chunks(), threads, tensors,
                         args.scale.data<float>(), args.found_inf.data<float>());
    };
    return for_each_batch<Tensors<T>>(launch, args.tensors);
  }
};

OPFORGE_KERNEL(Scale, float, half, bfloat16)
