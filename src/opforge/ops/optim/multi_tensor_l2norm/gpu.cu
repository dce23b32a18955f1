#include "../lists_gpu.h"

// Each chunk's sum has its own place and there are no atomics, so every run gives the same bits.
using Tensors = Batch<1, 32768>;

constexpr int finishing_threads = 1024;

template <typename T>
__global__ __launch_bounds__(threads) void sum_squares(const Tensors tensors, float* sums) {
  const Chunk chunk = tensors.own_chunk();
  const T* x = tensors.data<T>(0, chunk);
  float sum[1] = {};
  const auto step = [&](auto width, int index) {
    constexpr int size = decltype(width)::size;
    const auto pack = gpu::load<size>(x + index);
#pragma unroll
    for (int i = 0; i < size; ++i) sum[0] += float{pack[i]} * pack[i];
  };
  for_each_pack<gpu::widest<T>>(chunk, step, x);
  gpu::row_sum(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum[0];
}

__device__ void store_root(const float* sums, int64_t count, float* norm) {
  float sum[1] = {};
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < count; i += finishing_threads) sum[0] += sums[i];
  gpu::row_sum(sum);
  if (threadIdx.x == 0) *norm = sqrtf(sum[0]);
}

__global__ __launch_bounds__(finishing_threads) void finish_each(const Tensors tensors,
                                                                 const float* sums, float* norms) {
  const unsigned first = tensors.first_chunk[blockIdx.x];
  store_root(sums + first, tensors.first_chunk[blockIdx.x + 1] - first, norms + blockIdx.x);
}

__global__ __launch_bounds__(finishing_threads) void finish_all(const float* sums, int64_t count,
                                                                float* norm) {
  store_root(sums, count, norm);
}

template <typename T>
struct L2Norm {
  static constexpr bool strided = true;
  int64_t chunks = 0;

  Status plan(const Args& args, Plan& plan) {
    for (const Input& tensor : args.tensors) {
      chunks += opforge::ceil_div(tensor.numel(), Tensors::chunk_size);
    }
    plan.set_workspace(chunks * sizeof(float));
    return require_flat(plan, args.tensors);
  }

  Status launch(const Args& args, const Context& context) const {
    float* next = context.workspace<float>();
    const auto launch = [&](const Tensors& tensors, int64_t first) {
      float* sums = next;
      next += tensors.chunks();
      OPFORGE_TRY(gpu::launch(context, sum_squares<T>, tensors.chunks(), threads, tensors, sums));
      if (!args.norms) return ok;
      return gpu::launch(context, finish_each, tensors.count, finishing_threads, tensors, sums,
                         args.norms.data<float>() + first);
    };
    OPFORGE_TRY(for_each_batch<Tensors>(launch, args.tensors));
    return gpu::launch(context, finish_all, 1, finishing_threads, context.workspace<float>(),
                       chunks, args.norm.data<float>());
  }
};

OPFORGE_KERNEL(L2Norm, float, half, bfloat16)
