// The routing weights of moe_unpermute, whose dtype need not be that of the rows.
#pragma once

#include <opforge/kernel.h>

class Weights {
 public:
  explicit Weights(const opforge::Input& tensor)
      : data_(const_cast<void*>(tensor.address())),
        dtype_(tensor ? tensor.dtype() : opforge::DType{}) {}

  // Absent weights are all one.
  OPFORGE_ANYWHERE float operator[](int64_t at) const {
    float value = 1.0f;
    visit([&](auto* data) { value = data[at]; });
    return value;
  }

  OPFORGE_ANYWHERE void set(int64_t at, float value) const {
    visit([&](auto* data) { data[at] = value; });
  }

 private:
  template <typename Use>
  OPFORGE_ANYWHERE void visit(const Use& use) const {
    if (dtype_.code == OPFORGE_CODE_BFLOAT) return use(static_cast<opforge::bfloat16*>(data_));
    if (dtype_.bits == 32) return use(static_cast<float*>(data_));
    if (dtype_.bits == 16) return use(static_cast<opforge::half*>(data_));
    if (dtype_.bits == 64) return use(static_cast<double*>(data_));
  }

  void* data_;
  opforge::DType dtype_;
};
