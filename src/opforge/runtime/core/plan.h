// A kernel's accepted plan for one kind of call, and the allocations and copies of a launch.
#pragma once

#include <atomic>
#include <vector>

#include "host.h"

namespace engine {

// One implementation of one operator.
struct Operation {
  std::string name, implementation;
  const OpforgeKernel* kernel = nullptr;  // Null if the host's `enter` does the work itself.
  bool strided = false;
  Kinds kinds;                     // Of the parameters that it takes, which may be the first few.
  std::vector<std::string> names;  // Of those, for messages.
  std::vector<int> bounded;        // The outputs, by their number, whose lengths it reports.
  OpforgeDevice device{};

  Failure failure(const char* phase, const std::string& reason) const {
    return Failure(name + " failed in the " + phase + " of " + implementation + ": " +
                   (reason.empty() ? "it gave no reason" : reason));
  }
};

// A tensor as the kernel was told of it. Launches use this, which no other thread can resize.
struct Slot {
  int value;
  std::vector<int64_t> shape, strides;
  OpforgeDType dtype;
  int alignment;
  uint64_t bytes;
  bool written, contiguous, copied = false;  // `contiguous` is of the caller's tensor.

  Slot(int value, const OpforgeTensor& tensor, bool written)
      : value(value),
        shape(tensor.shape, tensor.shape + tensor.ndim),
        strides(tensor.strides, tensor.strides + tensor.ndim),
        dtype(tensor.dtype),
        alignment(alignment_of(tensor.data)),
        bytes((elements(tensor.shape, tensor.ndim) * dtype.bits * dtype.lanes + 7) / 8),
        written(written),
        contiguous(true) {
    const std::vector<int64_t> steps = dense();
    for (int axis = 0; bytes && axis < tensor.ndim; ++axis) {
      contiguous &= shape[axis] == 1 || strides[axis] == steps[axis];
    }
  }

  // Has the kernel see a fresh copy: contiguous, or with its axes in the order of a model's.
  // False if that would change nothing.
  bool copy(const Slot* model = nullptr) {
    const std::vector<int64_t> wanted = model ? dense_in(model->dim_order()) : dense();
    if (alignment >= fresh_alignment && strides == wanted) return false;
    strides = wanted;
    alignment = fresh_alignment;
    return copied = true;
  }

 private:
  std::vector<int64_t> dense() const {
    std::vector<int64_t> steps(shape.size());
    dense_strides(shape.data(), shape.size(), steps.data());
    return steps;
  }

  std::vector<int64_t> dense_in(const std::vector<size_t>& order) const {
    std::vector<int64_t> steps(shape.size());
    int64_t step = 1;
    for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
      steps[*axis] = step;
      step *= std::max<int64_t>(shape[*axis], 1);
    }
    return steps;
  }

  // As a contract's Tensor.dim_order is: an axis with no place in memory stays where it is.
  std::vector<size_t> dim_order() const {
    const auto is_placed = [&](size_t axis) { return shape[axis] != 1 && strides[axis] != 0; };
    std::vector<size_t> placed, order;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (is_placed(axis)) placed.push_back(axis);
    }
    std::stable_sort(placed.begin(), placed.end(),
                     [&](size_t one, size_t other) { return strides[one] > strides[other]; });
    for (size_t axis = 0, next = 0; axis < shape.size(); ++axis) {
      order.push_back(is_placed(axis) ? placed[next++] : axis);
    }
    return order;
  }
};

class Plan : public std::enable_shared_from_this<Plan> {
 public:
  const Operation operation;

  // `call` holds the arguments that the operation takes, then the outputs, then their lengths.
  // Only the alignment of an address is read. Bits of `copies` name values to copy from the start.
  // Gives null, and a reason, if the kernel declines.
  static std::shared_ptr<const Plan> make(Operation operation, const Arguments& call, int threads,
                                          std::string& reason, uint64_t copies = 0) {
    const std::shared_ptr<Plan> plan(new Plan(std::move(operation), call));
    plan->copy(copies);
    const OpforgeKernel* kernel = plan->operation.kernel;
    for (int round = 0; kernel && kernel->plan; ++round) {
      Frame frame;
      plan->describe(call, frame, true);
      frame.context.use({threads});
      OpforgePlan answer{sizeof answer, 0, 0, 0, nullptr};
      const int32_t status = kernel->plan(&frame.context, frame.values, &answer);
      if (status == OPFORGE_OK) {
        plan->accepted_ = answer;
        break;
      }
      reason = frame.context.text;
      if (status == OPFORGE_DECLINED) return nullptr;
      if (status != OPFORGE_COPY) throw plan->operation.failure("plan", reason);
      if (round == 2 * OPFORGE_MAX_ARGUMENTS) {
        throw plan->operation.failure("plan", "it keeps asking for copies in different orders");
      }
      if (!plan->copy(answer.copy_mask, answer.copy_like)) {
        throw plan->operation.failure("plan",
                                      "it asked for a copy of what is a fresh tensor already");
      }
    }
    return plan;
  }

