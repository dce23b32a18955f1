// The functions through which MindSpore's AOT custom operators reach every kernel library.
//
// MindSpore launches on threads of its own and long after the call, so a launch needs no Python:
// its first input is a script that says all that the shapes do not.
#pragma once

#include <list>
#include <unordered_map>

#include "aot_plan.h"

namespace aot {

// The most recently used plans. A running launch keeps its own alive.
class Plans {
 public:
  std::shared_ptr<const Plan> get(const Buffers& buffers) {
    const std::string_view script(static_cast<const char*>(buffers.data[0]), buffers.elements(0));
    const std::string key = make_key(script, buffers);
    if (auto found = find(key)) return found;

    auto plan = std::make_shared<const Plan>(script, buffers);
    const std::lock_guard lock(mutex_);
    if (places_.count(key)) return plan;  // Another thread was quicker.
    recent_.emplace_front(key, plan);
    places_.emplace(recent_.front().first, recent_.begin());
    if (recent_.size() > capacity) {
      places_.erase(recent_.back().first);
      recent_.pop_back();
    }
    return plan;
  }

 private:
  static constexpr size_t capacity = 4096;
  using Recent = std::list<std::pair<std::string, std::shared_ptr<const Plan>>>;

  static std::string make_key(std::string_view script, const Buffers& buffers) {
    std::string key;
    key.reserve(script.size() + 40 * buffers.count);
    for (int slot = 0; slot < buffers.count; ++slot) {
      const int head[] = {buffers.ranks[slot],
                          slot ? alignment_of(buffers.data[slot]) : buffers.count};
      key.append(reinterpret_cast<const char*>(head), sizeof head);
      key.append(reinterpret_cast<const char*>(buffers.shapes[slot]), head[0] * sizeof(int64_t));
    }
    return key.append(script);
  }

  std::shared_ptr<const Plan> find(const std::string& key) {
    const std::lock_guard lock(mutex_);
    const auto found = places_.find(key);
    if (found == places_.end()) return nullptr;
    recent_.splice(recent_.begin(), recent_, found->second);
    return found->second->second;
  }

  std::mutex mutex_;
  Recent recent_;
  std::unordered_map<std::string_view, Recent::iterator> places_;
};

// Writes each result's rank and sizes and gives how many results there are, or writes a message
// and gives -1. frameworks/mindspore/resizing.py supplies it.
using ShapeRule = int (*)(const int* ranks, int64_t* const* shapes, void* reply, int64_t capacity);
inline std::atomic<ShapeRule> shape_rule{nullptr};

}  // namespace aot

// A failure is thrown: MindSpore shows an exception's text, but of a status only its number.
extern "C" OPFORGE_EXPORT int opforge_aot(int count, void** data, int* ranks, int64_t** shapes,
                                          const char** /*dtypes*/, void* /*stream*/,
                                          void* /*extra*/) {
  static aot::Plans& plans = *new aot::Plans;
  const aot::Buffers buffers{count, data, ranks, shapes};
  plans.get(buffers)->launch(buffers);
  return 0;
}

// For graphs whose shapes change. Before the script comes an empty tensor, whose shape tells the
// shape rule which call this is.
extern "C" OPFORGE_EXPORT int opforge_aot_open(int count, void** data, int* ranks, int64_t** shapes,
                                               const char**, void*, void*) {
  return opforge_aot(count - 1, data + 1, ranks + 1, shapes + 1, nullptr, nullptr, nullptr);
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
