#include "../../hopper/launch.h"
#include "../gate_gpu.h"

using product::Eight, product::Matrix, product::Place;

template <typename T>
struct Differentiate {
  static constexpr bool paired = false, whole_warps = false;
  struct Fetched {
    Eight<T> gate, up;
  };
  const T *gates, *ups;
  T *grad_gate, *grad_up, *out;

  __device__ Fetched fetch(Place place) const {
    return {product::stream_in(gates + place.index), product::stream_in(ups + place.index)};
  }

  __device__ void apply(const Eight<T>* products, const Fetched& fetched, Place place) const {
    const auto found =
        gradients<Silu>(products->unpack(), fetched.gate.unpack(), fetched.up.unpack());
    product::stream_out(grad_gate + place.index, found.gate);
    product::stream_out(grad_up + place.index, found.up);
    product::stream_out(out + place.index, found.result);
  }
};

template <typename T>
struct SwigluLinearBackward {
  Status plan(const Args& args, Plan& plan) {
    return product::prepare(plan, Matrix::rows_of(args.dy), Matrix::columns_of(args.weight),
                            {&args.dy, &args.weight, &args.gate, &args.up});
  }

  Status launch(const Args& args, const Context& context) const {
    product::Launch<T, product::Problem<Differentiate<T>, true, false>> launch(context);
    OPFORGE_TRY(launch.start());
    launch.add_result({args.gate.data<T>(), args.up.data<T>(), args.grad_gate.data<T>(),
                       args.grad_up.data<T>(), args.out.data<T>()},
                      args.dy.rows(), args.out.size(-1));
    OPFORGE_TRY(launch.add_term(Matrix::rows_of(args.dy), {Matrix::columns_of(args.weight)}));
    return launch.run();
  }
};

OPFORGE_KERNEL(SwigluLinearBackward, half, bfloat16)
