// Records launches with their memory, and repeats them with no lookup, allocation or Python.
#pragma once

#include "site.h"

namespace caller {

struct Tape {
  // A launch, or else a Python call.
  struct Step {
    Thunk noted;
    Ref site, args, plan, record;
    std::optional<Arguments> arguments;
    std::optional<Launch> launch;
  };
  std::vector<std::unique_ptr<Step>> steps;
  bool is_whole = true;

  std::vector<const Ref*> held() const { return {}; }
};

inline Ref tape_run(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  if (count-- == 0 || !Object<Site>::is(*args)) {
    return checked(PyErr_Format(PyExc_TypeError, "expected a site"));
  }
  Tape& tape = Object<Tape>::of(self);
  auto step = std::make_unique<Tape::Step>();
  step->site = Ref::to(*args++);
  const Site& site = Object<Site>::of(step->site.get());
  site.require(count);
  step->args = tuple_of(args, count);
  Arguments& arguments = step->arguments.emplace(site.host());
  const auto launch = [&](const Choice& choice) {
    const Plan* plan =
        Object<Plan>::is(choice.runner.get()) ? &Object<Plan>::of(choice.runner.get()) : nullptr;
    if (!plan || !plan->core->is_plain()) return site.launch(choice, args, arguments);
    step->plan = choice.runner;
    step->record = choice.record;
    return step->launch.emplace(*plan).run(arguments, args);
  };
  Ref result = arguments.read(site.kinds, args) ? site.run(args, arguments, launch)
                                                : call_with(site.irregular, args, count);
  tape.is_whole &= step->launch.has_value();
  if (tape.is_whole) tape.steps.push_back(std::move(step));
  return result;
}

inline Ref tape_note(PyObject* self, PyObject* pair) {
  auto step = std::make_unique<Tape::Step>();
  step->noted = Thunk(pair);
  return Object<Tape>::of(self).steps.emplace_back(std::move(step))->noted();
}

inline Ref tape_replay(PyObject* self, PyObject* const*, Py_ssize_t) {
  Tape& tape = Object<Tape>::of(self);
  if (!tape.is_whole) return none();
  Ref records = checked(PyList_New(0));
  for (auto step = tape.steps.begin(), end = tape.steps.end(); step != end;) {
    if (!(*step)->launch) {
      (*step++)->noted();
      continue;
    }
    const auto first = step;
    const engine::Threads threads = (*step)->launch->threads();
    const Plan* plan = nullptr;
    int32_t status = OPFORGE_OK;
    PyThreadState* thread = PyEval_SaveThread();
    for (; status == OPFORGE_OK && step != end && (*step)->launch; ++step) {
      plan = &Object<Plan>::of((*step)->plan.get());
      (*step)->launch->frame.context.use(threads);
      status = plan->core->enter((*step)->launch->frame);
    }
    PyEval_RestoreThread(thread);
    if (status != OPFORGE_OK) {
      plan->raise(plan->core->operation.failure("launch", step[-1]->launch->frame.context.text));
    }
    for (auto ran = first; ran != step; ++ran) {
      if (PyList_Append(records.get(), (*ran)->record.get()) < 0) throw Raised();
    }
  }
  return records;
}

inline PyMethodDef tape_methods[] = {method<tape_run>("run"),
                                     method<with_tuple<tape_note>>("note"),
                                     method<tape_replay>("replay"),
                                     {}};

inline Ref make_tape(PyObject*, PyObject* const*, Py_ssize_t) { return Object<Tape>::create(); }

}  // namespace caller
