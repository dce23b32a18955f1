// The engine for a framework that compiles graphs, and launches on threads of its own, long after
// the call and with buffers of its own. No Python runs then: a script describes the call.
#pragma once

#include <dlfcn.h>

#include "cache.h"
#include "plan.h"
#include "script.h"

namespace engine {

// The inputs and results of one call, as the framework hands them over. All are contiguous.
struct Buffers {
  int count;
  void* const* data;
  const int* ranks;
  const int64_t* const* shapes;
  // If given, the script is held to these. One of no bits stands for any.
  const OpforgeDType* dtypes = nullptr;

  int64_t elements(int slot) const { return engine::elements(shapes[slot], ranks[slot]); }
};

// Serves one launch, in the host's memory. For a device, override scratch, copy, stream, capturing
// and, if outputs may be bounded, read_length.
class BufferHost : public Host {
 public:
  explicit BufferHost(Buffers buffers, OpforgeDevice device = {1, 0})
      : buffers_(buffers), device_(device) {}

  void run(std::string_view text) {
    Key key(0);
    key.add(text.data(), text.size());
    key.add(&device_, sizeof device_);
    for (int slot = 0; slot < buffers_.count; ++slot) {
      key.add(alignment_of(buffers_.data[slot], fresh_alignment));
      key.add(buffers_.shapes[slot], buffers_.ranks[slot] * sizeof(int64_t));
    }
    const auto choice = cache.get<Choice>(key, [&] { return choose(text); });
    script_ = &choice->script;
    for (int index = 0; index < script_->arguments; ++index) start(script_->entries[index]);
    for (size_t index = script_->arguments; index < script_->entries.size(); ++index) {
      if (script_->entries[index].slot >= 0) results_.push_back(script_->entries[index].slot);
    }

    Arguments arguments;
    read(arguments, choice->plan->operation.kinds.size(), false);
    Frame frame;
    choice->plan->launch(*this, arguments, frame);
    for (size_t i = 0, slot = choice->plan->given(); i < results_.size(); ++i, ++slot) {
      const Buffer result{buffers_.data[results_[i]], nullptr};
      const uint64_t bytes = choice->plan->slots()[slot].bytes;
      if (frame.own[slot].data != result.data) copy(result, frame.own[slot], bytes);
    }
  }

 protected:
  // Aligned to fresh_alignment, and good until the launch has ended.
  virtual void* scratch(uint64_t bytes) {
    return scratch_.emplace_back(new Line[bytes / sizeof(Line) + 1]).get();
  }

  void copy(Buffer to, Buffer from, uint64_t bytes) override {
    if (bytes > 0) std::memcpy(to.data, from.data, bytes);
  }

  Threads threads() override { return {script_->threads}; }

 private:
  struct alignas(fresh_alignment) Line {
    char bytes[fresh_alignment];
  };

  struct Choice {
    Script script;
    std::shared_ptr<const Plan> plan;
  };

  Buffer allocate(size_t number, uint64_t bytes) final {
    void* own = number < results_.size() ? buffers_.data[results_[number]] : nullptr;
    const bool serves = own && alignment_of(own) >= fresh_alignment;
    return {serves ? own : scratch(bytes), nullptr};
  }

  // The script lists what the policy allows, in its order.
  std::shared_ptr<const Choice> choose(std::string_view text) {
    const auto choice = std::make_shared<Choice>(Choice{Script(text, buffers_.count), nullptr});
    script_ = &choice->script;
    std::string reasons, reason;
    for (const Library& library : script_->libraries) {
      Arguments call;
      read(call, library.taken, true);
      // Python planned this call with fresh tensors, so that is what to fall back on.
      for (const uint64_t copies : {uint64_t{0}, ~uint64_t{0}}) {
        choice->plan = Plan::make(operation(library), call, script_->threads, reason, copies);
        if (choice->plan) return choice;
      }
      reasons += "; " + library.id + ": " + reason;
    }
    throw Failure(script_->name + ": no implementation can take this call" + reasons);
  }

