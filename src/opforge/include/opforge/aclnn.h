// Wraps one of CANN's aclnn operators as a kernel. It has met only a stand-in for CANN.
//
//   struct ScaleAdd : opforge::aclnn::Kernel<ScaleAdd> {
//     static auto call(const Args& args) {
//       return OPFORGE_ACLNN(aclnnAdd, args.y, args.x, args.alpha, args.out);
//     }
//   };
//   OPFORGE_KERNEL(ScaleAdd)
#pragma once

#include <opforge/aclnn_arguments.h>
#include <opforge/kernel.h>

#include <memory>
#include <mutex>
#include <tuple>
#include <utility>

// Older releases lack these, and their executors run once.
extern "C" {
#define OPFORGE_IF_PRESENT __attribute__((weak, visibility("default")))
OPFORGE_IF_PRESENT aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor*);
OPFORGE_IF_PRESENT aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor*);
OPFORGE_IF_PRESENT aclnnStatus aclSetTensorAddr(aclOpExecutor*, size_t, aclTensor*, void*);
OPFORGE_IF_PRESENT aclnnStatus aclSetDynamicTensorAddr(aclOpExecutor*, size_t, size_t,
                                                       aclTensorList*, void*);
#undef OPFORGE_IF_PRESENT
}

struct Args;

// The arguments are those of NAMEGetWorkspaceSize, less its last two.
#define OPFORGE_ACLNN(name, ...) \
  ::opforge::aclnn::detail::call(#name, name##GetWorkspaceSize, name, __VA_ARGS__)

namespace opforge::aclnn {
namespace detail {

inline constexpr aclnnStatus invalid_parameter = 161002;  // ACLNN_ERR_PARAM_INVALID

// Reading the message also clears it.
inline const char* recent_message() {
  const char* message = aclGetRecentErrMsg();
  return message && *message ? message : "CANN left no message";
}

inline Status check(const Phase& phase, const char* name, const char* suffix, aclnnStatus status) {
  if (status == 0) return ok;
  return phase.fail("%s%s returned %d: %s", name, suffix, int{status}, recent_message());
}

// An executor, and the converted arguments that it points to.
struct Executor {
  Arguments arguments;
  aclOpExecutor* handle = nullptr;
  uint64_t workspace_bytes = 0;

  ~Executor() {
    if (handle && aclDestroyAclOpExecutor) aclDestroyAclOpExecutor(handle);
  }

  bool make_repeatable() {
    if (!aclSetAclOpExecutorRepeatable || !aclSetTensorAddr || !aclSetDynamicTensorAddr) {
      return false;
    }
    if (aclSetAclOpExecutorRepeatable(handle) == 0) return true;
    recent_message();  // Or it would be blamed for the next failure.
    return false;
  }

  aclnnStatus point_at(const std::vector<void*>& addresses) {
    for (size_t i = 0; i < addresses.size(); ++i) {
      const Slot& slot = arguments.slots()[i];
      const aclnnStatus status =
          slot.list
              ? aclSetDynamicTensorAddr(handle, slot.index, slot.position, slot.list, addresses[i])
              : aclSetTensorAddr(handle, slot.index, slot.tensor, addresses[i]);
      if (status != 0) return status;
    }
    return 0;
  }
};

using Run = aclnnStatus (*)(void*, uint64_t, aclOpExecutor*, aclrtStream);

template <typename Parameters, typename... Values>
struct Call;

template <typename... Parameters, typename... Values>
struct Call<std::tuple<Parameters...>, Values...> {
  static_assert(sizeof...(Values) + 2 == sizeof...(Parameters),
                "OPFORGE_ACLNN takes every argument of GetWorkspaceSize but the last two");

  const char* name;
  aclnnStatus (*size_workspace)(Parameters...);
  Run run;
  std::tuple<Values...> values;

  aclnnStatus prepare(Executor& executor) const {
    return prepare(executor, std::index_sequence_for<Values...>{});
  }

  Snapshot snapshot() const {
    Snapshot seen;
    std::apply([&](const auto&... value) { (seen.add(value), ...); }, values);
    return seen;
  }

 private:
  template <size_t... I>
  aclnnStatus prepare(Executor& executor, std::index_sequence<I...>) const {
    using All = std::tuple<Parameters...>;
    // Braces, unlike a call's parentheses, convert from left to right.
    const std::tuple<std::tuple_element_t<I, All>...> converted{
        executor.arguments.convert<std::tuple_element_t<I, All>>(std::get<I>(values))...};
    aclOpExecutor* handle = nullptr;
    const aclnnStatus status =
        size_workspace(std::get<I>(converted)..., &executor.workspace_bytes, &handle);
    if (status == 0) executor.handle = handle;
    return status;
  }
};

template <typename... Parameters, typename... Values>
Call<std::tuple<Parameters...>, Values...> call(const char* name,
                                                aclnnStatus (*size_workspace)(Parameters...),
                                                Run run, Values... values) {
  return {name, size_workspace, run, {values...}};
}

}  // namespace detail

// Derived has `static auto call(const Args&)`, which returns an OPFORGE_ACLNN(...).
template <typename Derived>
class Kernel {
 public:
  static constexpr bool strided = true;

  Status plan(const ::Args& args, Plan& plan) {
    const auto call = Derived::call(args);
    auto executor = std::make_unique<detail::Executor>();
    const aclnnStatus status = call.prepare(*executor);
    if (status == detail::invalid_parameter) {
      return plan.decline("%s refuses these arguments: %s", call.name, detail::recent_message());
    }
    OPFORGE_TRY(detail::check(plan, call.name, "GetWorkspaceSize", status));
    plan.set_workspace(executor->workspace_bytes);
    if (executor->make_repeatable()) {
      kept_ = std::move(executor);
      planned_ = call.snapshot().values;
    }
    return ok;
  }

  Status launch(const ::Args& args, const Context& context) const {
    const auto call = Derived::call(args);
    if (!kept_) return launch_once(call, context);
    // An executor holds its scalars' values, and a launch-only one has none yet in plan.
    const detail::Snapshot now = call.snapshot();
    if (now.values != planned_) return launch_once(call, context);

    const std::lock_guard<std::mutex> lock(mutex_);  // It holds one call's addresses at a time.
    OPFORGE_TRY(detail::check(context, "aclSetTensorAddr", "", kept_->point_at(now.addresses)));
    const aclnnStatus status =
        call.run(context.workspace(), kept_->workspace_bytes, kept_->handle, context.stream());
    return detail::check(context, call.name, "", status);
  }

 private:
  template <typename Call>
  static Status launch_once(const Call& call, const Context& context) {
    detail::Executor executor;
    OPFORGE_TRY(detail::check(context, call.name, "GetWorkspaceSize", call.prepare(executor)));
    const unsigned long long wanted = executor.workspace_bytes;
    const unsigned long long planned = context.raw()->workspace_bytes;
    if (wanted > planned) {
      return context.fail("%s wants %llu bytes of workspace, but %llu when it was planned",
                          call.name, wanted, planned);
    }
    aclOpExecutor* handle = std::exchange(executor.handle, nullptr);  // Running it frees it.
    return detail::check(context, call.name, "",
                         call.run(context.workspace(), wanted, handle, context.stream()));
  }

  std::unique_ptr<detail::Executor> kept_;  // Null if CANN cannot repeat it.
  std::string planned_;
  mutable std::mutex mutex_;
};

}  // namespace opforge::aclnn
