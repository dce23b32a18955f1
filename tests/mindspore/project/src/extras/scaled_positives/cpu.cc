#include "op.h"

struct ScaledPositives {
  Status launch(const Args& args, const Context&) const {
    int64_t kept = 0;
    for (int64_t i = 0; i < args.x.numel(); ++i) {
      const float value = args.x.data<float>()[i];
      if (value > 0) args.out.data<float>()[kept++] = 2 * value;
      args.ranks.data<float>()[i] = kept;
    }
    *args.out_size.data<int64_t>() = kept + args.surplus;
    return ok;
  }
};

OPFORGE_KERNEL(ScaledPositives)
