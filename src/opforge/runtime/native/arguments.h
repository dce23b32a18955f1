// Reads Python arguments into the ABI's values.
#pragma once

#include <string>
#include <vector>

#include "host.h"

namespace caller {

// A byte for each parameter: its OPFORGE_* kind and these flags. runtime/kernel.py writes them.
using Kinds = std::string;
constexpr int kind_mask = 0x0F, optional_flag = 0x10, launch_only_flag = 0x20;

inline bool read_integer(PyObject* object, int64_t& value) {
  if (!PyLong_Check(object) || PyBool_Check(object)) return false;
  int overflow;
  value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0;
}

inline bool read_integers(PyObject* sequence, std::vector<int64_t>& values) {
  const bool tuple = PyTuple_Check(sequence);
  if (!tuple && !PyList_Check(sequence)) return false;
  values.resize(tuple ? PyTuple_Size(sequence) : PyList_Size(sequence));
  for (size_t i = 0; i < values.size(); ++i) {
    PyObject* item = tuple ? PyTuple_GetItem(sequence, i) : PyList_GetItem(sequence, i);
    if (!read_integer(item, values[i])) return false;
  }
  return true;
}

// The values of one call. They borrow from the Python objects that they were read from.
struct Arguments {
  OpforgeValue values[OPFORGE_MAX_ARGUMENTS];
  OpforgeTensor tensors[OPFORGE_MAX_ARGUMENTS];
  std::vector<std::vector<int64_t>> lists;
  bool planning = false;

  // False, with no Python error set, if the object is not plainly of this kind.
  bool read(int index, int kind, PyObject* object) {
    OpforgeValue& value = values[index] = OpforgeValue{};
    if (object == Py_None) return kind & optional_flag;
    value.kind = kind & kind_mask;
    if (convert(index, object)) return true;
    PyErr_Clear();
    return false;
  }

  bool read_all(const Kinds& kinds, PyObject* const* args, Py_ssize_t count) {
    if (count != static_cast<Py_ssize_t>(kinds.size())) return false;
    for (int i = 0; i < count; ++i) {
      if (!read(i, kinds[i], args[i])) return false;
    }
    return true;
  }

 private:
  bool convert(int index, PyObject* object) {
    OpforgeValue& value = values[index];
    switch (value.kind) {
      case OPFORGE_TENSOR:
        return read_tensor(object, value, tensors[index]);
      case OPFORGE_INT:
        return read_integer(object, value.as.integer);
      case OPFORGE_FLOAT:
        if (!PyFloat_Check(object) && !PyLong_CheckExact(object)) return false;
        value.as.real = PyFloat_AsDouble(object);
        return value.as.real != -1.0 || !PyErr_Occurred();
      case OPFORGE_BOOL:
        value.as.integer = object == Py_True;
        return PyBool_Check(object);
      case OPFORGE_STRING: {
        Py_ssize_t length = 0;
        value.as.text = PyUnicode_AsUTF8AndSize(object, &length);
        value.length = length;
        return value.as.text != nullptr;
      }
      case OPFORGE_INTS: {
        std::vector<int64_t>& list = lists.emplace_back();
        if (!read_integers(object, list)) return false;
        value.as.integers = list.data();
        value.length = list.size();
        return true;
      }
      case OPFORGE_DTYPE:
        return read_dtype(object, value.as.dtype);
    }
    return false;
  }

  // A plan is given opforge's (name, code, bits), and a call the framework's own object.
  bool read_dtype(PyObject* object, OpforgeDType& dtype) const {
    if (!planning) object = PyDict_GetItemWithError(host.dtypes.get(), object);
    PyObject* name;
    dtype.lanes = 1;
    return object && PyArg_ParseTuple(object, "Obb", &name, &dtype.code, &dtype.bits);
  }

  static bool read_tensor(PyObject* object, OpforgeValue& value, OpforgeTensor& tensor) {
    if (!PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(host.tensor_type.get())) ||
        host.table->describe(object, &tensor) != 0) {
      return false;
    }
    if (tensor.data) {
      tensor.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
    } else {  // Only an empty tensor may have no memory.
      bool empty = false;
      for (int axis = 0; axis < tensor.ndim; ++axis) empty |= tensor.shape[axis] == 0;
      if (!empty) return false;
    }
    tensor.byte_offset = 0;
    const uintptr_t bits = reinterpret_cast<uintptr_t>(tensor.data) | OPFORGE_MAX_ALIGNMENT;
    value.alignment = bits & -bits;
    value.as.tensor = &tensor;
    return true;
  }
};

}  // namespace caller
