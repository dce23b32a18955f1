// cuBLASLt does the product, and as much of the epilogue as it can do accurately.
//
// Its matrices are column-major, so it is asked for out^T = op(b)^T op(a)^T.
#include <algorithm>

#include "../../cublaslt.h"

namespace {

enum class Activation { none, relu, gelu };

template <typename T>
using Wide = decltype(T{} * 1.0f);

// What is left to do after cuBLASLt. Null pointers are terms to leave out.
template <typename T>
__global__ void finish(T* out, const T* product, const T* addend, int64_t addend_stride,
                       Wide<T> beta, const T* bias, Activation activation, int64_t count,
                       int64_t columns) {
  using W = Wide<T>;
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step) {
    W x = product ? W(product[i]) : W(0);
    if (addend) x += beta * W(addend[i / columns * addend_stride + i % columns]);
    if (bias) x += W(bias[i % columns]);
    if (activation == Activation::relu && x < 0) x = 0;
    if (activation == Activation::gelu) {  // (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)).
      x /= 1 + exp(W(-1.5957691216057308) * x * (1 + W(0.044715) * x * x));
    }
    out[i] = x;
  }
}

struct Axis {
  int64_t size = 1, stride = 0;

  // Takes in the next axis outwards, if the two can be walked as one.
  bool absorb(Axis outer) {
    if (outer.size == 1) return true;
    if (size == 1) stride = outer.stride;
    if (outer.stride != size * stride) return false;
    size *= outer.size;
    return true;
  }
};

// An operand as [batch, rows, columns], after its transpose.
struct Matrix {
  Axis batch, rows, columns;

  bool row_major() const { return dense(columns, rows); }
  bool usable() const { return row_major() || dense(rows, columns); }

  static bool dense(Axis inner, Axis outer) {
    return (inner.size == 1 || inner.stride == 1) &&
           (outer.size == 1 || outer.stride >= inner.size);
  }
};

// Folds the leading axes into the rows if it can, and else into a batch. False if neither serves.
bool read_matrix(const Input& tensor, bool transposed, Matrix& matrix) {
  const auto axis = [&](int index) { return Axis{tensor.size(index), tensor.stride(index)}; };
  matrix = {{}, tensor.ndim() > 1 ? axis(-2) : Axis{}, axis(-1)};
  if (transposed) std::swap(matrix.rows, matrix.columns);
  for (int index = tensor.ndim() - 3; index >= 0; --index) {
    if (!matrix.batch.absorb(axis(index))) return false;
  }
  Matrix folded{{}, matrix.rows, matrix.columns};
  if (folded.rows.absorb(matrix.batch) && folded.usable()) matrix = folded;
  return matrix.usable();
}

template <typename T>
constexpr cudaDataType_t data_type = std::is_same_v<T, double>     ? CUDA_R_64F
                                     : std::is_same_v<T, float>    ? CUDA_R_32F
                                     : std::is_same_v<T, bfloat16> ? CUDA_R_16BF
                                                                   : CUDA_R_16F;

template <typename T>
class Gemm {
 public:
  static constexpr bool strided = true;

  Status plan(const Args& args, Plan& plan) {
    if (args.out.numel() == 0) return ok;
    activation_ = args.activation == "relu"   ? Activation::relu
                  : args.activation == "gelu" ? Activation::gelu
                                              : Activation::none;
    adds_ = args.addend && args.beta != 0;
    if (adds_ && args.addend.row_stride() < args.out.size(-1)) return plan.copy(args.addend);
    if (args.bias && (!args.bias.contiguous() || args.bias.alignment() < 16)) {
      return plan.copy(args.bias);
    }
    if (args.a.numel() == 0) return ok;

    Matrix a, b;
    if (!read_matrix(args.a, args.trans_a, a)) return plan.copy(args.a);
    if (!read_matrix(args.b, args.trans_b, b)) return plan.copy(args.b);
    const AllowAllocation allowed;
    OPFORGE_TRY(device_handle(plan, handle_));
    OPFORGE_TRY(describe(args, plan, a, b));

    // The fused GELU is off by up to 5e-6 (measured on an H100), which only 16-bit results hide.
    const bool accurate = activation_ != Activation::gelu || sizeof(T) == 2;
    bool found = false;
    if (accurate) OPFORGE_TRY(choose(args, plan, bool(args.bias), activation_, found));
    if (!found) OPFORGE_TRY(choose(args, plan, false, Activation::none, found));
    if (!found) return plan.decline("cuBLASLt has no algorithm for these sizes and strides");
    if (choice_.workspaceSize > 0) plan.set_workspace(choice_.workspaceSize + workspace_alignment);
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    const bool multiplies = operation_ != nullptr;
    if (multiplies) OPFORGE_TRY(multiply(args, context));
    const T* bias = fused_bias_ ? nullptr : args.bias.data<T>();
    if (multiplies && !bias && fused_activation_ == activation_) return ok;

    T* out = args.out.data<T>();
    const T* addend = adds_ && !multiplies ? args.addend.data<T>() : nullptr;
    const int64_t count = args.out.numel();
    return gpu::launch(context, finish<T>, gpu::grid_for(count, 1024), 256, out,
                       multiplies ? out : nullptr, addend, addend ? args.addend.row_stride() : 0,
                       args.beta, bias, activation_, count, args.out.size(-1));
  }

