#include <aclnnop/aclnn_mul.h>
#include <aclnnop/aclnn_silu.h>
#include <aclnnop/aclnn_swi_glu.h>
#include <opforge/aclnn.h>

#include "op.h"

namespace aclnn = opforge::aclnn;

// aclnnSwiGlu takes only the two halves of one packed tensor. Other arguments take two operators.
struct Swiglu : aclnn::Kernel<Swiglu> {
  Status plan(const Args& args, Plan& plan) {
    if (args.gate.row_stride() < 0) return plan.copy(args.gate);
    if (args.up.row_stride() < 0) return plan.copy(args.up);
    return Kernel::plan(args, plan);
  }

  static Status run(const Args& args, aclnn::Steps& steps) {
    if (args.out.numel() == 0) return ok;
    const int64_t rows = args.out.rows(), width = args.out.numel() / rows;
    const auto as_rows = [&](const opforge::Input& x) {
      return aclnn::View(x).as_strided({rows, width}, {x.row_stride(), 1});
    };
    const aclnn::View gate = as_rows(args.gate), up = as_rows(args.up), out = as_rows(args.out);

    // Only the addresses show whether the halves are neighbours, so plan provides for both cases.
    if (rows == 1 || (gate.strides[0] == 2 * width && up.strides[0] == 2 * width)) {
      const auto packed = OPFORGE_ACLNN(aclnnSwiGlu, gate.reshape({rows, 2 * width}), -1, out);
      if (steps.plan()) {
        OPFORGE_TRY(steps(packed));
      } else if (up.address == static_cast<char*>(gate.address) + width * gate.dtype.bits / 8) {
        return steps(packed);
      }
    }
    OPFORGE_TRY(steps(OPFORGE_ACLNN(aclnnSilu, gate, out)));
    return steps(OPFORGE_ACLNN(aclnnInplaceMul, out, up));
  }
};

OPFORGE_KERNEL(Swiglu)
