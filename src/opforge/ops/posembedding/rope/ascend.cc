#include <aclnnop/aclnn_rotary_position_embedding.h>
#include <opforge/aclnn.h>

#include "op.h"

namespace aclnn = opforge::aclnn;
using aclnn::View;

// The limits are those that CANN documents for the 910B. It does not refuse all that break them.
constexpr int64_t width_limit = 896, count_limit = 1000;

// One of q and k with its tables, as [B, S, heads, D] if the output is contiguous that way, and
// otherwise as [B, heads, S, D]. CANN writes only contiguous outputs.
struct Rotation {
  View x, cos, sin, out;
  bool heads_first = false;

  Rotation(const Args& args, const opforge::Input& given, const opforge::Output& result)
      : x(given), cos(table(args.cos)), sin(table(args.sin)), out(result) {
    if (args.unsqueeze_dim == 1) x = x.transpose(1, 2), out = out.transpose(1, 2);
    if (!out.contiguous()) {
      for (View* view : {&x, &cos, &sin, &out}) *view = view->transpose(1, 2);
      heads_first = true;
    }
  }

  const char* why_not(bool interleaved) const {
    const int64_t batch = x.shape[0], width = x.shape[3];
    const int64_t heads = x.shape[heads_first ? 1 : 2], length = x.shape[heads_first ? 2 : 1];
    if (!out.contiguous()) return "writes only [B, S, heads, D] or [B, heads, S, D]";
    if (width >= width_limit) return "takes heads of fewer than 896 columns";
    if (interleaved) {
      if (cos.shape[0] > 1) return "takes one table for the whole batch if interleaved";
      return batch * heads < count_limit ? nullptr : "takes fewer than 1000 heads if interleaved";
    }
    if (batch >= count_limit || heads >= count_limit) return "takes B and heads below 1000";
    const bool whole_blocks = width / 2 * x.dtype.bits / 8 % aclnn::alignment == 0;
    const bool fits = !heads_first || (whole_blocks ? batch * heads <= 8 * length : width >= 80);
    return fits ? nullptr : "takes this shape only as [B, S, heads, D]";
  }

 private:
  static View table(const opforge::Input& given) {
    return (given.ndim() == 2 ? View(given).unsqueeze(0) : View(given)).unsqueeze(2);
  }
};

struct Rope : aclnn::Kernel<Rope> {
  Status plan(const Args& args, Plan& plan) {
    if (args.cos.size(-1) != args.q.size(-1)) return plan.decline("rotates only whole heads");
    return Kernel::plan(args, plan);
  }

  static Status run(const Args& args, aclnn::Steps& steps) {
    for (const Rotation& each : {Rotation(args, args.q, args.q_out), {args, args.k, args.k_out}}) {
      if (each.x.numel() == 0) continue;
      if (const char* reason = steps.plan() ? each.why_not(args.interleaved) : nullptr) {
        return steps.plan()->decline("aclnnRotaryPositionEmbedding %s", reason);
      }
      const int mode = args.interleaved;
      OPFORGE_TRY(steps(
          OPFORGE_ACLNN(aclnnRotaryPositionEmbedding, each.x, each.cos, each.sin, mode, each.out)));
    }
    return ok;
  }
};

OPFORGE_KERNEL(Rope)
