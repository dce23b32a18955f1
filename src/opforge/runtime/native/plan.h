// A kernel's accepted plan for one kind of call, and how to launch it.
#pragma once

#include "arguments.h"

namespace caller {

// A Python call with its arguments ready.
struct Thunk {
  Ref function, args;

  bool read(PyObject* pair) {
    PyObject *callable, *tuple;
    if (!PyArg_ParseTuple(pair, "OO!", &callable, &PyTuple_Type, &tuple)) return false;
    function = Ref::to(callable);
    args = Ref::to(tuple);
    return true;
  }
  Ref operator()() const { return Ref(PyObject_Call(function.get(), args.get(), nullptr)); }
};

// A tensor as it was planned. Launches use this copy, which no other thread can resize.
struct Layout {
  OpforgeTensor tensor{};
  int32_t alignment = 0;
  std::vector<int64_t> shape, strides;

  // From (shape, strides, code, bits, alignment).
  bool read(PyObject* description, OpforgeDevice device) {
    PyObject *sizes, *steps;
    if (!PyArg_ParseTuple(description, "OObbi", &sizes, &steps, &tensor.dtype.code,
                          &tensor.dtype.bits, &alignment) ||
        !read_integers(sizes, shape) || !read_integers(steps, strides)) {
      return false;
    }
    tensor.device = device;
    tensor.ndim = shape.size();
    tensor.dtype.lanes = 1;
    tensor.shape = shape.data();
    tensor.strides = strides.data();
    return true;
  }
};

struct Plan {
  const OpforgeKernel* kernel = nullptr;
  OpforgePlan accepted{};
  OpforgeDevice device{};
  Kinds kinds;
  std::vector<Layout> layouts;  // For arguments, then outputs.
  Ref error;                    // (phase, message) gives the exception to raise.

  std::vector<Thunk> outputs;
  Thunk workspace, stream;
  Ref capturing;  // Null once a captured graph holds this plan.

  ~Plan() {
    if (accepted.state && kernel->release) kernel->release(accepted.state);
  }

  PyObject* raise(const char* phase, const Context& context) const {
    const Ref message = context.text();
    if (!message) return nullptr;
    const Ref exception(PyObject_CallFunction(error.get(), "sO", phase, message.get()));
    if (exception) {
      PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(exception.get())), exception.get());
    }
    return nullptr;
  }
};

// Makes a tensor and reads it as value `index`.
inline Ref allocate(const Thunk& thunk, Arguments& arguments, int index) {
  Ref tensor = thunk();
  if (!tensor || arguments.read(index, OPFORGE_TENSOR, tensor.get())) return tensor;
  return Ref(PyErr_Format(PyExc_RuntimeError, "a newly allocated tensor has no readable memory"));
}

inline bool find_stream(PyObject* self, Plan& plan, void*& stream) {
  const Ref handle = plan.stream();
  if (!handle) return false;
  stream = PyLong_AsVoidPtr(handle.get());
  if (!stream) return !PyErr_Occurred();  // The default stream cannot be captured.
  if (const Ref capturing = plan.capturing) {
    const int captured = truth(Ref(PyObject_CallNoArgs(capturing.get())));
    if (captured < 0) return false;
    if (captured) {  // Nothing says when a graph dies, so the state that it may use never does.
      Py_INCREF(self);
      plan.capturing = Ref();
    }
  }
  return true;
}

// Allocates the outputs and launches. The arguments must be laid out as they were planned.
inline PyObject* launch(PyObject* self, Arguments& arguments) {
  Plan& plan = Object<Plan>::of(self);
  Context context(plan.device);
  const int first_output = plan.kinds.size(), outputs = plan.outputs.size();

  Ref workspace;
  if (plan.accepted.workspace_bytes > 0) {
    // The slot after the last value is free: the contract leaves room for it.
    const int spare = plan.layouts.size();
    if (!(workspace = allocate(plan.workspace, arguments, spare))) return nullptr;
    context.raw.workspace = arguments.tensors[spare].data;
    context.raw.workspace_bytes = plan.accepted.workspace_bytes;
  }

  Ref result = outputs > 1 ? Ref(PyTuple_New(outputs)) : Ref::to(Py_None);
  if (!result) return nullptr;
  for (int i = 0; i < outputs; ++i) {
    Ref output = allocate(plan.outputs[i], arguments, first_output + i);
    if (!output) return nullptr;
    if (outputs > 1) {
      PyTuple_SetItem(result.get(), i, output.release());
    } else {
      result = std::move(output);
    }
  }

  for (size_t i = 0; i < plan.layouts.size(); ++i) {
    if (arguments.values[i].kind != OPFORGE_TENSOR) continue;
    void* data = arguments.tensors[i].data;
    arguments.tensors[i] = plan.layouts[i].tensor;
    arguments.tensors[i].data = data;
    arguments.values[i].alignment = plan.layouts[i].alignment;
  }
  if (plan.stream.function && !find_stream(self, plan, context.raw.stream)) return nullptr;

  PyThreadState* thread = PyEval_SaveThread();
  const int32_t status = plan.kernel->launch(&context.raw, arguments.values, plan.accepted.state);
  PyEval_RestoreThread(thread);
  return status == OPFORGE_OK ? result.release() : plan.raise("launch", context);
}

