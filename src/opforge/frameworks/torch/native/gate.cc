// Sorts PyTorch's calls: a plain one goes straight to the engine, and any other back to Python.
#include <dlfcn.h>

#include "../../../runtime/native/site.h"

namespace torch_gate {

using namespace caller;

// A function, or else a module's variable, which is quicker to read than to ask for.
class Observer {
 public:
  explicit Observer(PyObject* given) {
    if (!PyTuple_Check(given)) {
      query_ = Query(given);
      return;
    }
    PyObject *variables, *name, *idle;
    parse(given, "O!OO", &PyDict_Type, &variables, &name, &idle);
    variables_ = Ref::to(variables);
    name_ = Ref::to(name);
    idle_ = Ref::to(idle);
  }

  bool is_active() const {
    if (query_) return truth(query_());
    return PyDict_GetItemWithError(variables_.get(), name_.get()) != idle_.get();
  }

 private:
  Query query_;
  Ref variables_, name_, idle_;
};

// Where c10 keeps each thread's changes to the dispatch keys: two words, zero while there are none.
inline void* keys_library = nullptr;
inline std::string keys_symbol;

inline bool keys_are_default() {
  if (!keys_library) return false;
  thread_local const auto* words = static_cast<uint64_t*>(dlsym(keys_library, keys_symbol.c_str()));
  return words && !(words[0] | words[1]);
}

// _caller.pyi describes the members.
struct Gate {
  Ref site, observed, differentiable;
  std::vector<Observer> observers, keyed_observers;
  Query grad_enabled;
  Ref parameter_type, is_lazy, requires_grad;

  std::vector<const Ref*> held() const { return {&site, &observed, &differentiable}; }

  bool is_plain(const Site& place, PyObject* tensor) const {
    PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
    return (type == place.host().tensor_type.get() || type == parameter_type.get()) &&
           !truth(call(is_lazy, tensor));
  }

  static bool any_active(const std::vector<Observer>& some) {
    return std::any_of(some.begin(), some.end(), [](auto& each) { return each.is_active(); });
  }

  bool is_observed(const Site& place, PyObject* const* args) const {
    if (any_active(observers) || (!keys_are_default() && any_active(keyed_observers))) return true;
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
    if (!truth(grad_enabled())) return false;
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
  PyObject *site, *observed, *differentiable, *observers, *keyed, *parameter, *is_lazy,
      *grad_enabled;
  parse(args, "O!OOOOOOO", Object<Site>::type, &site, &observed, &differentiable, &observers,
        &keyed, &parameter, &is_lazy, &grad_enabled);
  Ref self = Object<Gate>::create();
  Gate& gate = Object<Gate>::of(self.get());
  gate = {Ref::to(site),
          Ref::to(observed),
          Ref::to(differentiable),
          {},
          {},
          Query(grad_enabled),
          Ref::to(parameter),
          Ref::to(is_lazy),
          checked(PyUnicode_InternFromString("requires_grad"))};
  for (const Ref& observer : items_of(observers)) gate.observers.emplace_back(observer.get());
  for (const Ref& observer : items_of(keyed)) gate.keyed_observers.emplace_back(observer.get());
  return self;
}

inline Ref watch_keys(PyObject*, PyObject* args) {
  const char *library, *symbol;
  parse(args, "ys", &library, &symbol);
  keys_symbol = symbol;
  keys_library = dlopen(library, RTLD_NOW | RTLD_NOLOAD);
  return none();
}

inline bool extend(PyObject* module) {
  static PyMethodDef methods[] = {method<gate_call>("call"), {}};
  static PyMethodDef functions[] = {
      method<with_tuple<make_gate>>("gate"), method<with_tuple<watch_keys>>("watch_keys"), {}};
  return Object<Gate>::define("opforge.runtime._caller.Gate", methods) &&
         PyModule_AddFunctions(module, functions) == 0;
}

const bool added = extensions.emplace_back(extend);

}  // namespace torch_gate
