// The functions through which MindSpore's AOT custom operators reach every kernel library.
//
// MindSpore launches on threads of its own and long after the call, so a launch needs no Python:
// its first input is a script that says all that the shapes do not.
#include "../../../runtime/core/buffers.h"

namespace aot {

// Writes each result's rank and sizes and gives how many results there are, or writes a message
// and gives -1. frameworks/mindspore/resizing.py supplies it.
using ShapeRule = int (*)(const int* ranks, int64_t* const* shapes, void* reply, int64_t capacity);
inline std::atomic<ShapeRule> shape_rule{nullptr};

// Those that mixed precision may cast an input to.
inline OpforgeDType read_dtype(std::string_view name) {
  if (name == "float32") return {OPFORGE_CODE_FLOAT, 32, 1};
  if (name == "float16") return {OPFORGE_CODE_FLOAT, 16, 1};
  if (name == "bfloat16") return {OPFORGE_CODE_BFLOAT, 16, 1};
  return {};
}

}  // namespace aot

// A failure is thrown: MindSpore shows an exception's text, but of a status only its number.
extern "C" OPFORGE_EXPORT int opforge_aot(int count, void** data, int* ranks, int64_t** shapes,
                                          const char** names, void* /*stream*/, void* /*extra*/) {
  const std::string_view script(static_cast<const char*>(data[0]), shapes[0][0]);
  engine::Small<OpforgeDType> dtypes;
  for (int slot = 0; slot < count; ++slot) dtypes.push_back(aot::read_dtype(names[slot]));
  engine::BufferHost({count, data, ranks, shapes, dtypes.begin()}).run(script);
  return 0;
}

// For graphs whose shapes change. Before the script comes an empty tensor, whose shape tells the
// shape rule which call this is.
extern "C" OPFORGE_EXPORT int opforge_aot_open(int count, void** data, int* ranks, int64_t** shapes,
                                               const char** names, void*, void*) {
  return opforge_aot(count - 1, data + 1, ranks + 1, shapes + 1, names + 1, nullptr, nullptr);
}

extern "C" OPFORGE_EXPORT void opforge_aot_set_shape_rule(aot::ShapeRule rule) {
  aot::shape_rule = rule;
}

// MindSpore finds this by its name. A vector is laid out alike under both of GCC's string ABIs.
extern "C" OPFORGE_EXPORT std::vector<std::vector<int64_t>> opforge_aot_openInferShape(
    int* ranks, int64_t** shapes, void* /*extra*/) {
  const aot::ShapeRule rule = aot::shape_rule;
  if (!rule) throw std::runtime_error("the graph comes from another process; compile it again");
  int64_t reply[1024];
  const int count = rule(ranks, shapes, reply, sizeof reply);
  if (count < 0) throw std::runtime_error(reinterpret_cast<const char*>(reply));
  std::vector<std::vector<int64_t>> results;
  for (const int64_t* rank = reply; static_cast<int>(results.size()) < count; rank += *rank + 1) {
    results.emplace_back(rank + 1, rank + 1 + *rank);
  }
  return results;
}
