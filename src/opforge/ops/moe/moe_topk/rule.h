// The scalar arguments of a call.
#pragma once

#include "op.h"

struct Rule {
  int experts, k, groups, top_groups, group_size;
  float scale;
  bool normalize, sigmoid;
  bool by_score;  // Otherwise the logits are ranked, which have the order of the scores.

  Status read(const Args& args, Plan& plan) {
    if (args.logits.size(-1) > 1 << 30) return plan.decline("has too many experts");
    if (args.bias && args.bias.dtype() != opforge::dtype_of<float>) {
      return plan.decline("takes only a float32 bias");
    }
    const bool excludes = args.top_groups < args.groups;
    experts = args.logits.size(-1), k = args.k;
    groups = excludes ? args.groups : 1, top_groups = excludes ? args.top_groups : 1;
    group_size = experts / groups;
    scale = args.scale, normalize = args.normalize, sigmoid = args.scoring == "sigmoid";
    by_score = args.bias || excludes;
    return ok;
  }

  OPFORGE_ANYWHERE bool needs_softmax() const { return !sigmoid && (by_score || !normalize); }
};
