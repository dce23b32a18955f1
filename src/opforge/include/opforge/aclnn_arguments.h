// Converts a kernel's arguments to what an aclnn operator's parameters ask for. See aclnn.h.
#pragma once

#include <acl/acl.h>
#include <aclnn/acl_meta.h>
#include <opforge/aclnn_view.h>

#include <array>
#include <deque>
#include <iterator>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

namespace opforge::aclnn {

// A tensor whose format is not the usual one for its number of axes.
struct Formatted {
  Input tensor;
  aclFormat format;
};

// For a parameter that is a list of tensors.
template <typename... Tensors>
std::array<Input, sizeof...(Tensors)> list(const Tensors&... tensors) {
  return {tensors...};
}

inline aclDataType data_type(DType dtype) {
  const int bits = dtype.bits;
  switch (dtype.code) {
    case OPFORGE_CODE_INT:
      return bits == 8 ? ACL_INT8 : bits == 16 ? ACL_INT16 : bits == 32 ? ACL_INT32 : ACL_INT64;
    case OPFORGE_CODE_UINT:
      return bits == 8 ? ACL_UINT8 : bits == 16 ? ACL_UINT16 : bits == 32 ? ACL_UINT32 : ACL_UINT64;
    case OPFORGE_CODE_FLOAT:
      return bits == 16 ? ACL_FLOAT16 : bits == 32 ? ACL_FLOAT : ACL_DOUBLE;
    case OPFORGE_CODE_BFLOAT:
      return ACL_BF16;
    case OPFORGE_CODE_COMPLEX:
      return bits == 64 ? ACL_COMPLEX64 : ACL_COMPLEX128;
    case OPFORGE_CODE_BOOL:
      return ACL_BOOL;
    // By number, because older headers do not name them.
    case OPFORGE_CODE_FLOAT8_E5M2:
      return static_cast<aclDataType>(35);
    case OPFORGE_CODE_FLOAT8_E4M3FN:
      return static_cast<aclDataType>(36);
  }
  return ACL_DT_UNDEFINED;
}

namespace detail {

template <typename T>
inline constexpr bool is_optional = false;
template <typename T>
inline constexpr bool is_optional<Optional<T>> = true;

inline aclFormat usual_format(size_t axes) {
  return axes == 3   ? ACL_FORMAT_NCL
         : axes == 4 ? ACL_FORMAT_NCHW
         : axes == 5 ? ACL_FORMAT_NCDHW
                     : ACL_FORMAT_ND;
}

inline std::string text(const Text& value) { return {value.c_str(), size_t(value.size())}; }
inline std::string text(const std::string& value) { return value; }

// Makes CANN's objects, and keeps them for as long as an executor may look at them.
class Arguments {
 public:
  // The first tensor whose address CANN cannot take.
  const std::optional<Input>& misaligned() const { return misaligned_; }

  template <typename Parameter, typename Value>
  Parameter convert(const Value& value) {
    using Object = std::remove_const_t<std::remove_pointer_t<Parameter>>;
    if constexpr (std::is_null_pointer_v<Value>) {
      return nullptr;
    } else if constexpr (is_optional<Value>) {
      static_assert(std::is_pointer_v<Parameter>, "this parameter cannot be absent: use value_or");
      return value ? convert<Parameter>(*value) : nullptr;
    } else if constexpr (std::is_same_v<Object, aclTensor>) {
      aclTensor* present = tensor(value);
      return present ? keep(present, aclDestroyTensor) : nullptr;
    } else if constexpr (std::is_same_v<Object, aclTensorList>) {
      return tensor_list(value);
    } else if constexpr (std::is_same_v<Object, aclScalar>) {
      return keep(scalar(value), aclDestroyScalar);
    } else if constexpr (std::is_same_v<Object, aclIntArray>) {
      return keep(array(value, aclCreateIntArray), aclDestroyIntArray);
    } else if constexpr (std::is_same_v<Object, aclFloatArray>) {
      return keep(array(value, aclCreateFloatArray), aclDestroyFloatArray);
    } else if constexpr (std::is_same_v<Object, aclBoolArray>) {
      return keep(array(value, aclCreateBoolArray), aclDestroyBoolArray);
    } else if constexpr (std::is_same_v<Object, aclScalarList>) {
      std::vector<Owned<aclScalar>> scalars;
      for (const auto item : value) scalars.emplace_back(made(scalar(item)), aclDestroyScalar);
      return adopt(scalars, aclCreateScalarList, aclDestroyScalarList);
    } else if constexpr (std::is_pointer_v<Parameter> && std::is_same_v<Object, char>) {
      return texts_.emplace_back(text(value)).data();
    } else if constexpr (std::is_same_v<Value, DType>) {
      return data_type(value);
    } else {
      static_assert(std::is_scalar_v<Value>, "this parameter takes a plain number");
      return static_cast<Parameter>(value);
    }
  }

