// Small helpers over CPython's limited API.
#pragma once

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <new>
#include <utility>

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

inline PyObject* call_with(PyObject* function, PyObject* const* args, Py_ssize_t count) {
  const Ref tuple(PyTuple_New(count));
  if (!tuple) return nullptr;
  for (Py_ssize_t i = 0; i < count; ++i) PyTuple_SetItem(tuple.get(), i, Py_NewRef(args[i]));
  return PyObject_Call(function, tuple.get(), nullptr);
}

// 1 or 0 for the truth of a result, or -1 if producing it raised.
inline int truth(const Ref& result) {
  if (!result) return -1;
  return result.get() == Py_False ? 0 : PyObject_IsTrue(result.get());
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
    Ref self(PyType_GenericAlloc(type, 0));
    if (self) new (&of(self.get())) T();
    return self;
  }

  // With `traverse`, the garbage collector can free a cycle that runs through the object.
  static bool define(const char* name, PyMethodDef* methods, traverseproc traverse = nullptr) {
    const destructor destroy = [](PyObject* self) {
      const bool collected = PyType_IS_GC(type);
      if (collected) PyObject_GC_UnTrack(self);
      of(self).~T();
      collected ? PyObject_GC_Del(self) : PyObject_Free(self);
      Py_DECREF(reinterpret_cast<PyObject*>(type));
    };
    PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                           {Py_tp_methods, methods},
                           {traverse ? Py_tp_traverse : 0, reinterpret_cast<void*>(traverse)},
                           {0, nullptr}};
    PyType_Spec spec = {name, sizeof(Object), 0,
                        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    if (traverse) spec.flags |= Py_TPFLAGS_HAVE_GC;
    type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
    return type != nullptr;
  }
};

using FastFunction = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t);

inline PyMethodDef fast_method(const char* name, FastFunction function) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL,
          nullptr};
}

}  // namespace caller
