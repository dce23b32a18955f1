// A warp-specialised GEMM that loads with TMA and multiplies with WGMMA.
//
// It names its parts itself. CUTLASS's CollectiveBuilder works as well, but brings the headers of
// every architecture, and a much longer compile.
// clang-format off: CUTLASS's headers depend on this order.
#include <cute/tensor.hpp>
#include <cutlass/device_kernel.h>
#include <cutlass/epilogue/collective/detail.hpp>
#include <cutlass/epilogue/collective/default_epilogue.hpp>
#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/collective/collective_mma_decl.hpp>
#include <cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
// clang-format on
#include <opforge/gpu.h>

#include "op.h"

namespace {

namespace gemm = cutlass::gemm;
namespace epilogue = cutlass::epilogue;
using cute::_1, cute::_64, cute::_128, cute::GMMA::Major;

using Element = cutlass::bfloat16_t;
using Rows = cute::Stride<int64_t, _1, int64_t>;
using Swizzle = cute::GMMA::Layout_K_SW128_Atom<Element>;
using Product = cute::SM90_64x128x16_F32BF16BF16_SS<Major::K, Major::K>;
constexpr int stages = 4;

using MainLoop = gemm::collective::CollectiveMma<
    gemm::MainloopSm90TmaGmmaWarpSpecialized<stages, cute::Shape<_1, _1, _1>,
                                             gemm::KernelTmaWarpSpecialized>,
    cute::Shape<_64, _128, _64>, Element, Rows, Element, Rows,
    decltype(cute::make_tiled_mma(Product{})), cute::SM90_TMA_LOAD, Swizzle, void, cute::identity,
    cute::SM90_TMA_LOAD, Swizzle, void, cute::identity>;
using Epilogue = epilogue::collective::detail::Sm90TmaWarpSpecializedAdapter<
    epilogue::collective::DefaultEpilogue<
        Element, Rows, Rows, epilogue::thread::LinearCombination<Element, 1, float, float>,
        gemm::EpilogueDefault>>;
using Gemm = gemm::kernel::GemmUniversal<cute::Shape<int, int, int>, MainLoop, Epilogue>;

Gemm::Arguments problem(const Args& args) {
  const int m = args.x.size(0), n = args.weight.size(0), k = args.x.size(1);
  const auto* x = reinterpret_cast<const Element*>(args.x.data<bfloat16>());
  const auto* weight = reinterpret_cast<const Element*>(args.weight.data<bfloat16>());
  auto* out = reinterpret_cast<Element*>(args.out.data<bfloat16>());
  return {gemm::GemmUniversalMode::kGemm,
          {m, n, k},
          {x, {k, {}, 0}, weight, {k, {}, 0}},
          {{1.0f, 0.0f}, nullptr, {}, out, {n, {}, 0}}};
}

struct Hopper {
  Status plan(const Args& args, Plan& plan) {
    for (const int64_t size : {args.x.size(0), args.x.size(1), args.weight.size(0)}) {
      if (size == 0 || size > 1 << 22) return plan.decline("needs sizes from 1 to 2^22");
    }
    if (!Gemm::can_implement(problem(args))) return plan.decline("needs k to be a multiple of 8");
    if (args.x.alignment() < 16) return plan.copy(args.x);
    if (args.weight.alignment() < 16) return plan.copy(args.weight);
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    const Gemm::Params params = Gemm::to_underlying_arguments(problem(args), nullptr);
    return opforge::gpu::launch(context, {Gemm::SharedStorageSize}, cutlass::device_kernel<Gemm>,
                                Gemm::get_grid_shape(params), Gemm::get_block_shape(), params);
  }
};

}  // namespace

OPFORGE_KERNEL(Hopper)
