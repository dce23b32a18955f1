// An expert and its logit as one integer that is larger for a better choice, between 0 and ~0.
#pragma once

#include <opforge/dtype.h>

using Rank = unsigned long long;

// As in torch.sort, NaN is above every number and the two zeros are equal.
OPFORGE_ANYWHERE Rank rank_of(float logit, uint32_t expert) {
  const uint32_t bits = opforge::bit_cast<uint32_t>(logit + 0.0f);
  const uint32_t ordered = logit != logit ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
  return Rank{ordered} << 32 | (INT32_MAX - expert);
}

OPFORGE_ANYWHERE uint32_t expert_of(Rank rank) { return INT32_MAX - static_cast<uint32_t>(rank); }

OPFORGE_ANYWHERE float logit_of(Rank rank) {
  const uint32_t ordered = rank >> 32;
  return opforge::bit_cast<float>(ordered >> 31 ? ordered ^ 1u << 31 : ~ordered);
}

// The better of two ranks, counting the second only if it is below the last one taken.
OPFORGE_ANYWHERE Rank better(Rank best, Rank other, Rank taken) {
  return other < taken && other > best ? other : best;
}
