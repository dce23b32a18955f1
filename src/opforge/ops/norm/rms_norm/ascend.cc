#include <aclnnop/aclnn_rms_norm.h>
#include <opforge/aclnn.h>

#include "op.h"

namespace aclnn = opforge::aclnn;

// CANN scales in float32 and rounds once, whatever round_first says.
struct RmsNorm : aclnn::Kernel<RmsNorm> {
  Status plan(const Args& args, Plan& plan) {
    if (args.offset != 0) return plan.decline("aclnnRmsNorm has no offset");
    if (args.x.row_stride() < 0) return plan.copy(args.x);
    return Kernel::plan(args, plan);
  }

  static Status run(const Args& args, aclnn::Steps& steps) {
    if (args.x.numel() == 0) return ok;
    const aclnn::Sizes shape{args.x.rows(), args.x.size(-1)};
    const auto x = aclnn::View(args.x).as_strided(shape, {args.x.row_stride(), 1});
    const auto out = aclnn::View(args.out).reshape(shape);
    const auto inverse_rms = steps.scratch({shape[0], 1}, opforge::dtype_of<float>);
    return steps(OPFORGE_ACLNN(aclnnRmsNorm, x, args.weight, args.eps, out, inverse_rms));
  }
};

OPFORGE_KERNEL(RmsNorm)
