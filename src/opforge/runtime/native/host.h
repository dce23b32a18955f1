// What the framework's adapter lends to the caller: its tensors, its observers and its threads.
#pragma once

#include <opforge/abi.h>
#include <pthread.h>

#include <atomic>
#include <vector>

#include "python.h"

namespace caller {

// The part of DLPack's exchange table (major version 1) that is used here.
struct ExchangeTable {
  uint32_t major, minor;
  const ExchangeTable* older;
  void* owning_conversions[3];
  int (*describe)(void* tensor, OpforgeTensor* out);
};

struct Host {
  const ExchangeTable* table = nullptr;
  Ref tensor_type;
  Ref parameter_type;
  Ref dtypes;                  // From each of the framework's to opforge's.
  std::vector<Ref> observers;  // Each answers whether something is watching calls.
  Ref is_lazy;                 // (tensor): whether its memory differs from its values.
  Ref grad_enabled;
  Ref requires_grad;  // An attribute's name.
  Ref current_scope;
  int32_t (*parallel_for)(int64_t, int64_t, int64_t, OpforgeLoopBody, void*) = nullptr;
  int32_t (*thread_count)(uint32_t*) = nullptr;
};

// Never destroyed: its references must not be dropped after the interpreter has gone.
inline Host& host = *new Host;

// The framework's pool does not survive a fork, and waiting for it would hang.
inline std::atomic<bool> forked{false};

inline void parallel_for(const OpforgeContext* context, int64_t count, int64_t grain,
                         OpforgeLoopBody body, void* closure) {
  if (count <= 0) return;
  if (context->threads == 1) return body(0, count, closure);
  host.parallel_for(0, count, grain, body, closure);
}

// A context with its own room for a message.
struct Context {
  OpforgeContext raw{};
  char message[1024];

  explicit Context(OpforgeDevice device) {
    uint32_t threads = 1;
    if (!forked && host.thread_count) host.thread_count(&threads);
    message[0] = '\0';
    raw.size = sizeof raw;
    raw.threads = threads;
    raw.device = device;
    raw.message = message;
    raw.message_capacity = sizeof message;
    raw.parallel_for = parallel_for;
  }

  Ref text() const {
    return Ref(PyUnicode_DecodeUTF8(message, strnlen(message, sizeof message), "replace"));
  }
};

inline PyObject* attach(PyObject*, PyObject* args) {
  PyObject *capsule, *tensor, *parameter, *dtypes, *observers, *is_lazy, *grad_enabled, *name,
      *scope;
  unsigned long long loop, thread_count;
  int serial;
  if (!PyArg_ParseTuple(args, "OOOO!O!OOUOKKp", &capsule, &tensor, &parameter, &PyDict_Type,
                        &dtypes, &PyTuple_Type, &observers, &is_lazy, &grad_enabled, &name, &scope,
                        &loop, &thread_count, &serial)) {
    return nullptr;
  }
  auto* table =
      static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  if (!table) return nullptr;
  while (table && table->major != 1) table = table->older;
  if (!table || !table->describe) {
    return PyErr_Format(PyExc_ImportError, "the framework offers no DLPack 1 exchange table");
  }
  host.table = table;
  host.tensor_type = Ref::to(tensor);
  host.parameter_type = Ref::to(parameter);
  host.dtypes = Ref::to(dtypes);
  host.observers.clear();
  for (Py_ssize_t i = 0; i < PyTuple_Size(observers); ++i) {
    host.observers.push_back(Ref::to(PyTuple_GetItem(observers, i)));
  }
  host.is_lazy = Ref::to(is_lazy);
  host.grad_enabled = Ref::to(grad_enabled);
  host.requires_grad = Ref::to(name);
  host.current_scope = Ref::to(scope);
  host.parallel_for = reinterpret_cast<decltype(host.parallel_for)>(loop);
  host.thread_count = reinterpret_cast<decltype(host.thread_count)>(thread_count);
  forked = serial;
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  Py_RETURN_NONE;
}

}  // namespace caller
