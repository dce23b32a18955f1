// The values of one call, as a front end hands them to the engine.
#pragma once

#include <opforge/abi.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <string>

namespace engine {

// A byte for each parameter: its OPFORGE_* kind and these flags. runtime/kernel.py writes them.
using Kinds = std::string;
constexpr int kind_mask = 0x0F, optional_flag = 0x10, launch_only_flag = 0x20, written_flag = 0x40;

// What a host's allocations must have.
constexpr int fresh_alignment = 64;

// A vector of plain values that stays off the heap while it is short.
template <typename T, size_t Inline = 16>
class Small {
 public:
  Small() {}
  Small(const Small&) = delete;

  size_t size() const { return size_; }
  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  T& operator[](size_t index) const { return data_[index]; }
  void push_back(const T& item) { *extend(1) = item; }

  // Adds uninitialised items, and gives the first.
  T* extend(size_t count) {
    if (size_ + count > capacity_) {
      std::unique_ptr<T[]> larger(new T[capacity_ = 2 * (size_ + count)]);
      std::copy(begin(), end(), larger.get());
      data_ = (heap_ = std::move(larger)).get();
    }
    size_ += count;
    return end() - count;
  }

 private:
  T inline_[Inline];
  std::unique_ptr<T[]> heap_;
  T* data_ = inline_;
  size_t size_ = 0, capacity_ = Inline;
};

inline int alignment_of(const void* address, int most = OPFORGE_MAX_ALIGNMENT) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(address) | most;
  return bits & -bits;
}

inline int64_t tensors_in(const OpforgeValue& value) {
  return value.kind == OPFORGE_TENSORS ? value.length : value.kind == OPFORGE_TENSOR;
}

// A value that holds tensors says only how many. They are in `tensors`, lists and all, in order.
// Everything is borrowed for the length of the call.
struct Arguments {
  int count = 0;
  OpforgeValue values[OPFORGE_MAX_ARGUMENTS];
  Small<OpforgeTensor> tensors;  // Each has its strides, and no byte offset.
  Small<void*> handles;          // The front end's own name for each.

  OpforgeValue& add(int32_t kind) { return values[count++] = OpforgeValue{kind, 0, 0, {}}; }

  // For the value that was added last.
  void add_tensor(const OpforgeTensor& tensor, void* handle = nullptr) {
    if (values[count - 1].kind == OPFORGE_TENSORS) ++values[count - 1].length;
    tensors.push_back(tensor);
    handles.push_back(handle);
  }
};

inline void dense_strides(const int64_t* shape, int ndim, int64_t* strides) {
  int64_t step = 1;
  for (int axis = ndim - 1; axis >= 0; --axis) {
    strides[axis] = step;
    step *= std::max<int64_t>(shape[axis], 1);
  }
}

inline int64_t elements(const int64_t* shape, int ndim) {
  int64_t product = 1;
  for (int axis = 0; axis < ndim; ++axis) product *= shape[axis];
  return product;
}

}  // namespace engine
