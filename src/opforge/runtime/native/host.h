// How the engine reads the tensors and uses the threads of a framework that is called from Python.
#pragma once

#include <pthread.h>

#include <atomic>

#include "../core/host.h"
#include "python.h"

namespace caller {

// The part of DLPack's exchange table (major version 1) that is used here.
struct ExchangeTable {
  uint32_t major, minor;
  const ExchangeTable* older;
  void* owning_conversions[3];
  int (*describe)(void* tensor, OpforgeTensor* out);
};

// A framework's pool does not survive a fork, and waiting for it would hang.
inline std::atomic<bool> forked{false};

// _caller.pyi describes the members.
struct Host {
  Ref tensor_type, describe, dtypes;
  Query current_scope;
  Ref copy, shorten, mark_written, count_threads;
  const ExchangeTable* table = nullptr;
  engine::Threads::Loop loop = nullptr;
  int32_t (*native_count)(uint32_t*) = nullptr;

  std::vector<const Ref*> held() const { return {}; }

  engine::Threads threads() const {
    if (forked) return {};
    if (!loop) return {count_threads ? int(integer(call(count_threads))) : 1};
    uint32_t count = 1;
    native_count(&count);
    return {int(count), loop};
  }
};

inline const ExchangeTable* exchange_table(PyObject* capsule) {
  if (!PyCapsule_IsValid(capsule, "dlpack_exchange_api")) return nullptr;
  auto* table =
      static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  while (table && table->major != 1) table = table->older;
  return table && table->describe ? table : nullptr;
}

inline Ref make_host(PyObject*, PyObject* args) {
  PyObject *type, *describe, *dtypes, *scope, *capsule = Py_None, *copy = Py_None;
  PyObject *shorten = Py_None, *mark_written = Py_None, *count_threads = Py_None;
  unsigned long long loop = 0, native_count = 0;
  int was_forked = false;
  parse(args, "O!OO!O|OOOOO(KK)p", &PyType_Type, &type, &describe, &PyDict_Type, &dtypes, &scope,
        &copy, &shorten, &mark_written, &count_threads, &capsule, &loop, &native_count,
        &was_forked);
  Ref self = Object<Host>::create();
  Object<Host>::of(self.get()) = {Ref::to(type),
                                  Ref::to(describe),
                                  Ref::to(dtypes),
                                  Query(scope),
                                  Ref::to(copy),
                                  Ref::to(shorten),
                                  Ref::unless_none(mark_written),
                                  Ref::unless_none(count_threads),
                                  exchange_table(capsule),
                                  reinterpret_cast<engine::Threads::Loop>(loop),
                                  reinterpret_cast<int32_t (*)(uint32_t*)>(native_count)};
  if (was_forked) forked = true;
  return self;
}

}  // namespace caller
