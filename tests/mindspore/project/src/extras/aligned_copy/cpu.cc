#include <string.h>

#include "op.h"

struct AlignedCopy {
  static constexpr bool strided = true;

  Status plan(const Args& args, Plan& plan) {
    if (args.x.alignment() < 64) return plan.copy(args.x);
    return args.out.alignment() < 64 ? plan.decline("needs an aligned output") : ok;
  }

  Status launch(const Args& args, const Context& context) const {
    if ((uintptr_t(args.x.address()) | uintptr_t(args.out.address())) % 64) {
      return context.fail("it was promised alignment");
    }
    memcpy(args.out.address(), args.x.address(), args.x.numel() * sizeof(float));
    return ok;
  }
};

OPFORGE_KERNEL(AlignedCopy)
