// A stand-in for CANN's nnopbase: its objects, and the protocol that it holds callers to.
#pragma once

#include <aclnn/acl_meta.h>
#include <opforge/dtype.h>

#include <atomic>
#include <cstdlib>
#include <functional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

namespace {

constexpr aclnnStatus invalid_parameter = 161002, inner_error = 561000, no_tiling = 561002;

std::atomic<int> live_objects, live_executors, executors_made;
thread_local std::string message, shown_message, report, ran;

template <std::atomic<int>& count>
struct Counted {
  Counted() { ++count; }
  Counted(const Counted&) { ++count; }
  ~Counted() { --count; }
};

aclnnStatus fail(aclnnStatus status, const std::string& text) {
  message += text;
  return status;
}

// STAND_IN_FAILS names the function that is to fail.
bool told_to_fail(const std::string& function) {
  const char* setting = getenv("STAND_IN_FAILS");
  return setting && setting == function && fail(inner_error, "EZ9999: 100% broken " + function);
}

template <typename T>
aclnnStatus destroy(const T* object) {
  delete object;
  return 0;
}

struct Numbers : Counted<live_objects> {
  std::vector<double> values;
};

template <typename Array, typename T>
Array* numbers(const T* values, uint64_t count) {
  auto* array = new Array;
  array->values.assign(values, values + count);
  return array;
}

template <typename T>
struct List : Counted<live_objects> {
  std::vector<const T*> items;
  List(const T* const* first, uint64_t count) : items(first, first + count) {}
  ~List() {
    for (const T* item : items) delete item;
  }
};

std::ostream& operator<<(std::ostream& out, const Numbers* numbers) {
  if (!numbers) return out << "none ";
  out << "[";
  for (const double& value : numbers->values)
    out << (&value == &numbers->values[0] ? "" : ",") << value;
  return out << "] ";
}

}  // namespace

struct aclScalar : Numbers {};
struct aclIntArray : Numbers {};
struct aclFloatArray : Numbers {};
struct aclBoolArray : Numbers {};

using Sizes = std::vector<int64_t>;

struct aclTensor : Counted<live_objects> {
  Sizes shape, strides;
  int64_t offset, storage = 1, count = 1;
  aclDataType dtype;
  aclFormat format;
  void* data;
  bool dense = false;

  int64_t place(int64_t index) const {
    if (dense) return offset + index;
    int64_t place = offset;
    for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) {
      place += index % shape[axis] * strides[axis];
    }
    return place;
  }

  bool contiguous() const {
    int64_t dense = 1;
    for (size_t axis = shape.size(); axis-- > 0; dense *= shape[axis]) {
      if (shape[axis] > 1 && strides[axis] != dense) return false;
    }
    return true;
  }

  // The same elements, broadcast to a larger shape.
  aclTensor expand(const Sizes& larger) const {
    aclTensor view = *this;
    view.shape.insert(view.shape.begin(), larger.size() - shape.size(), 1);
    view.strides.insert(view.strides.begin(), larger.size() - shape.size(), 0);
    for (size_t axis = 0; axis < larger.size(); ++axis) {
      if (view.shape[axis] == 1) view.strides[axis] = 0;
    }
    view.shape = larger;
    view.dense = false;
    return view;
  }

  template <typename Visit>
  auto element(int64_t index, const Visit& visit) const {
    if (dtype == ACL_FLOAT16) return visit(static_cast<opforge::half*>(data)[place(index)]);
    if (dtype == ACL_BF16) return visit(static_cast<opforge::bfloat16*>(data)[place(index)]);
    return visit(static_cast<float*>(data)[place(index)]);
  }
  double operator[](int64_t index) const {
    return element(index, [](auto& it) { return float(it); });
  }
  void set(int64_t index, float value) const {
    element(index, [&](auto& it) { it = std::decay_t<decltype(it)>(value); });
  }
};

struct aclTensorList : List<aclTensor> {
  using List::List;
};
struct aclScalarList : List<aclScalar> {
  using List::List;
};

// Computes each element of `out`, by way of the workspace.
struct aclOpExecutor : Counted<live_executors> {
  const char* name;
  aclTensor out;
  std::function<double(int64_t)> element;
};

