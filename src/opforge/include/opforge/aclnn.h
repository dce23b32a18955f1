// Wraps CANN's aclnn operators as a kernel. It has met only a stand-in for CANN.
//
//   struct ScaleAdd : opforge::aclnn::Kernel<ScaleAdd> {
//     static auto call(const Args& args) {
//       return OPFORGE_ACLNN(aclnnAdd, args.y, args.x, args.alpha, args.out);
//     }
//   };
//   OPFORGE_KERNEL(ScaleAdd)
//
// Each launch makes its own executor, as torch_npu's do, and CANN caches them by shape. Giving a
// kept one new addresses takes indices that an operator's C signature does not reveal.
#pragma once

#include <opforge/aclnn_arguments.h>
#include <opforge/kernel.h>

#include <tuple>
#include <utility>

// Older releases lack it.
extern "C" __attribute__((weak, visibility("default"))) aclnnStatus
aclDestroyAclOpExecutor(aclOpExecutor*);

struct Args;

// The arguments are those of NAMEGetWorkspaceSize, less its last two.
#define OPFORGE_ACLNN(name, ...) \
  ::opforge::aclnn::detail::call(#name, name##GetWorkspaceSize, name, __VA_ARGS__)

namespace opforge::aclnn {
namespace detail {

// An invalid parameter; a shape that has no tiling; and the same, from an operator within another.
inline bool is_refusal(aclnnStatus status) {
  return status == 161002 || status == 561002 || status == 561103;
}

inline uint64_t padded(uint64_t bytes) { return (bytes + 511) / 512 * 512; }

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

// Takes a kernel's operators in order. In plan it sizes their workspace, and in launch runs them.
class Steps {
 public:
  explicit Steps(Plan& plan) : plan_(&plan), workspace_(reinterpret_cast<char*>(1ull << 40)) {}
  Steps(const Context& context, uint64_t scratch_bytes)
      : context_(&context), workspace_(context.workspace<char>()), scratch_bytes_(scratch_bytes) {}

  // Null in launch. Addresses cannot be read in plan.
  Plan* plan() const { return plan_; }

  // A contiguous tensor that lasts for the call. Launch may ask for no more than plan did.
  View scratch(const Sizes& shape, DType dtype) {
    const View view(workspace_ + scratch_taken_, dtype, shape);
    scratch_taken_ += detail::padded(view.numel() * (dtype.bits / 8));
    if (plan_) scratch_bytes_ = scratch_taken_;
    if (scratch_taken_ > scratch_bytes_) throw std::runtime_error("it took unplanned scratch");
    return view;
  }

  template <typename Call>
  Status operator()(const Call& call) {
    return plan_ ? measure(call) : launch(call);
  }

  uint64_t scratch_bytes() const { return scratch_bytes_; }
  uint64_t total_bytes() const { return scratch_bytes_ + operator_bytes_; }

 private:
  template <typename Call>
  Status measure(const Call& call) {
    detail::Executor executor;
    const aclnnStatus status = call.prepare(executor);
    if (detail::is_refusal(status)) {
      return plan_->decline("%s refuses these arguments: %s", call.name, detail::recent_message());
    }
    OPFORGE_TRY(detail::check(*plan_, call.name, "GetWorkspaceSize", status));
    if (const auto& tensor = executor.arguments.misaligned()) return plan_->copy(*tensor);
    if (executor.workspace_bytes > operator_bytes_) operator_bytes_ = executor.workspace_bytes;
    return ok;
  }

  // One stream runs them one after another, so they share the workspace behind the scratch.
  template <typename Call>
  Status launch(const Call& call) const {
    detail::Executor executor;
    OPFORGE_TRY(detail::check(*context_, call.name, "GetWorkspaceSize", call.prepare(executor)));
    const unsigned long long wanted = executor.workspace_bytes;
    const unsigned long long planned = context_->raw()->workspace_bytes - scratch_bytes_;
    if (wanted > planned) {
      return context_->fail("%s wants %llu bytes of workspace, but %llu when it was planned",
                            call.name, wanted, planned);
    }
    aclOpExecutor* handle = std::exchange(executor.handle, nullptr);  // Running it frees it.
    const aclnnStatus status =
        call.run(workspace_ + scratch_bytes_, wanted, handle, context_->stream());
    return detail::check(*context_, call.name, "", status);
  }

  Plan* plan_ = nullptr;
  const Context* context_ = nullptr;
  char* workspace_;
  uint64_t scratch_bytes_ = 0, scratch_taken_ = 0, operator_bytes_ = 0;
};

// Derived has `static auto call(const Args&)`, which returns one OPFORGE_ACLNN(...), or for several
// operators `static Status run(const Args&, Steps&)`, which hands each to the steps.
template <typename Derived>
class Kernel {
 public:
  static constexpr bool strided = true;

  static Status run(const ::Args& args, Steps& steps) { return steps(Derived::call(args)); }

  Status plan(const ::Args& args, Plan& plan) {
    Steps steps(plan);
    OPFORGE_TRY(Derived::run(args, steps));
    scratch_bytes_ = steps.scratch_bytes();
    plan.set_workspace(steps.total_bytes());
    return ok;
  }

  Status launch(const ::Args& args, const Context& context) const {
    Steps steps(context, scratch_bytes_);
    return Derived::run(args, steps);
  }

 private:
  uint64_t scratch_bytes_ = 0;
};

}  // namespace opforge::aclnn
