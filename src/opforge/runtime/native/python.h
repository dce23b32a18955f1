// Small helpers over CPython's limited API.
#pragma once

#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <new>
#include <string>
#include <utility>
#include <vector>

namespace caller {

// An owned reference, or null with a Python error set.
class Ref {
 public:
  Ref() = default;
  explicit Ref(PyObject* owned) : object_(owned) {}
  Ref(const Ref& other) : object_(Py_XNewRef(other.object_)) {}
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }

  static Ref to(PyObject* borrowed) { return Ref(Py_XNewRef(borrowed)); }
  static Ref unless_none(PyObject* borrowed) { return borrowed == Py_None ? Ref() : to(borrowed); }

  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }
  explicit operator bool() const { return object_ != nullptr; }

 private:
  PyObject* object_ = nullptr;
};

// Thrown with a Python error set.
struct Raised {};

// Owns the result of a call into Python, or throws what that raised.
inline Ref checked(PyObject* result) { return result ? Ref(result) : throw Raised(); }

template <typename... Objects>
Ref call(const Ref& function, Objects... args) {
  return checked(PyObject_CallFunctionObjArgs(function.get(), args..., nullptr));
}

inline Ref tuple_of(PyObject* const* items, Py_ssize_t count) {
  Ref tuple = checked(PyTuple_New(count));
  for (Py_ssize_t i = 0; i < count; ++i) PyTuple_SetItem(tuple.get(), i, Py_NewRef(items[i]));
  return tuple;
}

inline Ref call_with(const Ref& function, PyObject* const* args, Py_ssize_t count) {
  return checked(PyObject_Call(function.get(), tuple_of(args, count).get(), nullptr));
}

// A function of no arguments that every call asks. A built-in one is entered directly.
class Query {
 public:
  Query() = default;
  explicit Query(PyObject* function) : function_(Ref::unless_none(function)) {}

  explicit operator bool() const { return bool(function_); }
  Ref operator()() const {
    return checked(direct_ ? direct_(self_, nullptr) : PyObject_CallNoArgs(function_.get()));
  }

 private:
  bool is_direct() const {
    return function_ && PyCFunction_Check(function_.get()) &&
           (PyCFunction_GetFlags(function_.get()) & ~METH_STATIC) == METH_NOARGS;
  }

  Ref function_;
  PyCFunction direct_ = is_direct() ? PyCFunction_GetFunction(function_.get()) : nullptr;
  PyObject* self_ = direct_ ? PyCFunction_GetSelf(function_.get()) : nullptr;
};

inline bool truth(const Ref& object) {
  const int answer = object.get() == Py_False ? 0 : PyObject_IsTrue(object.get());
  return answer < 0 ? throw Raised() : answer;
}

inline long long integer(const Ref& object) {
  const long long value = PyLong_AsLongLong(object.get());
  return value == -1 && PyErr_Occurred() ? throw Raised() : value;
}

inline std::string bytes_of(PyObject* object) {
  const char* data = PyBytes_AsString(object);
  return data ? std::string(data, PyBytes_Size(object)) : throw Raised();
}

inline Ref text_of(const std::string& text) {
  return checked(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
}

inline std::vector<Ref> items_of(PyObject* sequence) {
  const Ref tuple = checked(PySequence_Tuple(sequence));
  std::vector<Ref> items(PyTuple_Size(tuple.get()));
  for (size_t i = 0; i < items.size(); ++i) items[i] = Ref::to(PyTuple_GetItem(tuple.get(), i));
  return items;
}

template <typename... Outputs>
void parse(PyObject* tuple, const char* format, Outputs... outputs) {
  if (!PyArg_ParseTuple(tuple, format, outputs...)) throw Raised();
}

// A Python object whose body is the C++ object T.
template <typename T>
struct Object {
  PyObject_HEAD;
  T body;

  static inline PyTypeObject* type = nullptr;

  static T& of(PyObject* self) { return reinterpret_cast<Object*>(self)->body; }
  static bool is(PyObject* object) { return Py_TYPE(object) == type; }

  static Ref create() {
    Ref self = checked(PyType_GenericAlloc(type, 0));
    new (&of(self.get())) T();
    return self;
  }

  // T::held() lists the references through which the garbage collector may find a cycle.
  static bool define(const char* name, PyMethodDef* methods) {
    const traverseproc traverse = [](PyObject* self, visitproc visit, void* arg) {
      for (const Ref* held : of(self).held()) Py_VISIT(held->get());
      return 0;
    };
    const destructor destroy = [](PyObject* self) {
      PyObject_GC_UnTrack(self);
      of(self).~T();
      PyObject_GC_Del(self);
      Py_DECREF(reinterpret_cast<PyObject*>(type));
    };
    PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                           {Py_tp_methods, methods},
                           {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                           {0, nullptr}};
    PyType_Spec spec = {name, sizeof(Object), 0,
                        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_HAVE_GC,
                        slots};
    type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
    return type != nullptr;
  }
};

using Fast = Ref(PyObject* self, PyObject* const* args, Py_ssize_t count);

// A method or function that gives a reference, or throws.
template <Fast Function>
PyMethodDef method(const char* name) {
  const auto entry = +[](PyObject* self, PyObject* const* args, Py_ssize_t count) -> PyObject* {
    try {
      return Function(self, args, count).release();
    } catch (const Raised&) {
      return nullptr;
    } catch (const std::bad_alloc&) {
      return PyErr_NoMemory();
    }
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(entry)), METH_FASTCALL,
          nullptr};
}

// The same, for one that is not called often and takes its arguments as a tuple.
template <Ref Function(PyObject* self, PyObject* args)>
Ref with_tuple(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  return Function(self, tuple_of(args, count).get());
}

inline Ref none() { return Ref::to(Py_None); }

// Each front end that Python calls adds its types and functions to the module with one of these.
inline std::vector<bool (*)(PyObject* module)> extensions;

}  // namespace caller
