// The engine's plans as Python objects, launched with a framework's tensors.
#pragma once

#include <optional>

#include "../core/plan.h"
#include "arguments.h"

namespace caller {

// A Python call with its arguments ready.
struct Thunk {
  Ref function, args;

  Thunk() = default;
  explicit Thunk(PyObject* pair) {
    PyObject *callable, *tuple;
    parse(pair, "OO!", &callable, &PyTuple_Type, &tuple);
    function = Ref::to(callable);
    args = Ref::to(tuple);
  }
  Ref operator()() const { return checked(PyObject_Call(function.get(), args.get(), nullptr)); }
};

struct Plan {
  std::shared_ptr<const engine::Plan> core;
  Ref error;     // (the caller is to blame, text, fix) gives the exception to raise.
  Ref function;  // Stands in for a kernel, if there is none.
  Ref host, capturing;
  std::vector<Thunk> allocators;
  Thunk stream;

  std::vector<const Ref*> held() const { return {}; }

  [[noreturn]] void raise(const engine::Failure& failure) const {
    PyObject* blame = failure.blame == engine::Failure::caller ? Py_True : Py_False;
    const Ref exception =
        call(error, blame, text_of(failure.what()).get(), text_of(failure.fix).get());
    PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(exception.get())), exception.get());
    throw Raised();
  }
};

// One launch. It holds what was allocated for it.
class Launch final : public engine::Host {
 public:
  engine::Frame frame;

  explicit Launch(const Plan& plan)
      : plan_(plan), host_(Object<caller::Host>::of(plan.host.get())) {}
  ~Launch() {
    for (PyObject* tensor : allocated_) Py_DECREF(tensor);
  }

  // Gives None, one output or a tuple.
  Ref run(Arguments& arguments, PyObject* const* args) {
    const engine::Plan& core = *plan_.core;
    arguments_ = &arguments;
    args_ = args;
    try {
      core.launch(*this, arguments, frame);
    } catch (const engine::Failure& failure) {
      plan_.raise(failure);
    }
    if (core.overwrites() && host_.mark_written) mark_written();
    PyObject* outputs[OPFORGE_MAX_ARGUMENTS];
    outputs[0] = Py_None;
    for (size_t i = 0, slot = core.given(), count = core.outputs(); i < count; ++i) {
      const bool present = frame.values[core.operation.kinds.size() + i].kind != OPFORGE_NONE;
      outputs[i] = present ? object(frame.own[slot++]) : Py_None;
    }
    return core.outputs() > 1 ? tuple_of(outputs, core.outputs()) : Ref::to(outputs[0]);
  }

  engine::Threads threads() override { return host_.threads(); }

 private:
  static PyObject* object(engine::Buffer buffer) { return static_cast<PyObject*>(buffer.handle); }

  PyObject* keep(Ref tensor) { return *allocated_.extend(1) = tensor.release(); }

  engine::Buffer allocate(size_t number, uint64_t) override {
    PyObject* made = keep(plan_.allocators[number]());
    OpforgeTensor tensor;
    if (arguments_->read_tensor(made, tensor)) return {tensor.data, made};
    PyErr_SetString(PyExc_RuntimeError, "a newly allocated tensor has no readable memory");
    throw Raised();
  }

  void copy(engine::Buffer to, engine::Buffer from, uint64_t) override {
    call(host_.copy, object(to), object(from));
  }

  void* stream() override {
    return plan_.stream.function ? reinterpret_cast<void*>(integer(plan_.stream())) : nullptr;
  }

  bool capturing() override { return plan_.capturing && truth(call(plan_.capturing)); }

  int64_t read_length(engine::Buffer size) override {
    return integer(checked(PyObject_CallMethod(object(size), "item", nullptr)));
  }

  void shorten(engine::Buffer& output, int64_t length) override {
    output.handle =
        keep(call(host_.shorten, object(output), checked(PyLong_FromLongLong(length)).get()));
  }

  int32_t enter(const engine::Plan& core, engine::Frame&) override {
    if (plan_.function) return call_function(core);
    PyThreadState* thread = PyEval_SaveThread();
    const int32_t status = core.enter(frame);
    PyEval_RestoreThread(thread);
    return status;
  }

  // With the copies in their places, and then the outputs.
  int32_t call_function(const engine::Plan& core) {
    const size_t taken = core.operation.kinds.size();
    const size_t count = taken + core.outputs() + core.operation.bounded.size();
    PyObject* values[OPFORGE_MAX_ARGUMENTS];
    for (size_t index = 0, slot = 0; index < count; ++index) {
      const OpforgeValue& value = frame.values[index];
      values[index] = index < taken ? args_[index] : Py_None;
      if (value.kind == OPFORGE_TENSOR) values[index] = object(frame.seen[slot++]);
      if (value.kind != OPFORGE_TENSORS) continue;
      values[index] = keep(checked(PyList_New(value.length)));
      for (int64_t i = 0; i < value.length; ++i) {
        PyList_SetItem(values[index], i, Py_NewRef(object(frame.seen[slot++])));
      }
    }
    call_with(plan_.function, values, count);
    return OPFORGE_OK;
  }

