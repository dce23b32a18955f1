#include "../lists_cpu.h"
#include "step.h"

constexpr int64_t block_size = 1024;

template <typename Vec, typename T, typename Moment>
OPFORGE_INLINE inline void update_block(int64_t size, const Rates rates, float scale, T* params,
                                        const T* grads, Moment* means, Moment* squares) {
  const auto advance_moments = [=](auto at) OPFORGE_INLINE {
    const Vec grad = at.load(grads) * Vec(scale);
    const Vec mean = at.load(means).fma(Vec(rates.keep_mean), grad * Vec(rates.add_mean));
    const Vec square =
        at.load(squares).fma(Vec(rates.keep_square), grad * Vec(rates.add_square) * grad);
    at.store(means, mean);
    at.store(squares, square);
    return mean / square.sqrt().fma(Vec(rates.unbias_root), Vec(rates.eps));
  };
  const auto move = [=](auto at, const Vec& change) OPFORGE_INLINE {
    at.store(params, change.fma(Vec(-rates.step_size), at.load(params) * Vec(rates.decay)));
  };
  // Rounding to 16 bits makes one loop too long a chain for its iterations to overlap, so two are
  // 12% faster on an EPYC with AVX2. float32 waits for memory, and there two are 20% slower.
  if constexpr (sizeof(Moment) == sizeof(float)) {
    simd::for_each<Vec>(size, [=](auto at) OPFORGE_INLINE { move(at, advance_moments(at)); });
  } else {
    alignas(64) float block[block_size];
    float* changes = block;
    simd::for_each<Vec>(size,
                        [=](auto at) OPFORGE_INLINE { at.store(changes, advance_moments(at)); });
    simd::for_each<Vec>(size, [=](auto at) OPFORGE_INLINE { move(at, at.load(changes)); });
  }
}

template <typename T, typename Moment>
Status update(const Args& args, const Context& context, const Rates& rates) {
  const float scale = args.grad_scale ? *args.grad_scale.data<float>() : 1.0f;
  for_each_chunk(context, args.params, [&](auto isa, const Chunk& chunk) OPFORGE_INLINE {
    const int64_t i = chunk.tensor, end = chunk.start + chunk.size;
    for (int64_t start = chunk.start; start < end; start += block_size) {
      update_block<typename decltype(isa)::Vec>(
          opforge::clamp(end - start, 0, block_size), rates, scale,
          args.params[i].data<T>() + start, args.grads[i].data<T>() + start,
          args.exp_avgs[i].data<Moment>() + start, args.exp_avg_sqs[i].data<Moment>() + start);
    }
  });
  return ok;
}

OPFORGE_KERNEL(AdamW, float, half, bfloat16)
