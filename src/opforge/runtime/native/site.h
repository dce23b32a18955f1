// One operator's entry point from Python: look up the plan cache, select on a miss, and launch.
#pragma once

#include "../core/cache.h"
#include "plan.h"

namespace caller {

struct Choice {
  Ref runner;            // A Plan, or any Python callable.
  Ref record;            // What a trace receives.
  Query current_device;  // Null where there is only one device.
  long device_index = 0;

  // A thread that does not hold the GIL may evict a choice, so it waits here for one that does.
  static inline std::atomic<Choice*> dropped{nullptr};
  Choice* next = nullptr;

  static void drop(Choice* choice) {
    choice->next = dropped;
    while (!dropped.compare_exchange_weak(choice->next, choice)) {
    }
  }

  static void destroy_dropped() {
    if (!dropped.load(std::memory_order_relaxed)) return;
    for (Choice* left = dropped.exchange(nullptr); left;) delete std::exchange(left, left->next);
  }
};

struct Site {
  uint64_t id = 0;
  Kinds kinds;
  Ref owner;  // The Host.
  // Each takes the call's arguments. _caller.pyi says when.
  Ref choose, irregular, watcher;

  std::vector<const Ref*> held() const { return {&choose, &irregular, &watcher}; }
  const Host& host() const { return Object<Host>::of(owner.get()); }

  void require(Py_ssize_t count) const {
    if (count == static_cast<Py_ssize_t>(kinds.size())) return;
    checked(PyErr_Format(PyExc_TypeError, "expected %zu arguments", kinds.size()));
  }

  // `launch` runs a choice whose device is the current one.
  template <typename Launcher>
  Ref run(PyObject* const* args, Arguments& arguments, Launcher launch) const {
    const Ref scope = host().current_scope();
    const auto choice = find(args, arguments, PyTuple_GetItem(scope.get(), 0));
    if (choice->current_device && integer(choice->current_device()) != choice->device_index) {
      return call_with(irregular, args, kinds.size());
    }
    Ref result = launch(*choice);
    PyObject* traces = PyTuple_GetItem(scope.get(), 1);
    for (Py_ssize_t i = 0, size = PyTuple_Size(traces); i < size; ++i) {
      if (PyList_Append(PyTuple_GetItem(traces, i), choice->record.get()) < 0) throw Raised();
    }
    return result;
  }

  Ref run(PyObject* const* args, Arguments& arguments) const {
    return run(args, arguments,
               [&](const Choice& choice) { return launch(choice, args, arguments); });
  }

  Ref launch(const Choice& choice, PyObject* const* args, Arguments& arguments) const {
    if (!Object<Plan>::is(choice.runner.get())) return call_with(choice.runner, args, kinds.size());
    return Launch(Object<Plan>::of(choice.runner.get())).run(arguments, args);
  }

 private:
  std::shared_ptr<const Choice> find(PyObject* const* args, const Arguments& arguments,
                                     PyObject* policy) const {
    engine::Key key(id);
    key.add(PyBytes_AsString(policy), PyBytes_Size(policy));
    key.add(kinds, arguments);
    if (watcher) {
      const std::string watched = bytes_of(call_with(watcher, args, kinds.size()).get());
      key.add(watched.data(), watched.size());
    }
    auto choice = engine::cache.get<Choice>(key, [&] {
      const std::shared_ptr<Choice> made(new Choice, Choice::drop);
      const Ref answer = call_with(choose, args, kinds.size());
      PyObject *runner, *record, *current_device;
      parse(answer.get(), "OOOl", &runner, &record, &current_device, &made->device_index);
      made->runner = Ref::to(runner);
      made->record = Ref::to(record);
      made->current_device = Query(current_device);
      return made;
    });
    Choice::destroy_dropped();
    return choice;
  }
};

inline Ref site_run(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  const Site& site = Object<Site>::of(self);
  site.require(count);
  Arguments arguments(site.host());
  if (arguments.read(site.kinds, args)) return site.run(args, arguments);
  return call_with(site.irregular, args, count);
}

inline Ref site_watch(PyObject* self, PyObject* args) {
  Site& site = Object<Site>::of(self);
  PyObject* watcher;
  parse(args, "O", &watcher);
  if (!site.watcher) site.watcher = Ref::to(watcher);
  return none();
}

inline PyMethodDef site_methods[] = {
    method<site_run>("run"), method<with_tuple<site_watch>>("watch"), {}};

inline Ref make_site(PyObject*, PyObject* args) {
  static uint64_t sites = 0;
  PyObject *host, *kinds, *choose, *irregular;
  parse(args, "O!SOO", Object<Host>::type, &host, &kinds, &choose, &irregular);
  if (PyBytes_Size(kinds) > OPFORGE_MAX_ARGUMENTS) {
    return checked(PyErr_Format(PyExc_ValueError, "too many parameters"));
  }
  Ref self = Object<Site>::create();
  Object<Site>::of(self.get()) = {++sites,         bytes_of(kinds),    Ref::to(host),
                                  Ref::to(choose), Ref::to(irregular), Ref()};
  return self;
}

}  // namespace caller
