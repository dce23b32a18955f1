// A tensor as it is described to CANN. See aclnn.h.
#pragma once

#include <opforge/args.h>

#include <optional>
#include <utility>
#include <vector>

namespace opforge::aclnn {

inline constexpr int alignment = 32;  // Of every address that CANN is given.

using Sizes = std::vector<int64_t>;

inline Sizes dense_strides(const Sizes& shape) {
  Sizes strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

// An argument seen with another shape, or a part of the workspace.
struct View {
  void* address;
  DType dtype;
  Sizes shape, strides;
  std::optional<Input> argument;

  View(void* address, DType dtype, const Sizes& shape)
      : address(address), dtype(dtype), shape(shape), strides(dense_strides(shape)) {}

  View(const Input& tensor)
      : address(const_cast<void*>(tensor.address())),
        dtype(tensor.dtype()),
        shape(tensor.raw()->shape, tensor.raw()->shape + tensor.ndim()),
        strides(tensor.raw()->strides, tensor.raw()->strides + tensor.ndim()),
        argument(tensor) {
    // In plan there are no addresses, and CANN sizes no copy between tensors that have the same
    // one. So each gets that of its own description, which nothing reads.
    if (!tensor.raw()->data && numel() > 0) {
      address = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(tensor.raw()) & -alignment);
    }
  }

  int64_t numel() const {
    int64_t product = 1;
    for (const int64_t size : shape) product *= size;
    return product;
  }

  bool contiguous() const {
    const Sizes dense = dense_strides(shape);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] > 1 && strides[axis] != dense[axis]) return false;
    }
    return true;
  }

  View as_strided(const Sizes& new_shape, const Sizes& new_strides) const {
    View view = *this;
    view.shape = new_shape;
    view.strides = new_strides;
    return view;
  }

  // For a contiguous tensor.
  View reshape(const Sizes& new_shape) const {
    return as_strided(new_shape, dense_strides(new_shape));
  }

  View transpose(int first, int second) const {
    View view = *this;
    std::swap(view.shape[first], view.shape[second]);
    std::swap(view.strides[first], view.strides[second]);
    return view;
  }

  View unsqueeze(int axis) const {
    View view = *this;
    const bool last = size_t(axis) == shape.size();
    view.strides.insert(view.strides.begin() + axis, last ? 1 : shape[axis] * strides[axis]);
    view.shape.insert(view.shape.begin() + axis, 1);
    return view;
  }
};

}  // namespace opforge::aclnn
