// Sorts PyTorch's calls: a plain one goes straight to the engine, and any other back to Python.
#include "../../../runtime/native/site.h"

namespace torch_gate {

using namespace caller;

// _caller.pyi describes the members.
struct Gate {
  Ref site, observed, differentiable;
  std::vector<Ref> observers;
  Ref parameter_type, is_lazy, grad_enabled, requires_grad;

  std::vector<const Ref*> held() const { return {&site, &observed, &differentiable}; }

  bool is_plain(const Site& place, PyObject* tensor) const {
    PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
    return (type == place.host().tensor_type.get() || type == parameter_type.get()) &&
           !truth(call(is_lazy, tensor));
  }

  bool is_observed(const Site& place, PyObject* const* args) const {
    for (const Ref& observer : observers) {
      if (truth(call(observer))) return true;
    }
    for (size_t i = 0; i < place.kinds.size(); ++i) {
      const int kind = args[i] == Py_None ? int{OPFORGE_NONE} : place.kinds[i] & engine::kind_mask;
      if (kind == OPFORGE_TENSOR && !is_plain(place, args[i])) return true;
      if (kind != OPFORGE_TENSORS || !is_list(args[i])) continue;
      for (const Ref& item : items_of(args[i])) {
        if (!is_plain(place, item.get())) return true;
      }
    }
    return false;
  }

  bool needs_gradient(const Arguments& arguments) const {
    if (!truth(call(grad_enabled))) return false;
    return std::any_of(arguments.handles.begin(), arguments.handles.end(), [&](void* tensor) {
      return truth(checked(PyObject_GetAttr(static_cast<PyObject*>(tensor), requires_grad.get())));
    });
  }
};

// A complex tensor may be lazily conjugated, which only the dispatcher resolves.
inline bool has_complex(const Arguments& arguments) {
  return std::any_of(arguments.tensors.begin(), arguments.tensors.end(),
                     [](const auto& tensor) { return tensor.dtype.code == OPFORGE_CODE_COMPLEX; });
}

inline Ref gate_call(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  const Gate& gate = Object<Gate>::of(self);
  const Site& site = Object<Site>::of(gate.site.get());
  site.require(count);
  Arguments arguments(site.host(), true);
  if (gate.is_observed(site, args) || !arguments.read(site.kinds, args) || has_complex(arguments)) {
    return call_with(gate.observed, args, count);
  }
  if (gate.needs_gradient(arguments)) return call_with(gate.differentiable, args, count);
  return site.run(args, arguments);
}

inline Ref make_gate(PyObject*, PyObject* args) {
  PyObject *site, *observed, *differentiable, *observers, *parameter, *is_lazy, *grad_enabled;
  parse(args, "O!OOOOOO", Object<Site>::type, &site, &observed, &differentiable, &observers,
        &parameter, &is_lazy, &grad_enabled);
  Ref self = Object<Gate>::create();
  Object<Gate>::of(self.get()) = {
      Ref::to(site),           Ref::to(observed),
      Ref::to(differentiable), items_of(observers),
      Ref::to(parameter),      Ref::to(is_lazy),
      Ref::to(grad_enabled),   checked(PyUnicode_InternFromString("requires_grad"))};
  return self;
}

inline bool extend(PyObject* module) {
  static PyMethodDef methods[] = {method<gate_call>("call"), {}};
  static PyMethodDef functions[] = {method<with_tuple<make_gate>>("gate"), {}};
  return Object<Gate>::define("opforge.runtime._caller.Gate", methods) &&
         PyModule_AddFunctions(module, functions) == 0;
}

const bool added = extensions.emplace_back(extend);

}  // namespace torch_gate
