// cuBLASLt, for FP8 with one scale a tensor. The plan holds the algorithm, so a call costs the host
// far less than torch._scaled_mm does.
//
// Its matrices are column-major, so it is asked for out^T = b a^T.
#include "../../cublaslt.h"

namespace {

using opforge::DType, opforge::dtype_of;

cudaDataType_t data_type(DType dtype) {
  if (dtype == dtype_of<opforge::float8_e4m3fn>) return CUDA_R_8F_E4M3;
  if (dtype == dtype_of<opforge::float8_e5m2>) return CUDA_R_8F_E5M2;
  if (dtype == dtype_of<float>) return CUDA_R_32F;
  return dtype == dtype_of<bfloat16> ? CUDA_R_16BF : CUDA_R_16F;
}

class ScaledMatmul {
 public:
  Status plan(const Args& args, Plan& plan) {
    if (const char* reason = why_not(args)) return plan.decline("%s", reason);
    for (const Input* tensor : {&args.a, &args.b, &args.a_scale, &args.b_scale, &args.bias}) {
      if (tensor->alignment() < 16) return plan.copy(*tensor);
    }
    const AllowAllocation allowed;
    OPFORGE_TRY(device_handle(plan, handle_));
    OPFORGE_TRY(describe(args, plan));
    OPFORGE_TRY(choose(args, plan));
    if (choice_.workspaceSize > 0) plan.set_workspace(choice_.workspaceSize + workspace_alignment);
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    const float one = 1, zero = 0;
    void* out = args.out.address();
    const std::lock_guard lock(mutex_);  // These addresses are part of the shared descriptor.
    OPFORGE_TRY(
        point_at(context, args.a_scale.address(), args.b_scale.address(), args.bias.address()));
    return check(context,
                 cublasLtMatmul(handle_, operation_.get(), &one, args.b.address(), b_.get(),
                                args.a.address(), a_.get(), &zero, out, out_.get(), out, out_.get(),
                                &choice_.algo, aligned_workspace(context), choice_.workspaceSize,
                                gpu::stream(context)));
  }

 private:
  static const char* why_not(const Args& args) {
    const int64_t columns = args.b.size(0), depth = args.b.size(1);
    if (args.a.dtype() == dtype_of<int8_t>) return "takes only FP8";
    if (args.a_scale.ndim() || args.b_scale.ndim()) return "takes only one scale for each tensor";
    if (args.out.numel() == 0 || depth == 0) return "takes no empty matrix";
    if (columns % 16 || depth % 16) return "needs N and K to be multiples of 16";
    if (args.bias && args.dtype == dtype_of<float>) return "takes no bias in float32";
    return (args.a.rows() | columns | depth) > INT32_MAX ? "takes sizes below 2^31" : nullptr;
  }

  Status describe(const Args& args, const Plan& plan) {
    cublasLtMatmulDesc_t operation = nullptr;
    OPFORGE_TRY(check(plan, cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F)));
    operation_.reset(operation);
    OPFORGE_TRY(configure(plan, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T));
    OPFORGE_TRY(configure(plan, CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{args.fast}));
    if (args.bias)
      OPFORGE_TRY(configure(plan, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS));
    // There are no addresses yet. The heuristic looks only at their alignment.
    const void* aligned = reinterpret_cast<const void*>(16);
    OPFORGE_TRY(point_at(plan, aligned, aligned, args.bias ? aligned : nullptr));
    OPFORGE_TRY(lay_out(plan, args.a, a_));
    OPFORGE_TRY(lay_out(plan, args.b, b_));
    return lay_out(plan, args.out, out_);
  }

  static Status lay_out(const Plan& plan, const Input& tensor,
                        Owned<cublasLtMatrixLayout_t>& layout) {
    cublasLtMatrixLayout_t made = nullptr;
    const int64_t width = tensor.size(-1);
    OPFORGE_TRY(check(plan, cublasLtMatrixLayoutCreate(&made, data_type(tensor.dtype()), width,
                                                       tensor.rows(), width)));
    layout.reset(made);
    return ok;
  }

  Status choose(const Args& args, Plan& plan) {
    Owned<cublasLtMatmulPreference_t> preference;
    OPFORGE_TRY(prefer(plan, args.b, args.a, args.out, args.out, preference));
    int count = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle_, operation_.get(), b_.get(), a_.get(), out_.get(),
                                       out_.get(), preference.get(), 1, &choice_, &count);
    if (status == CUBLAS_STATUS_SUCCESS && count > 0) return ok;
    return plan.decline("cuBLASLt has no algorithm for these dtypes on this device");
  }

  Status point_at(const Phase& phase, const void* a_scale, const void* b_scale,
                  const void* bias) const {
    OPFORGE_TRY(configure(phase, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, b_scale));
    OPFORGE_TRY(configure(phase, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, a_scale));
    return bias ? configure(phase, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias) : ok;
  }

  template <typename Value>
  Status configure(const Phase& phase, cublasLtMatmulDescAttributes_t attribute,
                   Value value) const {
    return set(phase, cublasLtMatmulDescSetAttribute, operation_, attribute, value);
  }

  cublasLtHandle_t handle_ = nullptr;
  Owned<cublasLtMatmulDesc_t> operation_;
  Owned<cublasLtMatrixLayout_t> a_, b_, out_;
  cublasLtMatmulHeuristicResult_t choice_{};
  mutable std::mutex mutex_;
};

}  // namespace

OPFORGE_KERNEL(ScaledMatmul)
