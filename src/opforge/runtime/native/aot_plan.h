// A script, planned for buffers of one shape and alignment.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <memory>
#include <new>

#include "aot_pool.h"
#include "aot_script.h"

namespace aot {

constexpr OpforgeDevice host_memory{1, 0};
constexpr int fresh_alignment = 64;

inline int alignment_of(const void* address) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(address) | fresh_alignment;
  return bits & -bits;
}

class Plan {
 public:
  Plan(std::string_view text, const Buffers& buffers)
      : script_(text, buffers.count), layouts_(script_.entries.size()) {
    for (size_t i = 0; i < layouts_.size(); ++i) {
      const Entry& entry = script_.entries[i];
      if (entry.kind == OPFORGE_TENSOR) layouts_[i].read(entry, buffers);
    }
    std::string reasons;
    for (const Library& library : script_.libraries) {
      library_ = &library;
      kernel_ = find_kernel();
      // Python planned this call with fresh tensors, so that is what to fall back on.
      for (const bool realign : {false, true}) {
        Context context(host_memory, script_.threads);
        if (try_plan(context, buffers, realign)) return;
        if (realign) reasons += "; " + library.id + ": " + context.message;
      }
    }
    throw std::runtime_error(script_.name + ": no implementation can take this call" + reasons);
  }

  Plan(const Plan&) = delete;
  ~Plan() {
    if (accepted_.state && kernel_->release) kernel_->release(accepted_.state);
  }

  void launch(const Buffers& buffers) const {
    OpforgeValue values[OPFORGE_MAX_ARGUMENTS];
    OpforgeTensor tensors[OPFORGE_MAX_ARGUMENTS];
    const Memory spare = allocate(spare_bytes_);
    for (size_t i = 0; i < layouts_.size(); ++i) {
      const Entry& entry = script_.entries[i];
      const Layout& layout = layouts_[i];
      if (entry.kind != OPFORGE_TENSOR) {
        values[i] = entry.slot < 0 ? planned_value(i) : launch_only_value(entry, buffers);
        continue;
      }
      tensors[i] = layout.tensor;
      tensors[i].data = layout.staged ? spare.get() + layout.offset : buffers.data[entry.slot];
      if (entry.origin >= 0) layout.copy(tensors[i].data, buffers.data[entry.origin]);
      if (layout.staged && entry.origin < 0 && !entry.written) {
        layout.copy(tensors[i].data, buffers.data[entry.slot]);
      }
      values[i] = {OPFORGE_TENSOR, layout.alignment, 0, {&tensors[i]}};
    }
    drop_newer(values);

    Context context(host_memory, script_.threads);
    context.raw.workspace = accepted_.workspace_bytes ? spare.get() : nullptr;
    context.raw.workspace_bytes = accepted_.workspace_bytes;
    if (kernel_->launch(&context.raw, values, accepted_.state) != OPFORGE_OK) {
      throw failure("launch", context.message);
    }

    for (size_t i = 0; i < layouts_.size(); ++i) {
      const Entry& entry = script_.entries[i];
      if (layouts_[i].staged && entry.written) {
        layouts_[i].copy(buffers.data[entry.slot], tensors[i].data);
      }
      if (entry.bounded >= 0) check_length(tensors[i], buffers.shapes[entry.bounded][0]);
    }
  }

 private:
  struct Layout {
    OpforgeTensor tensor{};
    std::vector<int64_t> shape, strides;
    uint64_t bytes = 0;
    int alignment = 0;
    bool staged = false;  // The kernel gets an aligned copy, at this offset in the spare memory.
    uint64_t offset = 0;

    void read(const Entry& entry, const Buffers& buffers) {
      const int rank = buffers.ranks[entry.slot];
      shape.assign(buffers.shapes[entry.slot], buffers.shapes[entry.slot] + rank);
      strides.assign(rank, 1);
      for (int axis = rank - 1; axis > 0; --axis) {
        strides[axis - 1] = strides[axis] * std::max<int64_t>(shape[axis], 1);
      }
      tensor = {nullptr, host_memory, rank, entry.dtype, shape.data(), strides.data(), 0};
      bytes = buffers.elements(entry.slot) * (entry.dtype.bits / 8);
    }