namespace {

aclnnStatus prepare(const char* name, const std::vector<const aclTensor*>& inputs,
                    const aclTensor* out, std::function<double(int64_t)> element, uint64_t* bytes,
                    aclOpExecutor** executor) {
  if (told_to_fail("GetWorkspaceSize")) return inner_error;
  if (out->dtype != ACL_FLOAT && out->dtype != ACL_FLOAT16 && out->dtype != ACL_BF16) {
    return fail(invalid_parameter, "EZ1001: no support for dtype " + std::to_string(out->dtype));
  }
  for (const aclTensor* tensor : inputs) {
    if (tensor->dtype != out->dtype) return fail(invalid_parameter, "the dtypes differ");
    if (tensor->count > 0 && tensor->place(tensor->count - 1) >= tensor->storage) {
      return fail(inner_error, "a view is larger than its storage");
    }
  }
  // CANN computes into a tensor that has no address yet, and copies that to the output. It leaves
  // the copy out, and its workspace too, if the output has the same address.
  *bytes = (out->data ? out->count * sizeof(float) : 0) + told_to_fail("Growth");
  *executor = new aclOpExecutor{{}, name, *out, element};
  ++executors_made;
  return 0;
}

aclnnStatus run(void* workspace, uint64_t bytes, aclOpExecutor* executor) {
  const int64_t count = executor->out.count;
  aclnnStatus status = told_to_fail("Run") ? inner_error : 0;
  if (bytes < count * sizeof(float)) status = fail(inner_error, "the workspace is too small");
  float* results = static_cast<float*>(workspace);
  for (int64_t i = 0; i < count && status == 0; ++i) results[i] = executor->element(i);
  for (int64_t i = 0; i < count && status == 0; ++i) executor->out.set(i, results[i]);
  ran += std::string(executor->name) + " ";
  delete executor;
  return status;
}

}  // namespace

extern "C" {

int stand_in_live_objects() { return live_objects; }
int stand_in_live_executors() { return live_executors; }
int stand_in_executors_made() { return executors_made; }
const char* stand_in_report() { return report.c_str(); }

const char* stand_in_ran() {  // Since this was last asked.
  shown_message = std::exchange(ran, "");
  return shown_message.c_str();
}

aclError aclrtGetLastError(aclrtLastErrLevel) {
  return getenv("STAND_IN_LAUNCH_FAILS") ? 507015 : 0;
}

const char* aclGetRecentErrMsg() {
  shown_message.clear();
  shown_message.swap(message);
  return shown_message.empty() ? nullptr : shown_message.c_str();
}

aclTensor* aclCreateTensor(const int64_t* shape, uint64_t axes, aclDataType dtype,
                           const int64_t* strides, int64_t offset, aclFormat format,
                           const int64_t* storage_shape, uint64_t storage_axes, void* data) {
  if (reinterpret_cast<uintptr_t>(data) % 32) {
    fail(inner_error, "an address is not a multiple of 32");  // CANN leaves the result undefined.
    return nullptr;
  }
  auto* tensor = new aclTensor;
  tensor->shape.assign(shape, shape + axes);
  tensor->strides.assign(strides, strides + axes);
  for (uint64_t axis = 0; axis < axes; ++axis) tensor->count *= shape[axis];
  for (uint64_t axis = 0; axis < storage_axes; ++axis) tensor->storage *= storage_shape[axis];
  tensor->offset = offset;
  tensor->dtype = dtype;
  tensor->format = format;
  tensor->data = data;
  tensor->dense = tensor->contiguous();
  return tensor;
}

aclScalar* aclCreateScalar(void* value, aclDataType dtype) {
  if (told_to_fail("aclCreateScalar")) return nullptr;
  if (dtype == ACL_DOUBLE) return numbers<aclScalar>(static_cast<double*>(value), 1);
  if (dtype == ACL_INT64) return numbers<aclScalar>(static_cast<int64_t*>(value), 1);
  return nullptr;
}

aclTensorList* aclCreateTensorList(const aclTensor* const* items, uint64_t count) {
  return new aclTensorList(items, count);
}
aclScalarList* aclCreateScalarList(const aclScalar* const* items, uint64_t count) {
  return new aclScalarList(items, count);
}
aclIntArray* aclCreateIntArray(const int64_t* values, uint64_t count) {
  return numbers<aclIntArray>(values, count);
}
aclFloatArray* aclCreateFloatArray(const float* values, uint64_t count) {
  return numbers<aclFloatArray>(values, count);
}
aclBoolArray* aclCreateBoolArray(const bool* values, uint64_t count) {
  return numbers<aclBoolArray>(values, count);
}

aclnnStatus aclDestroyTensor(const aclTensor* it) { return destroy(it); }
aclnnStatus aclDestroyTensorList(const aclTensorList* it) { return destroy(it); }
aclnnStatus aclDestroyScalar(const aclScalar* it) { return destroy(it); }
aclnnStatus aclDestroyScalarList(const aclScalarList* it) { return destroy(it); }
aclnnStatus aclDestroyIntArray(const aclIntArray* it) { return destroy(it); }
aclnnStatus aclDestroyFloatArray(const aclFloatArray* it) { return destroy(it); }
aclnnStatus aclDestroyBoolArray(const aclBoolArray* it) { return destroy(it); }

aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor) { return destroy(executor); }

}  // extern "C"
