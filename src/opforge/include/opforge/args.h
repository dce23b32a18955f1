// The types of the fields in an operator's generated Args struct.
#pragma once

#include <opforge/abi.h>
#include <opforge/dtype.h>

namespace opforge {

// Unwinds to the ABI boundary, where it becomes a failed call.
struct WrongElementType {
  const char* tensor;
  DType actual;
  DType requested;
};

// A tensor that the kernel reads. An absent optional tensor is false, and its data is null.
class Input {
 public:
  Input(const OpforgeValue* values, int index, const char* name)
      : tensor_(values[index].kind == OPFORGE_TENSOR ? values[index].as.tensor : nullptr),
        name_(name),
        alignment_(tensor_ ? values[index].alignment : OPFORGE_MAX_ALIGNMENT),
        index_(index) {}
  // One tensor of a list.
  Input(const OpforgeTensor* tensor, int alignment, int index, const char* name)
      : tensor_(tensor), name_(name), alignment_(alignment), index_(index) {}

  explicit operator bool() const { return tensor_ != nullptr; }
  const OpforgeTensor* raw() const { return tensor_; }
  int index() const { return index_; }
  int alignment() const { return alignment_; }
  int ndim() const { return tensor_->ndim; }
  DType dtype() const { return {tensor_->dtype.code, tensor_->dtype.bits}; }

  // A negative axis counts from the end.
  int64_t size(int axis) const { return tensor_->shape[axis < 0 ? axis + ndim() : axis]; }
  int64_t stride(int axis) const { return tensor_->strides[axis < 0 ? axis + ndim() : axis]; }

  int64_t numel() const { return ndim() == 0 ? 1 : rows() * size(-1); }

  // The product of every size but the last.
  int64_t rows() const {
    int64_t product = 1;
    for (int axis = 0; axis + 1 < ndim(); ++axis) product *= size(axis);
    return product;
  }

  // Elements from one row to the next when the tensor is read as [rows(), size(-1)], or -1 if its
  // rows are not dense and evenly spaced.
  int64_t row_stride() const {
    if (ndim() == 0) return 1;
    if (numel() == 0) return size(-1);
    if (size(-1) > 1 && stride(-1) != 1) return -1;
    int64_t step = size(-1), rows_inside = 1;
    for (int axis = ndim() - 2; axis >= 0; --axis) {
      if (size(axis) == 1) continue;
      if (rows_inside == 1) step = stride(axis);
      if (stride(axis) != step * rows_inside) return -1;
      rows_inside *= size(axis);
    }
    return step;
  }

  bool contiguous() const { return ndim() == 0 || row_stride() == size(-1); }

  // Whether it is contiguous in some order of its axes, as a channels-last tensor is.
  bool dense() const {
    const int64_t count = numel();
    for (int64_t covered = 1; covered < count;) {
      int axis = 0;
      while (axis < ndim() && (size(axis) == 1 || stride(axis) != covered)) ++axis;
      if (axis == ndim()) return false;
      covered *= size(axis);
    }
    return true;
  }

  // Whether both have one shape, and each element at the same offset.
  bool same_layout(const Input& other) const {
    if (ndim() != other.ndim()) return false;
    const bool empty = numel() == 0;
    for (int axis = 0; axis < ndim(); ++axis) {
      if (size(axis) != other.size(axis)) return false;
      if (!empty && size(axis) > 1 && stride(axis) != other.stride(axis)) return false;
    }
    return true;
  }

  const void* address() const {
    return tensor_ ? static_cast<const char*>(tensor_->data) + tensor_->byte_offset : nullptr;
  }

  template <typename T>
  const T* data() const {
    if (tensor_ && dtype() != dtype_of<T>) throw WrongElementType{name_, dtype(), dtype_of<T>};
    return static_cast<const T*>(address());
  }

 private:
  const OpforgeTensor* tensor_;
  const char* name_;
  int alignment_;
  int index_;
};

// An output, or an argument that the contract declares as overwritten.
class Output : public Input {
 public:
  using Input::Input;

  void* address() const { return const_cast<void*>(Input::address()); }

  template <typename T>
  T* data() const {
    return const_cast<T*>(Input::data<T>());
  }
};

// A list of Input or Output tensors, which have one dtype. An absent list is false and empty.
template <typename Tensor>
class Tensors {
 public:
  Tensors(const OpforgeValue* values, int index, const char* name)
      : value_(values[index]), name_(name), index_(index) {}

  explicit operator bool() const { return value_.kind == OPFORGE_TENSORS; }
  int index() const { return index_; }
  int64_t size() const { return *this ? value_.length : 0; }
  // The least among the tensors, each of which reports the same.
  int alignment() const { return size() ? value_.alignment : OPFORGE_MAX_ALIGNMENT; }
  Tensor operator[](int64_t item) const {
    return Tensor(value_.as.tensors + item, value_.alignment, index_, name_);
  }

  struct Iterator {
    const Tensors* list;
    int64_t item;

    Tensor operator*() const { return (*list)[item]; }
    void operator++() { ++item; }
    bool operator!=(const Iterator& other) const { return item != other.item; }
  };
  Iterator begin() const { return {this, 0}; }
  Iterator end() const { return {this, size()}; }

 private:
  OpforgeValue value_;
  const char* name_;
  int index_;
};

using Inputs = Tensors<Input>;
using Outputs = Tensors<Output>;

class Text {
 public:
  explicit Text(const OpforgeValue& value)
      : text_(value.kind == OPFORGE_STRING ? value.as.text : ""),
        size_(value.kind == OPFORGE_STRING ? value.length : 0) {}

  const char* c_str() const { return text_; }
  int64_t size() const { return size_; }
  bool operator==(const char* other) const {
    return static_cast<int64_t>(__builtin_strlen(other)) == size_ &&
           __builtin_memcmp(text_, other, size_) == 0;
  }
  bool operator!=(const char* other) const { return !(*this == other); }

 private:
  const char* text_;
  int64_t size_;
};

class Ints {
 public:
  explicit Ints(const OpforgeValue& value)
      : data_(value.kind == OPFORGE_INTS ? value.as.integers : nullptr),
        size_(value.kind == OPFORGE_INTS ? value.length : 0) {}

  int64_t size() const { return size_; }
  int64_t operator[](int64_t index) const { return data_[index]; }
  const int64_t* begin() const { return data_; }
  const int64_t* end() const { return data_ + size_; }

 private:
  const int64_t* data_;
  int64_t size_;
};

class Floats {
 public:
  explicit Floats(const OpforgeValue& value)
      : data_(value.kind == OPFORGE_FLOATS ? value.as.reals : nullptr),
        size_(value.kind == OPFORGE_FLOATS ? value.length : 0) {}

  int64_t size() const { return size_; }
  double operator[](int64_t index) const { return data_[index]; }
  const double* begin() const { return data_; }
  const double* end() const { return data_ + size_; }

 private:
  const double* data_;
  int64_t size_;
};

// A scalar, string or list that may be None. <optional> would triple a small kernel's build time.
template <typename T>
struct Optional {
  bool present;
  T value;

  explicit operator bool() const { return present; }
  const T& operator*() const { return value; }
  T value_or(T other) const { return present ? value : other; }
  template <typename Other>
  bool operator==(const Other& other) const {
    return present && value == other;
  }
};

}  // namespace opforge
