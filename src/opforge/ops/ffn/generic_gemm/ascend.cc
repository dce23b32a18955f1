#include <aclnnop/aclnn_add.h>
#include <aclnnop/aclnn_addmm.h>
#include <aclnnop/aclnn_gelu_v2.h>
#include <aclnnop/aclnn_mm.h>
#include <aclnnop/aclnn_mul.h>
#include <aclnnop/aclnn_relu.h>
#include <opforge/aclnn.h>

#include "op.h"

namespace aclnn = opforge::aclnn;
using aclnn::View;

constexpr int keep_dtype = 0;  // As cubeMathType: float32 is not cut to HF32.
constexpr int tanh_form = 1;

struct Gemm : aclnn::Kernel<Gemm> {
  Status plan(const Args& args, Plan& plan) {
    if (args.out.numel() == 0) return ok;
    if (args.a.numel() == 0) return plan.decline("takes no empty sum");
    if (args.trans_a && args.a.ndim() > 2) return plan.decline("takes no batch with trans_a");
    if (args.a.ndim() != 2 && args.a.row_stride() < 0) return plan.copy(args.a);
    if (reads_addend(args) && args.addend.row_stride() < 0) return plan.copy(args.addend);
    return Kernel::plan(args, plan);
  }

  static Status run(const Args& args, aclnn::Steps& steps) {
    if (args.out.numel() == 0) return ok;
    const View out = as_rows(args.out);
    const View total = args.activation ? steps.scratch(out.shape, out.dtype) : out;
    OPFORGE_TRY(multiply(args, steps, total));
    if (args.activation == "relu") return steps(OPFORGE_ACLNN(aclnnRelu, total, out));
    if (args.activation == "gelu") return steps(OPFORGE_ACLNN(aclnnGeluV2, total, tanh_form, out));
    return ok;
  }

 private:
  static bool reads_addend(const Args& args) { return args.addend && args.beta != 0; }

  static View as_rows(const opforge::Input& x) {
    return View(x).as_strided({x.rows(), x.size(-1)}, {x.row_stride(), 1});
  }

  static Status multiply(const Args& args, aclnn::Steps& steps, const View& total) {
    View a = args.a.ndim() == 2 ? View(args.a) : as_rows(args.a), b = args.b;
    if (args.trans_a) a = a.transpose(0, 1);
    if (args.trans_b) b = b.transpose(0, 1);
    const auto add_product_to = [&](const View& start, double beta) {
      return steps(OPFORGE_ACLNN(aclnnAddmm, start, a, b, beta, args.alpha, total, keep_dtype));
    };
    if (reads_addend(args)) {
      OPFORGE_TRY(add_product_to(as_rows(args.addend), args.beta));
      return args.bias ? steps(OPFORGE_ACLNN(aclnnInplaceAdd, total, args.bias, 1.0)) : ok;
    }
    if (args.bias) return add_product_to(args.bias, 1.0);
    OPFORGE_TRY(steps(OPFORGE_ACLNN(aclnnMm, a, b, total, keep_dtype)));
    return args.alpha == 1 ? ok : steps(OPFORGE_ACLNN(aclnnInplaceMuls, total, args.alpha));
  }
};

OPFORGE_KERNEL(Gemm)