  ~Plan() {
    if (accepted_.state && operation.kernel->release) operation.kernel->release(accepted_.state);
  }

  const std::vector<Slot>& slots() const { return slots_; }
  size_t given() const { return given_; }  // How many of the slots are arguments.
  int outputs() const { return values_.size() - operation.kinds.size() - operation.bounded.size(); }
  uint64_t workspace_bytes() const { return accepted_.workspace_bytes; }
  bool overwrites() const { return overwrites_; }
  // Whether the kernel is all that a launch runs, so that its frame can be launched again.
  bool is_plain() const { return operation.kernel && !copies_ && operation.bounded.empty(); }

  // The arguments must be laid out as they were planned. The outputs are left in `frame.own`.
  void launch(Host& host, const Arguments& arguments, Frame& frame) const {
    if (arguments.tensors.size() != given_) {
      throw Failure(operation.name + ": these are not the tensors that were planned");
    }
    if (overwrites_) refuse_overlap(arguments);
    gather(host, arguments, frame);
    describe(arguments, frame, false);
    frame.context.use(host.threads());
    frame.context.stream = host.stream();
    // The default stream cannot be captured. Nothing says when a graph dies, so the state that it
    // may use never does.
    if (accepted_.state && frame.context.stream && !pinned_ && host.capturing()) {
      if (!pinned_.exchange(true)) new std::shared_ptr<const Plan>(shared_from_this());
    }
    check(host.enter(*this, frame), frame);
    for (size_t i = 0; copies_ && i < slots_.size(); ++i) {
      const Slot& slot = slots_[i];
      if (slot.copied && slot.written) host.copy(frame.own[i], frame.seen[i], slot.bytes);
    }
    if (!operation.bounded.empty()) shorten(host, frame);
  }

  int32_t enter(Frame& frame) const {
    return operation.kernel->launch(&frame.context, frame.values, accepted_.state);
  }

  void check(int32_t status, const Frame& frame) const {
    if (status != OPFORGE_OK) throw operation.failure("launch", frame.context.text);
  }

 private:
  Plan(Operation what, const Arguments& call)
      : operation(std::move(what)), values_(call.values, call.values + call.count) {
    for (int index = 0; index < call.count; ++index) {
      const bool argument = index < static_cast<int>(operation.kinds.size());
      const bool written = !argument || operation.kinds[index] & written_flag;
      for (int64_t left = tensors_in(values_[index]); left > 0; --left) {
        Slot& slot = slots_.emplace_back(index, call.tensors[slots_.size()], written);
        given_ += argument;
        overwrites_ |= argument && written;
        if (slot.alignment * 8 < slot.dtype.bits || !(operation.strided || slot.contiguous)) {
          copies_ |= slot.copy();
        }
      }
    }
  }

  bool copy(uint64_t mask, uint32_t like = 0) {
    const bool known = like && like <= values_.size() && values_[like - 1].kind == OPFORGE_TENSOR;
    const Slot* model = known ? &slots_[first_slot(like - 1)] : nullptr;
    bool changed = false;
    for (Slot& slot : slots_) {
      if (!(mask >> slot.value & 1)) continue;
      if (like && !(model && model->shape.size() == slot.shape.size())) {
        throw operation.failure("plan", "copy_like needs one tensor with as many axes as the copy");
      }
      changed |= slot.copy(model);
    }
    copies_ |= changed;
    return changed;
  }

  void gather(Host& host, const Arguments& arguments, Frame& frame) const {
    size_t requests = 0;
    for (size_t i = 0; i < slots_.size(); ++i) {
      frame.own.push_back(i < given_ ? Buffer{arguments.tensors[i].data, arguments.handles[i]}
                                     : host.allocate(requests++, slots_[i].bytes));
    }
    if ((frame.context.workspace_bytes = accepted_.workspace_bytes)) {
      frame.context.workspace = host.allocate(requests++, accepted_.workspace_bytes).data;
    }
    for (size_t i = 0; i < slots_.size(); ++i) {
      const Slot& slot = slots_[i];
      frame.seen.push_back(slot.copied ? host.allocate(requests++, slot.bytes) : frame.own[i]);
      if (slot.copied && i < given_) host.copy(frame.seen[i], frame.own[i], slot.bytes);
    }
  }

