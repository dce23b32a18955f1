// Turns a C++ struct into a kernel library. Include the generated "op.h", which includes this.
//
//   template <typename T>
//   struct Scale {
//     static constexpr bool strided = false;        // optional
//     Status plan(const Args& args, Plan& plan);    // optional; members are the plan's state
//     Status launch(const Args& args, const Context& context) const;
//   };
//   OPFORGE_KERNEL(Scale, float, half, bfloat16)    // T is the dtype of the first tensor
#pragma once

#include <opforge/abi.h>
#include <opforge/args.h>
#include <opforge/dtype.h>
#include <stdarg.h>
#include <stdio.h>

#include <exception>

// Without this, a launch that forgets `return ok;` builds, and then crashes.
#pragma GCC diagnostic error "-Wreturn-type"

namespace opforge {

struct [[nodiscard]] Status {
  int32_t code;

  constexpr bool failed() const { return code != OPFORGE_OK; }
};

inline constexpr Status ok{OPFORGE_OK};

// Returns from the enclosing function unless the expression gives ok.
#define OPFORGE_TRY(...)                                                                   \
  do {                                                                                     \
    if (const ::opforge::Status status_ = (__VA_ARGS__); status_.failed()) return status_; \
  } while (false)

OPFORGE_ANYWHERE constexpr int64_t ceil_div(int64_t count, int64_t step) {
  return (count + step - 1) / step;
}

OPFORGE_ANYWHERE constexpr int64_t clamp(int64_t value, int64_t low, int64_t high) {
  return value < low ? low : value > high ? high : value;
}

// What plan and launch have in common.
class Phase {
 public:
  explicit Phase(const OpforgeContext* context) : context_(context) {}

  const OpforgeContext* raw() const { return context_; }
  int device_index() const { return context_->device.index; }
  int threads() const { return context_->threads; }

  // The call raises with this message; no other implementation is tried.
  __attribute__((format(printf, 2, 3))) Status fail(const char* format, ...) const {
    va_list values;
    va_start(values, format);
    vsnprintf(context_->message, context_->message_capacity, format, values);
    va_end(values);
    return {OPFORGE_FAILED};
  }

 protected:
  const OpforgeContext* context_;
};

class Plan : public Phase {
 public:
  Plan(const OpforgeContext* context, OpforgePlan* plan) : Phase(context), plan_(plan) {}

  void set_workspace(uint64_t bytes) { plan_->workspace_bytes = bytes; }

  // The next implementation gets the call, and the user can see this reason.
  __attribute__((format(printf, 2, 3))) Status decline(const char* format, ...) const {
    va_list values;
    va_start(values, format);
    vsnprintf(context_->message, context_->message_capacity, format, values);
    va_end(values);
    return {OPFORGE_DECLINED};
  }

  // For strided kernels: plan runs again, with a contiguous and aligned copy of this tensor.
  // What the kernel writes there is copied back. A list's tensors are copied only where need be.
  Status copy(const Input& tensor) { return copy_value(tensor.index()); }
  template <typename Tensor>
  Status copy(const Tensors<Tensor>& list) {
    return copy_value(list.index());
  }

  // The same, but with the axes in the memory order of another tensor's, such as channels-last.
  Status copy_like(const Input& tensor, const Input& model) {
    return copy_value(tensor.index(), model.index() + 1);
  }

 private:
  Status copy_value(int index, uint32_t like = 0) {
    if (plan_->copy_like != like) plan_->copy_mask = 0;  // One answer names one order.
    plan_->copy_like = like;
    plan_->copy_mask |= uint64_t{1} << index;
    return {OPFORGE_COPY};
  }

  OpforgePlan* plan_;
};

class Context : public Phase {
 public:
  using Phase::Phase;

  void* stream() const { return context_->stream; }

  template <typename T = void>
  T* workspace() const {
    return static_cast<T*>(context_->workspace);
  }

