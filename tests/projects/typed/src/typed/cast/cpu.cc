#include "op.h"

template <typename T>
struct Cast {
  void (*convert)(const Args&);

  Status plan(const Args& args, Plan& plan) {
    return opforge::dispatch<float, half, bfloat16, float8_e4m3fn, float8_e5m2>(
        plan, args.dtype, [&](auto to) {
          convert = [](const Args& args) {
            const T* x = args.x.data<T>();
            auto* out = args.out.data<decltype(to)>();
            for (int64_t i = 0, count = args.x.numel(); i < count; ++i) out[i] = float{x[i]};
          };
          return ok;
        });
  }

  Status launch(const Args& args, const Context&) const { return convert(args), ok; }
};

OPFORGE_KERNEL(Cast, float, half, bfloat16, float8_e4m3fn, float8_e5m2)