inline PyObject* plan_launch(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  // A kernel that was compiled for an earlier contract takes only the first arguments.
  const Kinds& kinds = Object<Plan>::of(self).kinds;
  const Py_ssize_t taken = kinds.size();
  Arguments arguments;
  if (count < taken || !arguments.read_all(kinds, args, taken)) {
    return PyErr_Format(PyExc_TypeError, "these are not the arguments that were planned");
  }
  return launch(self, arguments);
}

inline PyObject* plan_bind(PyObject* self, PyObject* args) {
  Plan& plan = Object<Plan>::of(self);
  PyObject *outputs, *workspace, *stream, *capturing;
  if (!PyArg_ParseTuple(args, "O!OOO", &PyList_Type, &outputs, &workspace, &stream, &capturing)) {
    return nullptr;
  }
  plan.outputs.resize(plan.layouts.size() - plan.kinds.size());
  for (size_t i = 0; i < plan.outputs.size(); ++i) {
    PyObject* pair = PyList_GetItem(outputs, i);
    if (!pair || !plan.outputs[i].read(pair)) return nullptr;
  }
  if (plan.accepted.workspace_bytes > 0 && !plan.workspace.read(workspace)) return nullptr;
  if (stream != Py_None && !plan.stream.read(stream)) return nullptr;
  if (plan.accepted.state) plan.capturing = Ref::unless_none(capturing);
  Py_RETURN_NONE;
}

inline PyObject* plan_workspace_bytes(PyObject* self, PyObject*) {
  return PyLong_FromUnsignedLongLong(Object<Plan>::of(self).accepted.workspace_bytes);
}

inline PyMethodDef plan_methods[] = {
    fast_method("launch", plan_launch),
    {"bind", plan_bind, METH_VARARGS, nullptr},
    {"workspace_bytes", plan_workspace_bytes, METH_NOARGS, nullptr},
    {}};

// Runs a kernel's plan. Gives a Plan, the reason for declining, or the mask of wanted copies.
inline PyObject* make_plan(PyObject*, PyObject* args) {
  Ref self = Object<Plan>::create();
  if (!self) return nullptr;
  Plan& plan = Object<Plan>::of(self.get());
  unsigned long long address;
  PyObject *kinds, *values, *error;
  if (!PyArg_ParseTuple(args, "KSO!iiO", &address, &kinds, &PyList_Type, &values, &plan.device.type,
                        &plan.device.index, &error)) {
    return nullptr;
  }
  plan.kernel = reinterpret_cast<const OpforgeKernel*>(address);
  plan.kinds.assign(PyBytes_AsString(kinds), PyBytes_Size(kinds));
  plan.error = Ref::to(error);
  plan.layouts.resize(PyList_Size(values));
  if (plan.layouts.size() >= OPFORGE_MAX_ARGUMENTS || plan.layouts.size() < plan.kinds.size()) {
    return PyErr_Format(PyExc_ValueError, "a plan cannot take %zu values", plan.layouts.size());
  }

  Arguments arguments;
  arguments.planning = true;
  for (size_t i = 0; i < plan.layouts.size(); ++i) {
    const int kind = i < plan.kinds.size() ? plan.kinds[i] : int{OPFORGE_TENSOR};
    PyObject* value = PyList_GetItem(values, i);
    Layout& layout = plan.layouts[i];
    if (value == Py_None || kind & launch_only_flag) {
      arguments.values[i] = OpforgeValue{};
    } else if ((kind & kind_mask) == OPFORGE_TENSOR && layout.read(value, plan.device)) {
      arguments.values[i] = OpforgeValue{OPFORGE_TENSOR, layout.alignment, 0, {&layout.tensor}};
    } else if (PyErr_Occurred() || !arguments.read(i, kind, value)) {
      return PyErr_Format(PyExc_TypeError, "value %zu is not of its declared kind", i);
    }
  }
  if (!plan.kernel->plan) return self.release();

  Context context(plan.device);
  OpforgePlan answer{};
  answer.size = sizeof answer;
  PyThreadState* thread = PyEval_SaveThread();
  const int32_t status = plan.kernel->plan(&context.raw, arguments.values, &answer);
  PyEval_RestoreThread(thread);
  switch (status) {
    case OPFORGE_OK:
      plan.accepted = answer;
      return self.release();
    case OPFORGE_DECLINED:
      return context.text().release();
    case OPFORGE_COPY:
      return PyLong_FromUnsignedLongLong(answer.copy_mask);
  }
  return plan.raise("plan", context);
}

}  // namespace caller