  // Writes the values in the ABI's form. A plan sees no memory, and nothing that is launch-only.
  void describe(const Arguments& arguments, Frame& frame, bool planning) const {
    frame.context.device = operation.device;
    OpforgeTensor* tensors = frame.tensors.extend(slots_.size());
    size_t next = 0;
    for (size_t index = 0; index < values_.size(); ++index) {
      OpforgeValue& value = frame.values[index] = values_[index];
      if (value.kind == OPFORGE_TENSOR || value.kind == OPFORGE_TENSORS) {
        value.as.tensor = tensors + next;
        value.alignment = OPFORGE_MAX_ALIGNMENT;
      } else if (index < operation.kinds.size()) {
        const bool hidden = planning && operation.kinds[index] & launch_only_flag;
        value = hidden ? OpforgeValue{} : arguments.values[index];
      }
      for (int64_t left = tensors_in(values_[index]); left > 0; --left, ++next) {
        const Slot& slot = slots_[next];
        void* data = planning ? nullptr : frame.seen[next].data;
        const int32_t ndim = slot.shape.size();
        tensors[next] = {
            data, operation.device, ndim, slot.dtype, slot.shape.data(), slot.strides.data(), 0};
        value.alignment = std::min(value.alignment, slot.alignment);
      }
    }
  }

  // Only contiguous tensors are compared, and the very same memory is allowed.
  void refuse_overlap(const Arguments& arguments) const {
    struct Range {
      uintptr_t begin, end;
      const Slot* slot;
    };
    Small<Range> ranges;
    for (size_t i = 0; i < given_; ++i) {
      const uintptr_t begin = reinterpret_cast<uintptr_t>(arguments.tensors[i].data);
      const Slot& slot = slots_[i];
      if (slot.contiguous && slot.bytes) ranges.push_back({begin, begin + slot.bytes, &slot});
    }
    std::sort(ranges.begin(), ranges.end(), [](auto& a, auto& b) { return a.begin < b.begin; });
    for (const Range* one = ranges.begin(); one != ranges.end(); ++one) {
      for (const Range* two = one + 1; two != ranges.end() && two->begin < one->end; ++two) {
        const Slot *written = one->slot, *other = two->slot;
        if (!written->written) std::swap(written, other);
        if (!written->written || (one->begin == two->begin && one->end == two->end)) continue;
        throw Failure(operation.name + ": " + name_of(*written) + " is overwritten and overlaps " +
                          name_of(*other),
                      Failure::caller, "pass " + name_of(*other) + ".clone()");
      }
    }
  }

  std::string name_of(const Slot& slot) const {
    const std::string& name = operation.names[slot.value];
    if (values_[slot.value].kind != OPFORGE_TENSORS) return name;
    return name + "[" + std::to_string(&slot - &slots_[first_slot(slot.value)]) + "]";
  }

  size_t first_slot(int value) const {
    const auto is_before = [value](const Slot& slot) { return slot.value < value; };
    return std::partition_point(slots_.begin(), slots_.end(), is_before) - slots_.begin();
  }

  void shorten(Host& host, Frame& frame) const {
    size_t size = slots_.size() - operation.bounded.size();
    for (const int output : operation.bounded) {
      const size_t slot = first_slot(operation.kinds.size() + output);
      const int64_t length = host.read_length(frame.own[size++]), bound = slots_[slot].shape[0];
      if (length < 0 || length > bound) {
        throw operation.failure("launch", "it reported a length of " + std::to_string(length) +
                                              " for an output of at most " + std::to_string(bound));
      }
      host.shorten(frame.own[slot], length);
    }
  }

  std::vector<OpforgeValue> values_;  // Only their kinds and lengths are read.
  std::vector<Slot> slots_;           // One for each tensor among them.
  size_t given_ = 0;
  bool overwrites_ = false, copies_ = false;
  OpforgePlan accepted_{};
  mutable std::atomic<bool> pinned_{false};
};

inline int32_t Host::enter(const Plan& plan, Frame& frame) { return plan.enter(frame); }

}  // namespace engine
