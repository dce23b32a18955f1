#include "../lists_gpu.h"
#include "step.h"

// A thread takes one pack of each list, of 16 bytes for the moments. Two or four packs were 1% to
// 2% slower on an H100.
template <typename Moment>
using State = Batch<4, threads * gpu::widest<Moment>>;

template <typename T, typename Moment>
__global__ __launch_bounds__(threads) void update_chunk(const State<Moment> state,
                                                        const Rates rates,
                                                        const float* grad_scale) {
  const Chunk chunk = state.own_chunk();
  T* params = state.template data<T>(0, chunk);
  const T* grads = state.template data<T>(1, chunk);
  Moment* means = state.template data<Moment>(2, chunk);
  Moment* squares = state.template data<Moment>(3, chunk);
  const float scale = grad_scale ? *grad_scale : 1.0f;

  const auto step = [&](auto width, int index) {
    constexpr int size = decltype(width)::size;
    auto param_pack = gpu::load<size>(params + index);
    const auto grad_pack = gpu::load<size>(grads + index);
    auto mean_pack = gpu::load<size>(means + index), square_pack = gpu::load<size>(squares + index);
#pragma unroll
    for (int i = 0; i < size; ++i) {
      const float grad = grad_pack[i] * scale;
      const float mean = mean_pack[i] * rates.keep_mean + grad * rates.add_mean;
      const float square = square_pack[i] * rates.keep_square + grad * rates.add_square * grad;
      const float change = mean / (sqrtf(square) * rates.unbias_root + rates.eps);
      param_pack[i] = param_pack[i] * rates.decay - rates.step_size * change;
      mean_pack[i] = mean, square_pack[i] = square;
    }
    gpu::store(params + index, param_pack);
    gpu::store(means + index, mean_pack);
    gpu::store(squares + index, square_pack);
  };
  for_each_pack<gpu::widest<Moment>>(chunk, step, params, grads, means, squares);
}

template <typename T, typename Moment>
Status update(const Args& args, const Context& context, const Rates& rates) {
  const auto launch = [&](const State<Moment>& state, int64_t) {
    return gpu::launch(context, update_chunk<T, Moment>, state.chunks(), threads, state, rates,
                       args.grad_scale.data<float>());
  };
  return for_each_batch<State<Moment>>(launch, args.params, args.grads, args.exp_avgs,
                                       args.exp_avg_sqs);
}

OPFORGE_KERNEL(AdamW, float, half, bfloat16)