    void copy(void* to, const void* from) const {
      if (bytes > 0) std::memcpy(to, from, bytes);
    }
  };

  struct Free {
    void operator()(char* memory) const {
      ::operator delete(memory, std::align_val_t{fresh_alignment});
    }
  };
  using Memory = std::unique_ptr<char, Free>;

  static Memory allocate(uint64_t bytes) {
    if (bytes == 0) return nullptr;
    return Memory(static_cast<char*>(::operator new(bytes, std::align_val_t{fresh_alignment})));
  }

  static uint64_t padded(uint64_t bytes) {
    return (bytes + fresh_alignment - 1) / fresh_alignment * fresh_alignment;
  }

  // Only a library that Python has loaded, and so checked: a saved graph cannot bring its own.
  const OpforgeKernel* find_kernel() const {
    void* handle = dlopen(library_->path.c_str(), RTLD_NOW | RTLD_NOLOAD);
    void* entry = handle ? dlsym(handle, "opforge_kernel") : nullptr;
    if (!entry) throw failure("plan", "the graph comes from another process; compile it again");
    return reinterpret_cast<const OpforgeKernel* (*)()>(entry)();
  }

  bool try_plan(Context& context, const Buffers& buffers, bool realign) {
    OpforgeValue values[OPFORGE_MAX_ARGUMENTS];
    for (size_t i = 0; i < layouts_.size(); ++i) {
      const Entry& entry = script_.entries[i];
      if (entry.kind == OPFORGE_TENSOR) {
        Layout& layout = layouts_[i];
        const int found = alignment_of(buffers.data[entry.slot]);
        layout.staged = found < (realign ? fresh_alignment : entry.dtype.bits / 8);
        layout.alignment = layout.staged ? fresh_alignment : found;
      }
      values[i] = planned_value(i);
    }
    drop_newer(values);

    OpforgePlan answer{};
    answer.size = sizeof answer;
    const int32_t status = kernel_->plan ? kernel_->plan(&context.raw, values, &answer) : 0;
    if (status == OPFORGE_DECLINED || status == OPFORGE_COPY) return false;
    if (status != OPFORGE_OK) throw failure("plan", context.message);

    accepted_ = answer;
    spare_bytes_ = padded(answer.workspace_bytes);
    for (Layout& layout : layouts_) {
      layout.offset = spare_bytes_;
      if (layout.staged) spare_bytes_ += padded(layout.bytes);
    }
    return true;
  }

  // Moves the outputs down over the arguments that the kernel does not have.
  void drop_newer(OpforgeValue* values) const {
    if (library_->taken == script_.arguments) return;
    std::copy(values + script_.arguments, values + layouts_.size(), values + library_->taken);
  }

  OpforgeValue planned_value(size_t index) const {
    const Entry& entry = script_.entries[index];
    if (entry.kind == OPFORGE_TENSOR) {
      return {OPFORGE_TENSOR, layouts_[index].alignment, 0, {&layouts_[index].tensor}};
    }
    if (entry.slot >= 0) return {};
    return scalar_value(entry.kind, entry.words.data(), entry.bytes);
  }

  static OpforgeValue launch_only_value(const Entry& entry, const Buffers& buffers) {
    const int64_t count = buffers.elements(entry.slot);
    const int64_t bytes = entry.kind == OPFORGE_STRING ? count - 1 : count * sizeof(int64_t);
    return scalar_value(entry.kind, buffers.data[entry.slot], bytes);
  }

  void check_length(const OpforgeTensor& size, int64_t bound) const {
    const int64_t length = *static_cast<const int64_t*>(size.data);
    if (length >= 0 && length <= bound) return;
    throw failure("launch", "it reported a length of " + std::to_string(length) +
                                " for an output of at most " + std::to_string(bound));
  }

  std::runtime_error failure(const std::string& phase, const std::string& reason) const {
    return std::runtime_error(script_.name + " failed in the " + phase + " of " + library_->id +
                              ": " + (reason.empty() ? "it gave no reason" : reason));
  }

  const Script script_;
  std::vector<Layout> layouts_;
  const Library* library_ = nullptr;
  const OpforgeKernel* kernel_ = nullptr;
  OpforgePlan accepted_{};
  uint64_t spare_bytes_ = 0;  // The workspace, then the staged tensors.
};

}  // namespace aot