  // The framework saw for itself what was copied back.
  void mark_written() {
    engine::Small<PyObject*> written;
    for (size_t i = 0; i < plan_.core->given(); ++i) {
      const engine::Slot& slot = plan_.core->slots()[i];
      if (slot.written && !slot.copied) written.push_back(object(frame.own[i]));
    }
    call(host_.mark_written, tuple_of(written.begin(), written.size()).get());
  }

  const Plan& plan_;
  const caller::Host& host_;
  Arguments* arguments_ = nullptr;
  PyObject* const* args_ = nullptr;
  engine::Small<PyObject*> allocated_;
};

inline Ref plan_launch(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  const Plan& plan = Object<Plan>::of(self);
  // A kernel that was compiled for an earlier contract takes only the first arguments.
  const Kinds& kinds = plan.core->operation.kinds;
  if (plan.host && count >= static_cast<Py_ssize_t>(kinds.size())) {
    Arguments arguments(Object<Host>::of(plan.host.get()));
    if (arguments.read(kinds, args)) return Launch(plan).run(arguments, args);
  }
  return checked(PyErr_Format(PyExc_TypeError, "these are not the arguments that were planned"));
}

inline Ref plan_bind(PyObject* self, PyObject* args) {
  Plan& plan = Object<Plan>::of(self);
  PyObject *host, *allocators, *stream, *capturing;
  parse(args, "O!OOO", Object<Host>::type, &host, &allocators, &stream, &capturing);
  plan.allocators.clear();
  for (const Ref& pair : items_of(allocators)) plan.allocators.emplace_back(pair.get());
  size_t requests = plan.core->slots().size() - plan.core->given() + !!plan.core->workspace_bytes();
  for (const engine::Slot& slot : plan.core->slots()) requests += slot.copied;
  if (plan.allocators.size() != requests) {
    return checked(PyErr_Format(PyExc_ValueError, "this plan needs %zu allocators", requests));
  }
  if (stream != Py_None) plan.stream = Thunk(stream);
  plan.capturing = Ref::unless_none(capturing);
  plan.host = Ref::to(host);
  return none();
}

inline Ref plan_needs(PyObject* self, PyObject* const*, Py_ssize_t) {
  const engine::Plan& core = *Object<Plan>::of(self).core;
  const Ref copies = checked(PyList_New(0));
  for (const engine::Slot& slot : core.slots()) {
    const Ref strides = slot.copied ? checked(PyTuple_New(slot.strides.size())) : Ref::to(Py_None);
    for (size_t axis = 0; slot.copied && axis < slot.strides.size(); ++axis) {
      PyTuple_SetItem(strides.get(), axis,
                      checked(PyLong_FromLongLong(slot.strides[axis])).release());
    }
    if (PyList_Append(copies.get(), strides.get()) < 0) throw Raised();
  }
  return checked(Py_BuildValue("KO", core.workspace_bytes(), copies.get()));
}

inline PyMethodDef plan_methods[] = {method<plan_launch>("launch"),
                                     method<with_tuple<plan_bind>>("bind"),
                                     method<plan_needs>("needs"),
                                     {}};

inline Ref make_plan(PyObject*, PyObject* args) {
  Ref self = Object<Plan>::create();
  Plan& plan = Object<Plan>::of(self.get());
  engine::Operation operation;
  const char *name, *implementation;
  PyObject *host, *worker, *kinds, *names, *bounded, *values, *error;
  int strided, threads;
  parse(args, "O!ssOpSOOO!(iii)O", Object<Host>::type, &host, &name, &implementation, &worker,
        &strided, &kinds, &names, &bounded, &PyTuple_Type, &values, &operation.device.type,
        &operation.device.index, &threads, &error);
  plan.error = Ref::to(error);
  if (PyCallable_Check(worker)) {
    plan.function = Ref::to(worker);
  } else {
    operation.kernel = reinterpret_cast<const OpforgeKernel*>(integer(Ref::to(worker)));
  }
  operation.name = name;
  operation.implementation = implementation;
  operation.strided = strided;
  operation.kinds = bytes_of(kinds);
  for (const Ref& each : items_of(names)) operation.names.push_back(bytes_of(each.get()));
  for (const Ref& each : items_of(bounded)) operation.bounded.push_back(integer(each));

  std::vector<PyObject*> items(PyTuple_Size(values));
  for (size_t i = 0; i < items.size(); ++i) items[i] = PyTuple_GetItem(values, i);
  Kinds all = operation.kinds;
  all.resize(items.size(), OPFORGE_TENSOR);
  for (char& kind : all) kind |= engine::optional_flag;
  Arguments call(Object<Host>::of(host));
  if (all.size() > OPFORGE_MAX_ARGUMENTS || !call.read(all, items.data())) {
    return checked(PyErr_Format(PyExc_TypeError, "a value is not of its declared kind"));
  }

  std::string reason;
  std::optional<engine::Failure> failure;
  PyThreadState* thread = PyEval_SaveThread();
  try {
    plan.core = engine::Plan::make(std::move(operation), call, threads, reason);
  } catch (const std::exception& thrown) {
    failure.emplace(thrown.what());
  }
  PyEval_RestoreThread(thread);
  if (failure) plan.raise(*failure);
  return plan.core ? self : text_of(reason);
}

}  // namespace caller
