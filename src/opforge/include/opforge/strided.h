// A tensor's address, sizes and strides as one value, which a GPU kernel can take as an argument.
#pragma once

#include <opforge/kernel.h>

#include <type_traits>

namespace opforge {

struct TooLarge : std::exception {
  const char* what() const noexcept override {
    return "a tensor has more than 16 axes, or is too large for the kernel's index type";
  }
};

// For a tensor in any layout, a broadcast one included. A GPU divides 32-bit numbers several times
// faster, so name int32_t as the Index where that is enough. A tensor that does not fit fails the
// call.
template <typename T, typename Index = int64_t>
struct Strided {
  static constexpr int most_axes = 16;

  T* data;
  int ndim;
  Index sizes[most_axes], strides[most_axes];

  // T is const for an Input. The dtype is checked, as by data<T>().
  template <typename Tensor>
  explicit Strided(const Tensor& tensor)
      : data(tensor.template data<std::remove_const_t<T>>()), ndim(tensor.ndim()) {
    if (ndim > most_axes) throw TooLarge{};
    int64_t last = 0;
    for (int axis = 0; axis < ndim; ++axis) {
      sizes[axis] = tensor.size(axis), strides[axis] = tensor.stride(axis);
      last += (tensor.size(axis) - 1) * tensor.stride(axis);
    }
    const int64_t count = tensor.numel();
    if (count && (Index(count) != count || Index(last) != last)) throw TooLarge{};
  }

  // Where the element lies that would be number `index` if the tensor were contiguous.
  OPFORGE_ANYWHERE Index offset(Index index) const {
    Index at = 0;
    for (int axis = ndim - 1; axis > 0; --axis) {
      at += index % sizes[axis] * strides[axis];
      index /= sizes[axis];
    }
    return ndim ? at + index * strides[0] : 0;
  }

  OPFORGE_ANYWHERE T& operator[](Index index) const { return data[offset(index)]; }
};

}  // namespace opforge
