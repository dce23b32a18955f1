// opforge.runtime._caller: the engine as Python sees it. _caller.pyi documents it.
// hatch_build.py compiles each framework's native front end into it, so that they share one cache.
#include "tape.h"

namespace caller {
namespace {

Ref cache_info(PyObject*, PyObject* const*, Py_ssize_t) {
  const engine::Cache::Info info = engine::cache.info();
  return checked(Py_BuildValue("nnnn", info.hits, info.misses, info.size, info.capacity));
}

Ref clear_cache(PyObject*, PyObject* const*, Py_ssize_t) {
  engine::cache.resize(engine::cache.info().capacity);
  Choice::destroy_dropped();
  return none();
}

Ref resize_cache(PyObject*, PyObject* args) {
  Py_ssize_t capacity;
  parse(args, "n", &capacity);
  engine::cache.resize(capacity);
  Choice::destroy_dropped();
  return none();
}

PyMethodDef functions[] = {method<with_tuple<make_host>>("host"),
                           method<with_tuple<make_site>>("site"),
                           method<with_tuple<make_plan>>("plan"),
                           method<make_tape>("tape"),
                           method<cache_info>("cache_info"),
                           method<clear_cache>("clear_cache"),
                           method<with_tuple<resize_cache>>("resize_cache"),
                           {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                          "opforge.runtime._caller",
                          nullptr,
                          -1,
                          functions,
                          nullptr,
                          nullptr,
                          nullptr,
                          nullptr};

}  // namespace
}  // namespace caller

PyMODINIT_FUNC PyInit__caller() {
  using namespace caller;
  static PyMethodDef no_methods[] = {{}};
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  if (!Object<Host>::define("opforge.runtime._caller.Host", no_methods) ||
      !Object<Plan>::define("opforge.runtime._caller.Plan", plan_methods) ||
      !Object<Site>::define("opforge.runtime._caller.Site", site_methods) ||
      !Object<Tape>::define("opforge.runtime._caller.Tape", tape_methods)) {
    return nullptr;
  }
  Ref module(PyModule_Create(&definition));
  for (const auto extend : extensions) {
    if (!module || !extend(module.get())) return nullptr;
  }
  return module.release();
}