 private:
  template <typename T>
  using Destroy = aclnnStatus (*)(const T*);
  template <typename T>
  using Owned = std::unique_ptr<T, Destroy<T>>;

  template <typename T>
  static T* made(T* object) {
    if (object) return object;
    const char* message = aclGetRecentErrMsg();
    throw std::runtime_error("CANN cannot convert an argument: " + text(message ? message : ""));
  }

  template <typename T>
  T* keep(T* object, Destroy<T> destroy) {
    kept_.push_back(std::shared_ptr<T>(made(object), destroy));
    return object;
  }

  // A list destroys its items along with itself.
  template <typename T, typename List>
  List* adopt(std::vector<Owned<T>>& items, List* (*create)(const T* const*, uint64_t),
              Destroy<List> destroy) {
    std::vector<const T*> pointers;
    for (const auto& item : items) pointers.push_back(item.get());
    List* list = made(create(pointers.data(), pointers.size()));
    for (auto& item : items) (void)item.release();
    return keep(list, destroy);
  }

  aclTensor* tensor(const Input& given) { return given ? tensor(View(given)) : nullptr; }
  aclTensor* tensor(const View& view) { return tensor(view, usual_format(view.shape.size())); }
  aclTensor* tensor(const Formatted& given) {
    return given.tensor ? tensor(View(given.tensor), given.format) : nullptr;
  }

  aclTensor* tensor(const View& view, aclFormat format) {
    if (!misaligned_ && view.argument && view.argument->alignment() < alignment) {
      misaligned_ = view.argument;
    }
    // The storage is described as one axis, just long enough to hold the view.
    int64_t storage = 1;
    for (size_t axis = 0; axis < view.shape.size(); ++axis) {
      storage += (view.shape[axis] - 1) * view.strides[axis];
    }
    if (view.numel() == 0) storage = 0;
    return made(aclCreateTensor(view.shape.data(), view.shape.size(), data_type(view.dtype),
                                view.strides.data(), 0, format, &storage, 1, view.address));
  }

  template <typename Tensors>
  aclTensorList* tensor_list(const Tensors& given) {
    std::vector<Owned<aclTensor>> items;
    for (const auto& item : given) {
      if (aclTensor* present = tensor(item)) items.emplace_back(present, aclDestroyTensor);
    }
    return items.empty() ? nullptr : adopt(items, aclCreateTensorList, aclDestroyTensorList);
  }

  template <typename Value>
  static aclScalar* scalar(Value value) {
    return aclCreateScalar(&value, data_type(dtype_of<Value>));
  }

  template <typename Values, typename Array, typename Item>
  static Array* array(const Values& values, Array* (*create)(const Item*, uint64_t)) {
    const auto items = std::make_unique<Item[]>(std::size(values));
    size_t count = 0;
    for (const auto value : values) items[count++] = static_cast<Item>(value);
    return create(items.get(), count);
  }

  std::vector<std::shared_ptr<void>> kept_;
  std::deque<std::string> texts_;
  std::optional<Input> misaligned_;
};

}  // namespace detail
}  // namespace opforge::aclnn
