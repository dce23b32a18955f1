#include "op.h"

// Fails on a negative count only after writing, so that a second attempt would show.
struct Step {
  Status launch(const Args& args, const Context& context) const {
    for (int64_t i = 0; i < args.weight.numel(); ++i) {
      args.weight.data<float>()[i] -= args.change.data<float>()[i] / args.count;
    }
    return args.count > 0 ? ok : context.fail("count is %d", static_cast<int>(args.count));
  }
};

OPFORGE_KERNEL(Step)
