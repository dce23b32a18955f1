#include "../../hopper/launch.h"
#include "../gate_gpu.h"

using product::Eight, product::Matrix, product::Place;

template <typename T>
struct Activate {
  static constexpr bool paired = true, whole_warps = false;
  struct Fetched {};
  T *out, *gates, *ups;

  __device__ Fetched fetch(Place) const { return {}; }

  __device__ void apply(const Eight<T>* products, const Fetched&, Place place) const {
    const auto gate = products[0].unpack(), up = products[1].unpack();
    product::stream_out(gates + place.index, gate);
    product::stream_out(ups + place.index, up);
    product::stream_out(out + place.index, gated<Silu>(gate, up));
  }
};

template <typename T>
struct LinearSwiglu {
  Status plan(const Args& args, Plan& plan) {
    return product::prepare(plan, Matrix::rows_of(args.x), Matrix::rows_of(args.gate_weight),
                            {&args.x, &args.gate_weight, &args.up_weight});
  }

  Status launch(const Args& args, const Context& context) const {
    product::Launch<T, product::Problem<Activate<T>, true, true>> launch(context);
    OPFORGE_TRY(launch.start());
    launch.add_result({args.out.data<T>(), args.gate.data<T>(), args.up.data<T>()}, args.x.rows(),
                      args.out.size(-1));
    const auto weights = {Matrix::rows_of(args.gate_weight), Matrix::rows_of(args.up_weight)};
    OPFORGE_TRY(launch.add_term(Matrix::rows_of(args.x), weights));
    return launch.run();
  }
};

OPFORGE_KERNEL(LinearSwiglu, half, bfloat16)
