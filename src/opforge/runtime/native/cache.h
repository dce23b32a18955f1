// The bounded LRU of choices, keyed on everything that a choice may depend on.
#pragma once

#include <cstring>
#include <list>
#include <unordered_map>

#include "arguments.h"

namespace caller {

// Every part of varying size is preceded by its length, so that two calls never share a key.
class Key {
 public:
  Key(int64_t site, int64_t watched, PyObject* policy, const Kinds& kinds,
      const Arguments& arguments) {
    words_.reserve(48);
    words_.push_back(site);
    words_.push_back(watched);
    add(PyBytes_AsString(policy), PyBytes_Size(policy));
    for (size_t i = 0; i < kinds.size(); ++i) {
      if (!(kinds[i] & launch_only_flag)) add(arguments.values[i]);
    }
    for (const uint64_t word : words_) hash_ = (hash_ ^ hash_ >> 29 ^ word) * 0x9E3779B97F4A7C15;
  }

  bool operator==(const Key& other) const { return words_ == other.words_; }

  struct Hash {
    size_t operator()(const Key& key) const noexcept { return key.hash_; }
  };

 private:
  void add(const void* data, size_t bytes) {
    words_.push_back(bytes);
    if (bytes == 0) return;
    const size_t start = words_.size();
    words_.resize(start + (bytes + 7) / 8);
    std::memcpy(&words_[start], data, bytes);
  }

  void add(const OpforgeValue& value) {
    words_.push_back(uint64_t(value.alignment) << 8 | value.kind);
    if (value.kind == OPFORGE_TENSOR) {
      const OpforgeTensor& tensor = *value.as.tensor;
      words_.push_back(uint64_t(tensor.device.type) << 32 | uint32_t(tensor.device.index));
      words_.push_back(uint64_t(tensor.ndim) << 32 | uint64_t(tensor.dtype.lanes) << 16 |
                       tensor.dtype.code << 8 | tensor.dtype.bits);
      for (int axis = 0; axis < tensor.ndim; ++axis) {
        words_.push_back(tensor.shape[axis]);
        words_.push_back(tensor.strides[axis]);
      }
    } else if (value.kind == OPFORGE_STRING) {
      add(value.as.text, value.length);
    } else if (value.kind == OPFORGE_INTS) {
      add(value.as.integers, value.length * sizeof(int64_t));
    } else {
      words_.push_back(value.as.integer);  // A float's bits too: -0.0 is not 0.0.
    }
  }

  std::vector<uint64_t> words_;
  uint64_t hash_ = 0;
};

struct Choice {
  Ref runner;          // A Plan, or any Python callable.
  Ref record;          // What a trace receives.
  Ref current_device;  // Null where there is only one device.
  long device_index = 0;
};

// The GIL guards this. Dropping a Choice can run Python code, which may come back in here, so
// choices leave the structure first and die afterwards. A running call holds its own copy.
class Cache {
 public:
  size_t hits = 0, misses = 0, capacity = 0;
  uint64_t generation = 0;

  size_t size() const { return entries_.size(); }

  bool find(const Key& key, Choice& choice) {
    const auto found = entries_.find(key);
    if (found == entries_.end()) {
      ++misses;
      return false;
    }
    ++hits;
    recent_.splice(recent_.begin(), recent_, found->second.place);
    choice = found->second.choice;
    return true;
  }

  void insert(Key key, const Choice& choice) {
    const auto [entry, added] = entries_.try_emplace(std::move(key), Entry{choice, {}});
    if (added) entry->second.place = recent_.insert(recent_.begin(), &entry->first);
    while (entries_.size() > capacity) {
      const auto evicted = entries_.extract(*recent_.back());
      recent_.pop_back();
    }
  }

  void clear() {
    ++generation;
    recent_.clear();
    const auto dropped = std::exchange(entries_, {});
  }

 private:
  struct Entry {
    Choice choice;
    std::list<const Key*>::iterator place;
  };
  std::unordered_map<Key, Entry, Key::Hash> entries_;
  std::list<const Key*> recent_;
};

// Never destroyed: a device's runtime may have shut down before static destructors run.
inline Cache& cache = *new Cache;

}  // namespace caller
