// opforge.runtime._caller: the compiled path of an eager call. _caller.pyi documents it.
#include "aot_bridge.h"
#include "site.h"

namespace caller {
namespace {

PyObject* cache_info(PyObject*, PyObject*) {
  return Py_BuildValue("nnnn", cache.hits, cache.misses, cache.size(), cache.capacity);
}

PyObject* clear_cache(PyObject*, PyObject*) {
  cache.clear();
  Py_RETURN_NONE;
}

PyObject* resize_cache(PyObject*, PyObject* capacity) {
  const size_t entries = PyLong_AsSize_t(capacity);
  if (PyErr_Occurred()) return nullptr;
  cache.capacity = entries;
  return clear_cache(nullptr, nullptr);
}

PyMethodDef functions[] = {{"attach", attach, METH_VARARGS, nullptr},
                           {"site", make_site, METH_VARARGS, nullptr},
                           {"plan", make_plan, METH_VARARGS, nullptr},
                           {"cache_info", cache_info, METH_NOARGS, nullptr},
                           {"clear_cache", clear_cache, METH_NOARGS, nullptr},
                           {"resize_cache", resize_cache, METH_O, nullptr},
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
  if (!Object<Plan>::define("opforge.runtime._caller.Plan", plan_methods) ||
      !Object<Site>::define("opforge.runtime._caller.Site", site_methods, site_traverse)) {
    return nullptr;
  }
  return PyModule_Create(&definition);
}
