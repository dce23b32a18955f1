// What the kernels that call cuBLASLt share. Include it in place of op.h.
#pragma once

#define OPFORGE_VENDOR_HALF
#include <cublasLt.h>
#include <opforge/gpu.h>

#include <map>
#include <memory>
#include <mutex>

#include "op.h"

namespace gpu = opforge::gpu;
using opforge::Phase;

namespace {

constexpr uint64_t max_workspace_bytes = 32 << 20;  // What NVIDIA recommends for Hopper.
constexpr uintptr_t workspace_alignment = 256;

Status check(const Phase& phase, cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return ok;
  return phase.fail("cuBLASLt: %s", cublasLtGetStatusString(status));
}

// Threads may share a handle. It is never destroyed, since a captured graph may outlive any plan.
Status device_handle(const Plan& plan, cublasLtHandle_t& handle) {
  static std::mutex mutex;
  static auto& handles = *new std::map<int, cublasLtHandle_t>;
  const std::lock_guard lock(mutex);
  cublasLtHandle_t& kept = handles[plan.device_index()];
  if (!kept) OPFORGE_TRY(check(plan, cublasLtCreate(&kept)));
  handle = kept;
  return ok;
}

// A first call may come while a graph is being captured, and cuBLASLt allocates as it sets up.
class AllowAllocation {
 public:
  AllowAllocation() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~AllowAllocation() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

struct Destroy {
  void operator()(cublasLtMatmulDesc_t it) const { cublasLtMatmulDescDestroy(it); }
  void operator()(cublasLtMatrixLayout_t it) const { cublasLtMatrixLayoutDestroy(it); }
  void operator()(cublasLtMatmulPreference_t it) const { cublasLtMatmulPreferenceDestroy(it); }
};

template <typename Pointer>
using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, Destroy>;

template <typename Pointer, typename Attribute, typename Value>
Status set(const Phase& phase, cublasStatus_t (*setter)(Pointer, Attribute, const void*, size_t),
           const Owned<Pointer>& object, Attribute attribute, Value value) {
  return check(phase, setter(object.get(), attribute, &value, sizeof value));
}

// What the heuristic may assume of the matrices that cuBLASLt calls A to D.
Status prefer(const Plan& plan, const Input& a, const Input& b, const Input& c, const Input& d,
              Owned<cublasLtMatmulPreference_t>& preference) {
  cublasLtMatmulPreference_t made = nullptr;
  OPFORGE_TRY(check(plan, cublasLtMatmulPreferenceCreate(&made)));
  preference.reset(made);
  const auto ask = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    return set(plan, cublasLtMatmulPreferenceSetAttribute, preference, attribute, value);
  };
  OPFORGE_TRY(ask(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, max_workspace_bytes));
  OPFORGE_TRY(ask(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a.alignment()));
  OPFORGE_TRY(ask(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b.alignment()));
  OPFORGE_TRY(ask(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c.alignment()));
  OPFORGE_TRY(ask(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, d.alignment()));
  // The other schemes round the partial sums of a split depth to the output's type.
  OPFORGE_TRY(
      ask(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
  return ok;
}

void* aligned_workspace(const Context& context) {
  const uintptr_t given = reinterpret_cast<uintptr_t>(context.workspace());
  return reinterpret_cast<void*>(given + -given % workspace_alignment);
}

}  // namespace
