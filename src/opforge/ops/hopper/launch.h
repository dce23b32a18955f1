// The host's side of product.h: which matrices it takes, and how a launch is put together.
#pragma once

#include <initializer_list>

#include "product.h"

namespace product {

using opforge::ceil_div, opforge::Context, opforge::Input, opforge::ok, opforge::Status;

// A launch uses this much at the start of its workspace.
constexpr uint64_t workspace_bytes = 16;

// An operand as [outer, depth], where depth is the summed axis.
struct Matrix {
  const void* data;
  int64_t outer, depth, outer_stride, depth_stride;

  // Of a contiguous tensor [..., depth].
  static Matrix rows_of(const Input& x) {
    return {x.address(), x.rows(), x.size(-1), x.size(-1), 1};
  }
  // Of a contiguous matrix [depth, outer].
  static Matrix columns_of(const Input& x) {
    return {x.address(), x.size(1), x.size(0), 1, x.size(1)};
  }
  // Of a matrix whose summed axis is this one.
  static Matrix of(const Input& x, int axis) {
    return {x.address(), x.size(1 - axis), x.size(axis), x.stride(1 - axis), x.stride(axis)};
  }

  // Whether TMA can read it that way round.
  bool is(bool k_major) const {
    const int64_t along = k_major ? depth_stride : outer_stride;
    const int64_t between = k_major ? outer_stride : depth_stride;
    return along == 1 && between >= (k_major ? depth : outer) && between % 8 == 0;
  }

  Status describe(const Context& context, hopper::TensorMap& map, bool k_major, int box) const {
    return k_major ? hopper::describe(context, map, data, outer, depth, outer_stride, box)
                   : hopper::describe(context, map, data, depth, outer, depth_stride, tile_depth);
  }
};

inline Status check_sizes(const opforge::Plan& plan, const Matrix& a, const Matrix& b) {
  if (CUDART_VERSION < 12010) return plan.decline("was built with a CUDA older than 12.1");
  if (a.depth == 0) return plan.decline("needs something to sum");
  if (b.outer % 8) return plan.decline("needs widths that are multiples of 8");
  const bool fits = (a.outer | b.outer | a.depth) < 1 << 24 && a.outer * b.outer < int64_t{1} << 40;
  return fits ? ok : plan.decline("takes sizes below 2^24, and results below 2^40 elements");
}

// For one term of contiguous tensors. `tensors` are all that the launch reads.
inline Status prepare(opforge::Plan& plan, const Matrix& a, const Matrix& b,
                      std::initializer_list<const Input*> tensors) {
  plan.set_workspace(workspace_bytes);
  OPFORGE_TRY(check_sizes(plan, a, b));
  if (a.depth % 8) return plan.decline("needs widths that are multiples of 8");
  for (const Input* each : tensors) {
    if (each->alignment() < 16) return plan.copy(*each);
  }
  return ok;
}

// Add each result followed by its terms, and then run.
template <typename T, typename Problem>
class Launch {
 public:
  explicit Launch(const Context& context) : context_(context) {}

  Status start() {
    problem_.claimed = context_.workspace<unsigned>();
    // This also gives a new thread, such as autograd's, the context that the driver's calls need.
    return gpu::check(
        context_, cudaMemsetAsync(problem_.claimed, 0, sizeof(unsigned), gpu::stream(context_)));
  }

  void add_result(const typename Problem::Epilogue& epilogue, int rows, int columns) {
    const int down = ceil_div(rows, cluster * tile_rows);
    const int across = ceil_div(columns, Problem::tile_width);
    problem_.results[problem_.count++] = {epilogue, rows, columns, down, across, terms_, 0};
    tiles_ += down * across;
  }

  Status add_term(const Matrix& a, std::initializer_list<Matrix> b) {
    auto& result = problem_.results[problem_.count - 1];
    if (result.rows == 0 || result.columns == 0) return ok;
    OPFORGE_TRY(a.describe(context_, problem_.a[terms_], Problem::a_k_major, tile_rows));
    hopper::TensorMap* map = problem_.b[terms_];
    for (const Matrix& each : b) {
      OPFORGE_TRY(each.describe(context_, *map++, Problem::b_k_major, tile_columns / cluster));
    }
    problem_.depths[terms_++] = a.depth;
    result.steps += ceil_div(a.depth, tile_depth);
    return ok;
  }

  Status run() {
    if (tiles_ == 0) return ok;
    int processors = 0;
    OPFORGE_TRY(gpu::check(context_, gpu::processor_count(&processors, context_.device_index())));
    // The fewest clusters that take no more rounds, which draws less power.
    const unsigned blocks = cluster * ceil_div(tiles_, ceil_div(tiles_, processors / cluster));
    gpu::LaunchOptions options;
    options.shared_bytes = sizeof(Shared<T>);
    return gpu::launch(context_, options, with_epilogue<T, Problem>, blocks, threads, problem_);
  }

 private:
  const Context& context_;
  Problem problem_{};
  int terms_ = 0, tiles_ = 0;
};

}  // namespace product
