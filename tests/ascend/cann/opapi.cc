// A stand-in for CANN's aclnn libraries. It computes on the host, and holds callers to the
// protocol. With -DOLD_RELEASE it lacks the functions that repeat an executor.
#include <aclnnop/aclnn_add.h>
#include <aclnnop/aclnn_mix.h>

#include <atomic>
#include <cstdlib>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr aclnnStatus invalid_parameter = 161002, inner_error = 561000;

std::atomic<int> live_objects, live_executors, executors_made;
thread_local std::string message, shown_message, report;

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

struct aclTensor : Counted<live_objects> {
  std::vector<int64_t> shape, strides;
  int64_t offset, storage = 1, count = 1;
  aclDataType dtype;
  aclFormat format;
  void* data;

  int64_t place(int64_t index) const {
    int64_t place = offset;
    for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) {
      place += index % shape[axis] * strides[axis];
    }
    return place;
  }
};

struct aclTensorList : List<aclTensor> {
  using List::List;
};
struct aclScalarList : List<aclScalar> {
  using List::List;
};

// out = the sum of the other tensors, each times its weight. Addresses are found by index.
struct aclOpExecutor : Counted<live_executors> {
  struct Operand {
    size_t index, position;
    const aclTensor* tensor;
    double weight;
    void* data = tensor->data;

    float& operator[](int64_t i) const { return static_cast<float*>(data)[tensor->place(i)]; }
  };
  std::vector<Operand> operands;  // The output is last.
  std::string report;
  const char* text = "";  // The caller's own.
  bool repeatable = false;

  aclnnStatus point(size_t index, size_t position, const aclTensor* tensor, void* data) {
    for (Operand& operand : operands) {
      if (repeatable && operand.index == index && operand.position == position &&
          operand.tensor == tensor) {
        operand.data = data;
        std::this_thread::yield();  // Gives a race every chance to show.
        return 0;
      }
    }
    return fail(invalid_parameter, "no such tensor at that index");
  }
};

namespace {

aclnnStatus prepare(const aclOpExecutor& made, uint64_t* bytes, aclOpExecutor** executor) {
  if (told_to_fail("GetWorkspaceSize")) return inner_error;
  for (const auto& operand : made.operands) {
    const aclTensor& tensor = *operand.tensor;
    if (tensor.dtype != ACL_FLOAT) {
      return fail(invalid_parameter,
                  "EZ1001: no support for dtype " + std::to_string(tensor.dtype));
    }
    if (tensor.count > 0 && tensor.place(tensor.count - 1) >= tensor.storage) {
      return fail(inner_error, "a view is larger than its storage");
    }
  }
  *bytes = made.operands.back().tensor->count * sizeof(float) + told_to_fail("Growth");
  *executor = new aclOpExecutor(made);
  ++executors_made;
  return 0;
}

aclnnStatus run(void* workspace, uint64_t bytes, aclOpExecutor* executor) {
  const auto& out = executor->operands.back();
  const int64_t count = out.tensor->count;
  aclnnStatus status = told_to_fail("Run") ? inner_error : 0;
  if (bytes < count * sizeof(float)) status = fail(inner_error, "the workspace is too small");
  for (int64_t i = 0; i < count && status == 0; ++i) {
    float& sum = static_cast<float*>(workspace)[i] = 0;
    for (const auto& term : executor->operands) sum += &term == &out ? 0 : term.weight * term[i];
    out[i] = sum;
  }
  report = executor->report + executor->text;
  if (!executor->repeatable) delete executor;
  return status;
}

}  // namespace

extern "C" {

int stand_in_live_objects() { return live_objects; }
int stand_in_live_executors() { return live_executors; }
int stand_in_executors_made() { return executors_made; }
const char* stand_in_report() { return report.c_str(); }

const char* aclGetRecentErrMsg() {
  shown_message.clear();
  shown_message.swap(message);
  return shown_message.empty() ? nullptr : shown_message.c_str();
}

aclTensor* aclCreateTensor(const int64_t* shape, uint64_t axes, aclDataType dtype,
                           const int64_t* strides, int64_t offset, aclFormat format,
                           const int64_t* storage_shape, uint64_t storage_axes, void* data) {
  auto* tensor = new aclTensor;
  tensor->shape.assign(shape, shape + axes);
  tensor->strides.assign(strides, strides + axes);
  for (uint64_t axis = 0; axis < axes; ++axis) tensor->count *= shape[axis];
  for (uint64_t axis = 0; axis < storage_axes; ++axis) tensor->storage *= storage_shape[axis];
  tensor->offset = offset;
  tensor->dtype = dtype;
  tensor->format = format;
  tensor->data = data;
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

#ifndef OLD_RELEASE
aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor* executor) {
  if (getenv("STAND_IN_CANNOT_REPEAT")) return fail(inner_error, "cannot be repeated");
  executor->repeatable = true;
  return 0;
}
aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor) { return destroy(executor); }
aclnnStatus aclSetTensorAddr(aclOpExecutor* executor, size_t index, aclTensor* tensor, void* data) {
  return told_to_fail("aclSetTensorAddr") ? inner_error : executor->point(index, 0, tensor, data);
}
aclnnStatus aclSetDynamicTensorAddr(aclOpExecutor* executor, size_t index, size_t position,
                                    aclTensorList* list, void* data) {
  return executor->point(index, position, list->items.at(position), data);
}
#endif

aclnnStatus aclnnAddGetWorkspaceSize(const aclTensor* self, const aclTensor* other,
                                     const aclScalar* alpha, aclTensor* out, uint64_t* bytes,
                                     aclOpExecutor** executor) {
  aclOpExecutor made;
  made.operands = {{0, 0, self, 1}, {1, 0, other, alpha->values[0]}, {2, 0, out, 0}};
  return prepare(made, bytes, executor);
}

aclnnStatus aclnnMixGetWorkspaceSize(const aclTensor* absent, const aclTensor* optional,
                                     const aclTensorList* terms, const aclScalar* scalar,
                                     const aclScalarList* scalars, const aclIntArray* ints,
                                     const aclFloatArray* floats, const aclBoolArray* bools,
                                     char* text, aclDataType dtype, int8_t number, aclTensor* out,
                                     uint64_t* bytes, aclOpExecutor** executor) {
  aclOpExecutor made;
  if (absent) made.operands.push_back({0, 0, absent, 1});
  if (optional) made.operands.push_back({1, 0, optional, 1});
  for (size_t i = 0; i < terms->items.size(); ++i)
    made.operands.push_back({2, i, terms->items[i], 1});
  made.operands.push_back({3, 0, out, 0});
  std::ostringstream said;
  said << scalar << scalars->items.at(0) << scalars->items.at(1) << ints << floats << bools;
  said << "dtype=" << dtype << " number=" << int{number};
  said << " formats=" << terms->items[0]->format << "," << out->format << " ";
  made.report = said.str();
  made.text = text;
  return prepare(made, bytes, executor);
}

aclnnStatus aclnnAdd(void* workspace, uint64_t bytes, aclOpExecutor* executor, aclrtStream) {
  return run(workspace, bytes, executor);
}
aclnnStatus aclnnMix(void* workspace, uint64_t bytes, aclOpExecutor* executor, aclrtStream) {
  return run(workspace, bytes, executor);
}

}  // extern "C"
