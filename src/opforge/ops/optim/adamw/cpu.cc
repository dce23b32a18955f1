#include "../lists_cpu.h"
#include "rates.h"

constexpr int64_t block_size = 1024;

// In two loops, since one would be a chain too long for the processor to overlap its iterations.
// That takes 12% less time in bfloat16 on an EPYC with AVX2.
template <typename Vec, typename T, typename Moment>
OPFORGE_INLINE inline void update_block(int64_t size, const Rates rates, float scale, T* params,
                                        const T* grads, Moment* means, Moment* squares) {
  alignas(64) float block[block_size];
  float* changes = block;
  simd::for_each<Vec>(size, [=](auto at) OPFORGE_INLINE {
    const Vec grad = at.load(grads) * Vec(scale);
    const Vec mean = at.load(means).fma(Vec(rates.keep_mean), grad * Vec(rates.add_mean));
    const Vec square =
        at.load(squares).fma(Vec(rates.keep_square), grad * Vec(rates.add_square) * grad);
    at.store(means, mean);
    at.store(squares, square);
    at.store(changes, mean / square.sqrt().fma(Vec(rates.unbias_root), Vec(rates.eps)));
  });
  simd::for_each<Vec>(size, [=](auto at) OPFORGE_INLINE {
    const Vec decayed = at.load(params) * Vec(rates.decay);
    at.store(params, at.load(changes).fma(Vec(-rates.step_size), decayed));
  });
}

template <typename T, typename Moment>
void update(const Args& args, const Context& context, const Rates& rates) {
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
}

template <typename T>
struct AdamW {
  static constexpr bool strided = true;

  Status plan(const Args& args, Plan& plan) {
    return require_flat(plan, args.params, args.grads, args.exp_avgs, args.exp_avg_sqs);
  }

  Status launch(const Args& args, const Context& context) const {
    Rates rates;
    OPFORGE_TRY(rates.read(args, context));
    return opforge::dispatch<T, float>(context, args.exp_avgs[0].dtype(), [&](auto moment) {
      update<T, decltype(moment)>(args, context, rates);
      return ok;
    });
  }
};

OPFORGE_KERNEL(AdamW, float, half, bfloat16)