  Operation operation(const Library& library) const {
    Operation made{script_->name, library.id, nullptr, false, {}, {}, {}, device_};
    // Only a library that Python has loaded, and so checked: a saved graph cannot bring its own.
    void* handle = dlopen(library.path.c_str(), RTLD_NOW | RTLD_NOLOAD);
    void* symbol = handle ? dlsym(handle, "opforge_kernel") : nullptr;
    if (!symbol)
      throw made.failure("plan", "the graph comes from another process; compile it again");
    made.kernel = reinterpret_cast<const OpforgeKernel* (*)()>(symbol)();
    for (int index = 0; index < library.taken; ++index) {
      const Entry& entry = script_->entries[index];
      const bool launch_only = entry.kind != OPFORGE_TENSOR && entry.slot >= 0;
      made.kinds.push_back(entry.kind | launch_only * launch_only_flag |
                           entry.written * written_flag);
      made.names.push_back("argument " + std::to_string(index + 1));
    }
    const auto first = script_->entries.begin() + script_->arguments, end = script_->entries.end();
    for (auto size = first; size != end; ++size) {
      const auto is_bounded = [&](const Entry& each) { return each.slot == size->bounded; };
      if (size->bounded >= 0) made.bounded.push_back(std::find_if(first, end, is_bounded) - first);
    }
    return made;
  }

  // An overwritten tensor is a result that starts as its input, unless the two are one buffer.
  void start(const Entry& entry) {
    for (const Entry& item : entry.items) start(item);
    if (entry.origin < 0 || buffers_.data[entry.slot] == buffers_.data[entry.origin]) return;
    require(entry.origin, entry.dtype);
    copy({buffers_.data[entry.slot], nullptr}, {buffers_.data[entry.origin], nullptr},
         buffers_.elements(entry.slot) * entry.dtype.bits / 8);
  }

  // The first `taken` arguments and, for a plan, the outputs.
  void read(Arguments& call, size_t taken, bool planning) {
    for (size_t index = 0; index < script_->entries.size(); ++index) {
      const bool output = static_cast<int64_t>(index) >= script_->arguments;
      if (output ? !planning : index >= taken) continue;
      const Entry& entry = script_->entries[index];
      OpforgeValue& value = call.add(entry.kind & kind_mask);
      if (value.kind == OPFORGE_TENSOR) {
        call.add_tensor(tensor(entry, output, planning));
      } else if (value.kind == OPFORGE_TENSORS) {
        for (const Entry& item : entry.items) call.add_tensor(tensor(item, false, planning));
      } else if (entry.slot < 0) {
        read_scalar(value, entry.words.data(), entry.bytes);
      } else {
        require(entry.slot, {OPFORGE_CODE_FLOAT, 64, 1});
        const int64_t count = buffers_.elements(entry.slot);
        const int64_t bytes = value.kind == OPFORGE_STRING ? count - 1 : count * sizeof(int64_t);
        read_scalar(value, buffers_.data[entry.slot], bytes);
      }
    }
  }

  // A launch reads only the address.
  OpforgeTensor tensor(const Entry& entry, bool output, bool planning) {
    OpforgeTensor made{buffers_.data[entry.slot],
                       device_,
                       buffers_.ranks[entry.slot],
                       entry.dtype,
                       buffers_.shapes[entry.slot],
                       nullptr,
                       0};
    require(entry.slot, entry.dtype);
    if (!planning) return made;
    const intptr_t alignment = alignment_of(output ? nullptr : made.data, fresh_alignment);
    made.data = reinterpret_cast<void*>(alignment);
    made.strides = strides_.emplace_back(made.ndim).data();
    dense_strides(made.shape, made.ndim, strides_.back().data());
    return made;
  }

  void require(int slot, OpforgeDType stated) const {
    const OpforgeDType found = buffers_.dtypes ? buffers_.dtypes[slot] : OpforgeDType{};
    if (!found.bits || (found.code == stated.code && found.bits == stated.bits)) return;
    throw Failure(script_->name + ": the framework has cast an argument since it was checked");
  }

  // A string's bytes are followed by a NUL.
  static void read_scalar(OpforgeValue& value, const void* data, int64_t bytes) {
    if (value.kind == OPFORGE_STRING) {
      value.as.text = static_cast<const char*>(data);
      value.length = bytes;
    } else if (value.kind == OPFORGE_INTS || value.kind == OPFORGE_FLOATS) {
      value.as.integers = static_cast<const int64_t*>(data);
      value.length = bytes / sizeof(int64_t);
    } else if (value.kind != OPFORGE_NONE) {
      std::memcpy(&value.as, data, sizeof(int64_t));
    }
  }

  const Buffers buffers_;
  const OpforgeDevice device_;
  const Script* script_ = nullptr;
  Small<int> results_;  // The slot of each output that is present.
  std::vector<std::unique_ptr<Line[]>> scratch_;
  std::vector<std::vector<int64_t>> strides_;
};

}  // namespace engine
