// A script: bytes that say what to call, and with what. runtime/script.py writes them.
#pragma once

#include <string_view>
#include <vector>

#include "host.h"

namespace engine {

constexpr int64_t script_format = 2;

// One of the kernel's values, or one tensor of the list before it. A slot is an index into the
// framework's buffers, or -1.
struct Entry {
  int64_t kind;     // With launch_only_flag, perhaps.
  int64_t slot;     // A tensor's memory, or that of a launch-only value.
  int64_t origin;   // What an overwritten tensor starts as a copy of.
  int64_t bounded;  // The slot of the output whose length this tensor reports.
  bool written;
  OpforgeDType dtype;
  std::vector<int64_t> words;  // Any other value, padded with zeros. For a list, its length.
  int64_t bytes;
  std::vector<Entry> items;
};

struct Library {
  std::string id, path;
  int64_t taken;  // Fewer than the script's arguments, if it was compiled for an earlier contract.
};

class Script {
 public:
  std::string name;
  int threads;
  int64_t arguments;               // How many entries come before the outputs.
  std::vector<Library> libraries;  // In the policy's order.
  std::vector<Entry> entries;

  Script(std::string_view text, int slots) : rest_(text), slots_(slots) {
    check(number() == script_format);
    threads = number();
    arguments = number();
    name = bytes();
    for (int64_t left = number(); left > 0; --left) {
      libraries.push_back({std::string(bytes()), std::string(bytes()), number()});
      check(libraries.back().taken >= 0 && libraries.back().taken <= arguments);
    }
    for (int64_t left = number(); left > 0; --left) entries.push_back(entry());
    check(threads > 0 && entries.size() <= OPFORGE_MAX_ARGUMENTS);
    check(arguments <= static_cast<int64_t>(entries.size()));
  }

 private:
  static void check(bool holds) {
    if (!holds) throw Failure("this graph was made by another opforge; compile it again");
  }

  std::string_view take(uint64_t count) {
    check(count <= rest_.size());
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  int64_t number() {
    int64_t value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  int64_t slot() {
    const int64_t value = number();
    check(value >= -1 && value < slots_);
    return value;
  }

  std::string_view bytes() { return take(number()); }

  Entry entry() {
    Entry read{number(), slot(), slot(), slot(), number() != 0, {}, {}, 0, {}};
    read.dtype = {uint8_t(number()), uint8_t(number()), 1};
    check(read.kind != OPFORGE_TENSOR || read.slot >= 0);
    const std::string_view payload = bytes();
    read.bytes = payload.size();
    read.words.resize(payload.size() / sizeof(int64_t) + 1);
    std::memcpy(read.words.data(), payload.data(), payload.size());
    for (int64_t left = read.kind == OPFORGE_TENSORS ? read.words[0] : 0; left > 0; --left) {
      read.items.push_back(entry());
    }
    return read;
  }

  std::string_view rest_;
  int slots_;
};

}  // namespace engine
