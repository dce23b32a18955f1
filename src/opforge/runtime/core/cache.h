// The one bounded LRU of choices, keyed on everything that a choice may depend on.
#pragma once

#include <pthread.h>

#include <list>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "arguments.h"

namespace engine {

// Every part of varying size is preceded by its length, so that two calls never share a key.
class Key {
 public:
  // Keys of different owners never meet. Scripts are 0.
  explicit Key(uint64_t owner) { add(owner); }

  void add(uint64_t word) { words_.push_back(word); }

  void add(const void* data, size_t bytes) {
    add(bytes);
    if (bytes == 0) return;
    uint64_t* room = words_.extend((bytes + 7) / 8);
    words_.end()[-1] = 0;
    std::memcpy(room, data, bytes);
  }

  void add(const Kinds& kinds, const Arguments& arguments) {
    const OpforgeTensor* tensor = arguments.tensors.begin();
    for (int index = 0; index < arguments.count; ++index) {
      const OpforgeValue& value = arguments.values[index];
      if (kinds[index] & launch_only_flag) {
        add(value.kind);
        continue;
      }
      // A list's items count only as far as they decide a copy. Otherwise a long one, whose
      // addresses change from call to call, would never be met twice.
      int least = OPFORGE_MAX_ALIGNMENT;
      add(uint64_t(value.length) << 8 | value.kind);
      for (int64_t left = tensors_in(value); left > 0; --left, ++tensor) {
        least = alignment_of(tensor->data, least);
        add(*tensor);
      }
      if (tensors_in(value)) {
        add(least);
      } else if (value.kind == OPFORGE_STRING) {
        add(value.as.text, value.length);
      } else if (value.kind == OPFORGE_INTS || value.kind == OPFORGE_FLOATS) {
        add(value.as.integers, value.length * sizeof(int64_t));
      } else {
        add(value.as.integer);  // A float's bits too: -0.0 is not 0.0.
      }
    }
  }

  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_.begin()), words_.size() * sizeof(uint64_t)};
  }

 private:
  void add(const OpforgeTensor& tensor) {
    uint64_t* word = words_.extend(2 + 2 * tensor.ndim);
    *word++ = uint64_t(tensor.ndim) << 48 |
              uint64_t(alignment_of(tensor.data, fresh_alignment)) << 32 |
              uint64_t(tensor.dtype.lanes) << 16 | tensor.dtype.code << 8 | tensor.dtype.bits;
    *word++ = uint64_t(tensor.device.type) << 32 | uint32_t(tensor.device.index);
    for (int axis = 0; axis < tensor.ndim; ++axis) {
      *word++ = tensor.shape[axis];
      *word++ = tensor.strides[axis];
    }
  }

  Small<uint64_t, 128> words_;
};

// Any thread may use this. Choosing, and dropping a choice, happen outside the lock, since either
// can come back in here. A running call holds its own reference.
class Cache {
 public:
  struct Info {
    size_t hits, misses, size, capacity;
  };

  Cache() {
    static std::mutex& mutex = mutex_;
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  }

  // A choice is whatever the key's owner keeps. `on_miss` gives a shared_ptr to one, or throws.
  template <typename Choice, typename OnMiss>
  std::shared_ptr<const Choice> get(const Key& key, OnMiss on_miss) {
    std::unique_lock lock(mutex_);
    if (const auto found = places_.find(key.bytes()); found != places_.end()) {
      ++hits_;
      recent_.splice(recent_.begin(), recent_, found->second);
      return std::static_pointer_cast<const Choice>(found->second->choice);
    }
    ++misses_;
    const uint64_t generation = generation_;
    lock.unlock();
    const std::shared_ptr<const Choice> choice = on_miss();
    insert(key, choice, generation);
    return choice;
  }

  Info info() {
    const std::lock_guard lock(mutex_);
    return {hits_, misses_, recent_.size(), capacity_};
  }

  // Also drops every choice, and those that are being made.
  void resize(size_t capacity) {
    Recent dropped;
    const std::lock_guard lock(mutex_);
    capacity_ = capacity;
    ++generation_;
    places_.clear();
    dropped.swap(recent_);
  }

 private:
  struct Entry {
    std::string key;
    std::shared_ptr<const void> choice;
  };
  using Recent = std::list<Entry>;

  void insert(const Key& key, std::shared_ptr<const void> choice, uint64_t generation) {
    Recent dropped;
    const std::lock_guard lock(mutex_);
    if (generation != generation_ || places_.count(key.bytes())) return;
    recent_.push_front({std::string(key.bytes()), std::move(choice)});
    places_.emplace(recent_.front().key, recent_.begin());
    if (recent_.size() > capacity_) {
      places_.erase(recent_.back().key);
      dropped.splice(dropped.end(), recent_, std::prev(recent_.end()));
    }
  }

  std::mutex mutex_;
  Recent recent_;
  std::unordered_map<std::string_view, Recent::iterator> places_;
  size_t hits_ = 0, misses_ = 0, capacity_ = 0;
  uint64_t generation_ = 0;
};

// Never destroyed: a device's runtime may have shut down before static destructors run.
inline Cache& cache = *new Cache;

}  // namespace engine
