// What the multi-tensor kernels share. They walk each tensor's memory from end to end.
#pragma once

#include "op.h"

// Asks for copies unless every tensor is dense, and laid out as its partners in the other lists
// are.
template <typename First, typename... Others>
Status require_flat(Plan& plan, const First& first, const Others&... others) {
  Status status = ok;
  for (int64_t i = 0; i < first.size(); ++i) {
    if (first[i].dense() && (first[i].same_layout(others[i]) && ...)) continue;
    const auto straighten = [&](const Input& tensor) {
      if (!tensor.contiguous()) status = plan.copy(tensor);
    };
    straighten(first[i]);
    (straighten(others[i]), ...);
  }
  return status;
}