 private:
  Status describe(const Args& args, const Plan& plan, const Matrix& a, Matrix b) {
    // CUBLAS_COMPUTE_32F never rounds its inputs to TF32.
    const cublasComputeType_t compute = sizeof(T) == 8 ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F;
    cublasLtMatmulDesc_t operation = nullptr;
    OPFORGE_TRY(check(plan, cublasLtMatmulDescCreate(&operation, compute, data_type<Wide<T>>)));
    operation_.reset(operation);
    const auto transpose = [](const Matrix& it) {
      return it.row_major() ? CUBLAS_OP_N : CUBLAS_OP_T;
    };
    OPFORGE_TRY(configure(plan, CUBLASLT_MATMUL_DESC_TRANSA, transpose(b)));
    OPFORGE_TRY(configure(plan, CUBLASLT_MATMUL_DESC_TRANSB, transpose(a)));

    const auto result = [&](int64_t row_stride) {
      const int64_t rows = a.rows.size;
      return Matrix{{a.batch.size, rows * row_stride}, {rows, row_stride}, {b.columns.size, 1}};
    };
    b.batch = {a.batch.size, 0};
    OPFORGE_TRY(lay_out(plan, a, a_));
    OPFORGE_TRY(lay_out(plan, b, b_));
    OPFORGE_TRY(lay_out(plan, result(adds_ ? args.addend.row_stride() : b.columns.size), addend_));
    return lay_out(plan, result(b.columns.size), out_);
  }

  static Status lay_out(const Plan& plan, const Matrix& matrix,
                        Owned<cublasLtMatrixLayout_t>& layout) {
    const Axis inner = matrix.row_major() ? matrix.columns : matrix.rows;
    const Axis outer = matrix.row_major() ? matrix.rows : matrix.columns;
    const int64_t leading = outer.size == 1 ? inner.size : outer.stride;
    if (std::max({inner.size, outer.size, leading, matrix.batch.size}) > INT32_MAX) {
      return plan.decline("cuBLASLt takes sizes and row strides below 2^31");
    }
    cublasLtMatrixLayout_t made = nullptr;
    OPFORGE_TRY(check(
        plan, cublasLtMatrixLayoutCreate(&made, data_type<T>, inner.size, outer.size, leading)));
    layout.reset(made);
    if (matrix.batch.size == 1) return ok;
    const auto setter = cublasLtMatrixLayoutSetAttribute;
    OPFORGE_TRY(set(plan, setter, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                    static_cast<int32_t>(matrix.batch.size)));
    return set(plan, setter, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
               matrix.batch.stride);
  }

  // Asks for the best algorithm that has this much of the epilogue fused into it.
  Status choose(const Args& args, const Plan& plan, bool bias, Activation activation, bool& found) {
    constexpr cublasLtEpilogue_t epilogues[2][3] = {
        {CUBLASLT_EPILOGUE_DEFAULT, CUBLASLT_EPILOGUE_RELU, CUBLASLT_EPILOGUE_GELU},
        {CUBLASLT_EPILOGUE_BIAS, CUBLASLT_EPILOGUE_RELU_BIAS, CUBLASLT_EPILOGUE_GELU_BIAS}};
    fused_bias_ = bias;
    fused_activation_ = activation;
    OPFORGE_TRY(configure(plan, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogues[bias][int(activation)]));
    // There are no addresses yet. The heuristic looks only at this one's alignment.
    const uintptr_t like_bias = bias ? args.bias.alignment() : 0;
    OPFORGE_TRY(configure(plan, CUBLASLT_MATMUL_DESC_BIAS_POINTER, like_bias));

    Owned<cublasLtMatmulPreference_t> preference;
    OPFORGE_TRY(prefer(plan, args.b, args.a, adds_ ? args.addend : args.out, args.out, preference));

    int count = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle_, operation_.get(), b_.get(), a_.get(), addend_.get(),
                                       out_.get(), preference.get(), 1, &choice_, &count);
    found = status == CUBLAS_STATUS_SUCCESS && count > 0;
    const bool refused =
        status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE;
    return refused ? ok : check(plan, status);
  }

  Status multiply(const Args& args, const Context& context) const {
    const Wide<T> alpha = args.alpha, beta = adds_ ? args.beta : 0;
    void* workspace = aligned_workspace(context);
    const Input& addend = adds_ ? args.addend : args.out;

    const std::lock_guard lock(mutex_);  // The bias's address is part of the shared descriptor.
    if (fused_bias_) {
      OPFORGE_TRY(configure(context, CUBLASLT_MATMUL_DESC_BIAS_POINTER, args.bias.address()));
    }
    return check(context,
                 cublasLtMatmul(handle_, operation_.get(), &alpha, args.b.address(), b_.get(),
                                args.a.address(), a_.get(), &beta, addend.address(), addend_.get(),
                                args.out.address(), out_.get(), &choice_.algo, workspace,
                                choice_.workspaceSize, gpu::stream(context)));
  }

  template <typename Value>
  Status configure(const Phase& phase, cublasLtMatmulDescAttributes_t attribute,
                   Value value) const {
    return set(phase, cublasLtMatmulDescSetAttribute, operation_, attribute, value);
  }

  cublasLtHandle_t handle_ = nullptr;
  Owned<cublasLtMatmulDesc_t> operation_;  // Null if the product is empty.
  Owned<cublasLtMatrixLayout_t> a_, b_, addend_, out_;
  cublasLtMatmulHeuristicResult_t choice_{};
  bool adds_ = false, fused_bias_ = false;
  Activation activation_ = Activation::none, fused_activation_ = Activation::none;
  mutable std::mutex mutex_;
};

}  // namespace

OPFORGE_KERNEL(Gemm, float, opforge::half, bfloat16, double)
