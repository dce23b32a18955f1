// One operator's entry points. Anything but a plain call on a known layout goes back to Python.
#pragma once

#include "cache.h"
#include "plan.h"

namespace caller {

struct Site {
  int64_t id = 0;
  Kinds kinds;
  // Each takes the call's arguments. _caller.pyi says when.
  Ref choose, observed, differentiable, irregular;
  Ref watcher;  // Usually null.
};

inline int site_traverse(PyObject* self, visitproc visit, void* arg) {
  const Site& site = Object<Site>::of(self);
  for (const Ref* held :
       {&site.choose, &site.observed, &site.differentiable, &site.irregular, &site.watcher}) {
    Py_VISIT(held->get());
  }
  return 0;
}

inline bool choose(const Site& site, PyObject* const* args, Choice& choice) {
  const Ref answer(call_with(site.choose.get(), args, site.kinds.size()));
  PyObject *runner, *record, *current_device;
  if (!answer || !PyArg_ParseTuple(answer.get(), "OOOl", &runner, &record, &current_device,
                                   &choice.device_index)) {
    return false;
  }
  choice.runner = Ref::to(runner);
  choice.record = Ref::to(record);
  choice.current_device = Ref::unless_none(current_device);
  return true;
}

inline PyObject* run(const Site& site, PyObject* const* args, Arguments& arguments) {
  const Py_ssize_t count = site.kinds.size();
  const Ref scope(PyObject_CallNoArgs(host.current_scope.get()));
  if (!scope) return nullptr;

  int64_t watched = 0;
  if (const Ref watcher = site.watcher) {
    const Ref answer(call_with(watcher.get(), args, count));
    if (!answer) return nullptr;
    watched = PyLong_AsLongLong(answer.get());
  }

  Key key(site.id, watched, PyTuple_GetItem(scope.get(), 0), site.kinds, arguments);
  Choice choice;
  if (!cache.find(key, choice)) {
    const uint64_t generation = cache.generation;
    if (!choose(site, args, choice)) return nullptr;
    if (generation == cache.generation) cache.insert(std::move(key), choice);
  }

  if (choice.current_device) {
    const Ref current(PyObject_CallNoArgs(choice.current_device.get()));
    if (!current) return nullptr;
    if (PyLong_AsLong(current.get()) != choice.device_index) {
      return call_with(site.irregular.get(), args, count);
    }
  }

  PyObject* runner = choice.runner.get();
  Ref result(Object<Plan>::is(runner) ? launch(runner, arguments) : call_with(runner, args, count));
  if (!result) return nullptr;

  PyObject* traces = PyTuple_GetItem(scope.get(), 1);
  for (Py_ssize_t i = 0, size = PyTuple_Size(traces); i < size; ++i) {
    if (PyList_Append(PyTuple_GetItem(traces, i), choice.record.get()) < 0) return nullptr;
  }
  return result.release();
}

inline PyObject* site_run(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  const Site& site = Object<Site>::of(self);
  Arguments arguments;
  if (arguments.read_all(site.kinds, args, count)) return run(site, args, arguments);
  return call_with(site.irregular.get(), args, count);
}

inline bool is_tensor(int kind, PyObject* object) {
  return (kind & kind_mask) == OPFORGE_TENSOR && object != Py_None;
}

// 1 if the framework must see this call, 0 if it need not, -1 on an error.
inline int is_observed(const Site& site, PyObject* const* args) {
  for (const Ref& observer : host.observers) {
    if (const int active = truth(Ref(PyObject_CallNoArgs(observer.get())))) return active;
  }
  for (size_t i = 0; i < site.kinds.size(); ++i) {
    if (!is_tensor(site.kinds[i], args[i])) continue;
    PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(args[i]));
    if (type != host.tensor_type.get() && type != host.parameter_type.get()) return 1;
    const Ref lazy(PyObject_CallFunctionObjArgs(host.is_lazy.get(), args[i], nullptr));
    if (const int is_lazy = truth(lazy)) return is_lazy;
  }
  return 0;
}

inline int needs_gradient(const Site& site, PyObject* const* args) {
  const int enabled = truth(Ref(PyObject_CallNoArgs(host.grad_enabled.get())));
  if (enabled <= 0) return enabled;
  for (size_t i = 0; i < site.kinds.size(); ++i) {
    if (!is_tensor(site.kinds[i], args[i])) continue;
    if (const int needs = truth(Ref(PyObject_GetAttr(args[i], host.requires_grad.get())))) {
      return needs;
    }
  }
  return 0;
}

// A complex tensor may be lazily conjugated, which only the framework can see.
inline bool has_complex(const Site& site, const Arguments& arguments) {
  for (size_t i = 0; i < site.kinds.size(); ++i) {
    if (arguments.values[i].kind == OPFORGE_TENSOR &&
        arguments.tensors[i].dtype.code == OPFORGE_CODE_COMPLEX) {
      return true;
    }
  }
  return false;
}

inline PyObject* site_call(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  const Site& site = Object<Site>::of(self);
  if (count != static_cast<Py_ssize_t>(site.kinds.size())) {
    return PyErr_Format(PyExc_TypeError, "expected %zu arguments", site.kinds.size());
  }
  const int observed = is_observed(site, args);
  if (observed < 0) return nullptr;
  Arguments arguments;
  if (observed || !arguments.read_all(site.kinds, args, count) || has_complex(site, arguments)) {
    return call_with(site.observed.get(), args, count);
  }
  const int gradient = needs_gradient(site, args);
  if (gradient < 0) return nullptr;
  return gradient ? call_with(site.differentiable.get(), args, count) : run(site, args, arguments);
}

inline PyObject* site_watch(PyObject* self, PyObject* watcher) {
  Site& site = Object<Site>::of(self);
  if (!site.watcher) {
    site.watcher = Ref::to(watcher);
    cache.clear();
  }
  Py_RETURN_NONE;
}

inline PyMethodDef site_methods[] = {fast_method("call", site_call),
                                     fast_method("run", site_run),
                                     {"watch", site_watch, METH_O, nullptr},
                                     {}};

inline PyObject* make_site(PyObject*, PyObject* args) {
  static int64_t sites = 0;
  PyObject *kinds, *choose, *observed, *differentiable, *irregular;
  if (!PyArg_ParseTuple(args, "SOOOO", &kinds, &choose, &observed, &differentiable, &irregular)) {
    return nullptr;
  }
  if (!host.table || PyBytes_Size(kinds) >= OPFORGE_MAX_ARGUMENTS) {
    return PyErr_Format(PyExc_ValueError, "no framework is attached, or too many parameters");
  }
  Ref self = Object<Site>::create();
  if (!self) return nullptr;
  Object<Site>::of(self.get()) = {++sites,
                                  Kinds(PyBytes_AsString(kinds), PyBytes_Size(kinds)),
                                  Ref::to(choose),
                                  Ref::to(observed),
                                  Ref::to(differentiable),
                                  Ref::to(irregular),
                                  Ref()};
  return self.release();
}

}  // namespace caller
