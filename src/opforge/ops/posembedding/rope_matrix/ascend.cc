#include <opforge/aclnn.h>

#include "op.h"

#if __has_include(<aclnnop/aclnn_rotary_position_embedding_v2.h>)
#include <aclnnop/aclnn_rotary_position_embedding_v2.h>

namespace aclnn = opforge::aclnn;

struct RopeMatrix : aclnn::Kernel<RopeMatrix> {
  Status plan(const Args& args, Plan& plan) {
    const int64_t width = args.x.size(3);
    // CANN tiles the product by 128, and does not report a width for which that fails.
    if (width % 16 || width > 128 || args.x.size(0) * args.x.size(1) >= 1000) {
      return plan.decline("takes a D up to 128 that 16 divides, and B * H below 1000");
    }
    if (!args.matrix.contiguous()) return plan.copy(args.matrix);
    return Kernel::plan(args, plan);
  }

  static Status run(const Args& args, aclnn::Steps& steps) {
    if (args.x.numel() == 0) return ok;
    const auto table = [](const opforge::Input& given) {
      return given.ndim() == 2 ? aclnn::View(given).unsqueeze(0).unsqueeze(0) : given;
    };
    const int interleaved = 1;  // With a matrix, the mode only chooses which layouts are allowed.
    return steps(OPFORGE_ACLNN(aclnnRotaryPositionEmbeddingV2, args.x, table(args.cos),
                               table(args.sin), interleaved, args.matrix, args.out));
  }
};
#else
struct RopeMatrix {
  Status plan(const Args&, Plan& plan) {
    return plan.decline("this CANN has no aclnnRotaryPositionEmbeddingV2");
  }
  Status launch(const Args&, const Context&) const { return ok; }
};
#endif

OPFORGE_KERNEL(RopeMatrix)