  // Runs body(begin, end) over [0, count) on the host's threads, about grain items or more each.
  template <typename Body>
  void parallel_for(int64_t count, int64_t grain, const Body& body) const {
    if (count <= 0) return;
    if (count <= grain || threads() == 1) return body(int64_t{0}, count);

    struct Loop {
      const Body& body;
      bool threw;
      std::exception_ptr first;
    } loop{body, false, nullptr};
    const OpforgeLoopBody run = [](int64_t begin, int64_t end, void* closure) {
      Loop& loop = *static_cast<Loop*>(closure);
      try {
        loop.body(begin, end);
      } catch (...) {
        if (!__atomic_test_and_set(&loop.threw, __ATOMIC_RELAXED)) {
          loop.first = std::current_exception();
        }
      }
    };
    context_->parallel_for(context_, count, grain < 1 ? 1 : grain, run, &loop);
    if (loop.threw) std::rethrow_exception(loop.first);
  }
};

namespace detail {

template <typename... Types, typename Body>
bool visit(DType dtype, const Body& body, Status& status) {
  return ((dtype == dtype_of<Types> && (status = body(Types{}), true)) || ...);
}

}  // namespace detail

// For a second dtype: gives body(T{}) for the one of Types that it is. Any other is declined.
//
//   return dispatch<int32_t, int64_t>(plan, args.index.dtype(), [&](auto index) {
//     kernel = gather<T, decltype(index)>;
//     return ok;
//   });
template <typename... Types, typename Body>
Status dispatch(const Plan& plan, DType dtype, const Body& body) {
  Status status = ok;
  return detail::visit<Types...>(dtype, body, status)
             ? status
             : plan.decline("has no %s variant", dtype.name());
}

// The same in launch, where it is too late to decline, so any other fails the call.
template <typename... Types, typename Body>
Status dispatch(const Context& context, DType dtype, const Body& body) {
  Status status = ok;
  return detail::visit<Types...>(dtype, body, status)
             ? status
             : context.fail("it has no %s variant", dtype.name());
}

namespace detail {

template <typename Args>
struct State {
  virtual ~State() = default;
  virtual Status plan(const Args& args, Plan& plan) = 0;
  virtual Status launch(const Args& args, const Context& context) const = 0;
};

// Looking only for the name makes a plan with the wrong parameters a compile error.
template <typename Kernel, typename = void>
inline constexpr bool has_plan = false;
template <typename Kernel>
inline constexpr bool has_plan<Kernel, decltype(void(&Kernel::plan))> = true;

template <typename Kernel, typename = void>
inline constexpr bool is_strided = false;
template <typename Kernel>
inline constexpr bool is_strided<Kernel, decltype(void(Kernel::strided))> = Kernel::strided;

template <typename Args, typename Kernel>
struct StateOf final : State<Args> {
  Kernel kernel{};

  Status plan([[maybe_unused]] const Args& args, [[maybe_unused]] Plan& plan) override {
    if constexpr (has_plan<Kernel>) {
      return kernel.plan(args, plan);
    } else {
      return ok;
    }
  }
  Status launch(const Args& args, const Context& context) const override {
    return kernel.launch(args, context);
  }
};

// No exception may cross the C ABI.
template <typename Function>
int32_t guarded(const Phase& phase, const Function& function) noexcept {
  try {
    return function().code;
  } catch (const WrongElementType& error) {
    return phase
        .fail("the kernel read %s as %s, but it is %s", error.tensor, error.requested.name(),
              error.actual.name())
        .code;
  } catch (const std::exception& error) {
    return phase.fail("%s", error.what()).code;
  } catch (...) {
    return phase.fail("the kernel threw something that is not a std::exception").code;
  }
}

// Of a tensor, or of a list that is not empty.
inline DType first_dtype(const OpforgeValue& value) {
  const OpforgeTensor& first = value.kind == OPFORGE_TENSORS ? *value.as.tensors : *value.as.tensor;
  return {first.dtype.code, first.dtype.bits};
}

template <typename Args, State<Args>* (*create)(DType)>
OpforgeKernel describe(bool strided) {
  OpforgeKernel kernel{};
  kernel.abi_version = OPFORGE_ABI_VERSION;
  kernel.size = sizeof kernel;
  kernel.flags = strided ? OPFORGE_STRIDED : 0;
  kernel.signature = Args::opforge_signature;
  kernel.plan = [](const OpforgeContext* context, const OpforgeValue* values, OpforgePlan* out) {
    Plan plan(context, out);
    State<Args>* state = nullptr;
    const int32_t code = guarded(plan, [&] {
      const DType dtype = first_dtype(values[Args::opforge_leading]);
      state = create(dtype);
      return state ? state->plan(Args::opforge_from(values), plan)
                   : plan.decline("has no %s variant", dtype.name());
    });
    if (code == OPFORGE_OK) {
      out->state = state;
    } else {
      delete state;
    }
    return code;
  };
  kernel.launch = [](const OpforgeContext* raw, const OpforgeValue* values, void* state) {
    const Context context(raw);
    return guarded(context, [&] {
      return static_cast<State<Args>*>(state)->launch(Args::opforge_from(values), context);
    });
  };
  kernel.release = [](void* state) { delete static_cast<State<Args>*>(state); };
  return kernel;
}

template <typename Args, template <typename> class Kernel, typename... Types>
State<Args>* create_typed(DType dtype) {
  State<Args>* state = nullptr;
  ((dtype == dtype_of<Types> && (state = new StateOf<Args, Kernel<Types>>)) || ...);
  return state;
}

template <typename Args, typename Kernel>
State<Args>* create_untyped(DType) {
  return new StateOf<Args, Kernel>;
}

template <typename Args, template <typename> class Kernel, typename First, typename... Others>
OpforgeKernel define() {
  return describe<Args, create_typed<Args, Kernel, First, Others...>>(is_strided<Kernel<First>>);
}

template <typename Args, typename Kernel>
OpforgeKernel define() {
  return describe<Args, create_untyped<Args, Kernel>>(is_strided<Kernel>);
}

}  // namespace detail
}  // namespace opforge

// OPFORGE_KERNEL(Template, types...), or OPFORGE_KERNEL(Struct) for one that takes every dtype.
// Among the types, `half` is ours whoever has the global name.
#define OPFORGE_KERNEL(...)                                                             \
  extern "C" const OpforgeKernel* opforge_kernel(void) {                                \
    using ::opforge::half;                                                              \
    static const OpforgeKernel kernel = ::opforge::detail::define<Args, __VA_ARGS__>(); \
    return &kernel;                                                                     \
  }
