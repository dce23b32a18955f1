// Index tensors for kernels.
#pragma once

#include <opforge/kernel.h>

// Contiguous int32 or int64 values. Choosing at run time halves the kernels to compile.
class Indices {
 public:
  explicit Indices(const opforge::Input& tensor)
      : data_(tensor.address()), wide_(tensor.dtype().bits == 64) {}

  OPFORGE_ANYWHERE int64_t operator[](int64_t at) const {
    return wide_ ? static_cast<const int64_t*>(data_)[at] : static_cast<const int32_t*>(data_)[at];
  }

  // The value if it is in [0, count), else `other`.
  OPFORGE_ANYWHERE int64_t within(int64_t at, int64_t count, int64_t other) const {
    const int64_t value = (*this)[at];
    return value >= 0 && value < count ? value : other;
  }

 private:
  const void* data_;
  bool wide_;
};

// For the CPU: fails unless the elements from `begin` up to `end` are in [0, count).
inline opforge::Status check_range(const opforge::Phase& phase, const char* name,
                                   const opforge::Input& tensor, int64_t count, int64_t begin = 0,
                                   int64_t end = INT64_MAX) {
  const Indices indices(tensor);
  end = opforge::clamp(end, 0, tensor.numel());
  for (int64_t at = begin; at < end; ++at) {
    if (indices.within(at, count, -1) >= 0) continue;
    return phase.fail("%s is out of range: element %lld is %lld, and must be from 0 to %lld", name,
                      static_cast<long long>(at), static_cast<long long>(indices[at]),
                      static_cast<long long>(count - 1));
  }
  return opforge::ok;
}
