// Reads Python arguments into the engine's.
#pragma once

#include "host.h"

namespace caller {

using engine::Kinds;

inline bool is_list(PyObject* object) { return PyList_Check(object) || PyTuple_Check(object); }

// They borrow from the Python objects that they were read from. A tensor's handle is its object.
class Arguments : public engine::Arguments {
 public:
  // With `quick`, a tensor that the exchange table refuses is not described in Python instead.
  explicit Arguments(const Host& host, bool quick = false) : host_(host), quick_(quick) {}

  // False, with no Python error set, if an object is not plainly of its kind.
  bool read(const Kinds& kinds, PyObject* const* args) {
    for (size_t i = 0; i < kinds.size(); ++i) {
      const bool absent = args[i] == Py_None;
      OpforgeValue& value = add(absent ? int{OPFORGE_NONE} : kinds[i] & engine::kind_mask);
      if (absent ? !(kinds[i] & engine::optional_flag) : !convert(args[i], value)) return refuse();
    }
    return true;
  }

  bool read_tensor(PyObject* object, OpforgeTensor& tensor) {
    if (!PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(host_.tensor_type.get()))) {
      return false;
    }
    if (!host_.table || host_.table->describe(object, &tensor) != 0) {
      if (host_.table && quick_) return false;
      PyErr_Clear();
      if (!describe(object, tensor)) return false;
    }
    // Only an empty tensor may have no memory.
    if (!tensor.data && engine::elements(tensor.shape, tensor.ndim) > 0) return false;
    if (tensor.data) tensor.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
    tensor.byte_offset = 0;
    return true;
  }

 private:
  static bool refuse() {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) throw Raised();  // Ctrl-C.
    PyErr_Clear();
    return false;
  }

  bool convert(PyObject* object, OpforgeValue& value) {
    switch (value.kind) {
      case OPFORGE_TENSOR:
        return take_tensor(object);
      case OPFORGE_TENSORS: {
        if (!is_list(object)) return false;
        // Another thread may empty the list during the launch.
        PyObject* items = lists_.emplace_back(checked(PySequence_Tuple(object))).get();
        for (Py_ssize_t i = 0, size = PyTuple_Size(items); i < size; ++i) {
          if (!take_tensor(PyTuple_GetItem(items, i))) return false;
        }
        return true;
      }
      case OPFORGE_INT:
        return read_number(object, value.as.integer);
      case OPFORGE_FLOAT:
        return read_number(object, value.as.real);
      case OPFORGE_INTS:
        return read_numbers(object, integers_, value.as.integers, value.length);
      case OPFORGE_FLOATS:
        return read_numbers(object, reals_, value.as.reals, value.length);
      case OPFORGE_BOOL:
        value.as.integer = object == Py_True;
        return PyBool_Check(object);
      case OPFORGE_STRING: {
        Py_ssize_t length = 0;
        value.as.text = PyUnicode_AsUTF8AndSize(object, &length);
        value.length = length;
        return value.as.text != nullptr;
      }
      case OPFORGE_DTYPE:
        return read_dtype(PyDict_GetItemWithError(host_.dtypes.get(), object), value.as.dtype);
    }
    return false;
  }

  bool take_tensor(PyObject* object) {
    OpforgeTensor tensor;
    if (!read_tensor(object, tensor)) return false;
    add_tensor(tensor, object);
    return true;
  }

  bool describe(PyObject* object, OpforgeTensor& tensor) {
    const Ref answer(PyObject_CallFunctionObjArgs(host_.describe.get(), object, nullptr));
    unsigned long long address;
    PyObject *shape, *strides, *dtype;
    int64_t ndim, steps;
    tensor = {};
    if (!answer ||
        !PyArg_ParseTuple(answer.get(), "KOOOii", &address, &shape, &strides, &dtype,
                          &tensor.device.type, &tensor.device.index) ||
        !read_dtype(dtype, tensor.dtype) || !read_numbers(shape, integers_, tensor.shape, ndim)) {
      return false;
    }
    tensor.data = reinterpret_cast<void*>(address);
    tensor.ndim = ndim;
    if (strides != Py_None)
      return read_numbers(strides, integers_, tensor.strides, steps) && steps == ndim;
    tensor.strides = integers_.emplace_back(ndim).data();
    engine::dense_strides(tensor.shape, ndim, integers_.back().data());
    return true;
  }

  // From opforge's (name, code, bits).
  static bool read_dtype(PyObject* object, OpforgeDType& dtype) {
    PyObject* name;
    dtype.lanes = 1;
    return object && PyArg_ParseTuple(object, "OBB", &name, &dtype.code, &dtype.bits);
  }

  static bool read_number(PyObject* object, int64_t& value) {
    if (!PyLong_Check(object) || PyBool_Check(object)) return false;
    int overflow;
    value = PyLong_AsLongLongAndOverflow(object, &overflow);
    return overflow == 0;
  }

  static bool read_number(PyObject* object, double& value) {
    if (!PyFloat_Check(object) && !PyLong_CheckExact(object)) return false;
    value = PyFloat_AsDouble(object);
    return value != -1.0 || !PyErr_Occurred();
  }

  template <typename T>
  static bool read_numbers(PyObject* list, std::vector<std::vector<T>>& store, const T*& first,
                           int64_t& length) {
    if (!is_list(list)) return false;
    const bool tuple = PyTuple_Check(list);
    std::vector<T>& numbers = store.emplace_back(tuple ? PyTuple_Size(list) : PyList_Size(list));
    first = numbers.data();
    length = numbers.size();
    for (int64_t i = 0; i < length; ++i) {
      if (!read_number(tuple ? PyTuple_GetItem(list, i) : PyList_GetItem(list, i), numbers[i])) {
        return false;
      }
    }
    return true;
  }

  const Host& host_;
  const bool quick_;
  std::vector<std::vector<int64_t>> integers_;
  std::vector<std::vector<double>> reals_;
  std::vector<Ref> lists_;
};

}  // namespace caller
