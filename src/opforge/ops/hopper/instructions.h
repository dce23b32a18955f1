// The instructions that Hopper's matrix products are made of: mbarriers, TMA loads and WGMMA.
// Shared memory is named by its 32-bit address. Compile for sm_90a.
#pragma once

#include <cudaTypedefs.h>
#include <opforge/gpu.h>

#include <type_traits>

namespace hopper {

using opforge::Context, opforge::Status;

// TMA's view of a matrix of 16-bit elements with dense rows. A load takes a box, 128 bytes wide,
// and lays it out with the 128-byte swizzle. What lies outside the matrix arrives as zeros.
using TensorMap = CUtensorMap;
constexpr int box_columns = 64, box_row_bytes = 128;

inline Status describe(const Context& context, TensorMap& map, const void* data, uint64_t rows,
                       uint64_t columns, uint64_t row_stride, uint32_t box_rows) {
  // Asking the runtime for it spares the library a link to the driver's.
  static const auto encode = [] {
    void* found = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault);
#endif
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(found);
  }();
  if (!encode) return context.fail("the driver has no cuTensorMapEncodeTiled");
  const cuuint64_t sizes[] = {columns, rows}, pitch = 2 * row_stride;
  const cuuint32_t box[] = {box_columns, box_rows}, steps[] = {1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(data), sizes, &pitch, box,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result ? context.fail("cuTensorMapEncodeTiled gave the error %d", result) : opforge::ok;
}

__device__ inline uint32_t address_of(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

// A phase of an mbarrier ends when all its arrivals have come, and all the bytes that they
// announced.
struct Barrier {
  uint32_t address;

  __device__ void initialise(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }
  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  // At the same barrier in this block of the cluster.
  __device__ void arrive_in(int block) const {
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(address),
        "r"(block)
        : "memory");
  }
  // Stores a word in that block, and arrives there once it has landed.
  __device__ void deliver(int block, uint32_t to, uint32_t word) const {
#if CUDART_VERSION >= 12010  // Earlier, every plan declines.
    asm volatile(
        "{ .reg .b32 there, slot; mapa.shared::cluster.u32 there, %0, %1;"
        "  mapa.shared::cluster.u32 slot, %2, %1;"
        "  mbarrier.arrive.expect_tx.shared::cluster.b64 _, [there], 4;"
        "  st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [slot], %3, [there]; }" ::"r"(
            address),
        "r"(block), "r"(to), "r"(word)
        : "memory");
#endif
  }
  // Until the phase with this parity has ended. A new barrier is as if an odd one just had.
  __device__ void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "  @!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Every thread of the cluster calls it. Each may then use the barriers that any has initialised.
__device__ inline void publish_barriers() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;"
      "barrier.cluster.arrive; barrier.cluster.wait;" ::
          : "memory");
}

__device__ inline void load_box(uint32_t to, const TensorMap& map, int row, int column,
                                Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(done.address)
      : "memory");
}

// The same, to that address and barrier in every block of the cluster.
template <int Blocks>
__device__ void multicast_box(uint32_t to, const TensorMap& map, int row, int column,
                              Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(done.address), "h"(uint16_t{(1 << Blocks) - 1})
      : "memory");
}

// A whole warpgroup changes its registers a thread, from the number that the launch gave it.
template <int From, int To>
__device__ void trade_registers() {
  if constexpr (To < From) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(To));
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(To));
  }
}

// WGMMA's descriptor of an operand that starts here, in boxes as TMA left them. An operand that
// is not K-major spans several boxes, which are box_bytes apart.
__device__ inline uint64_t operand(uint32_t address, uint32_t box_bytes = 16) {
  constexpr uint64_t eight_rows = 8 * box_row_bytes, swizzle_128 = 1;
  return (address & 0x3FFFF) >> 4 | box_bytes >> 4 << 16 | eight_rows >> 4 << 32 |
         swizzle_128 << 62;
}

// A warpgroup's 64 x 256 sums. A thread's values[4 * j + 2 * h + i] is at the row
// 16 * warp + 8 * h + lane / 4, and the column 8 * j + 2 * (lane % 4) + i.
struct Sums {
  float values[128];

  __device__ void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

  // Starts to add a [64, 16] times b [16, 256]. An operand is K-major if its rows in memory run
  // along the summed axis.
  template <typename T, bool AKMajor, bool BKMajor>
  __device__ void multiply(uint64_t a, uint64_t b, bool accumulate);

  // Ends a group of products, and waits until at most Pending groups are running.
  __device__ void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
  template <int Pending>
  __device__ void wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  }

  // Before the values are read. The compiler does not know that the wait is what finishes them.
  __device__ void finish() {
    wait<0>();
#pragma unroll
    for (float& value : values) asm volatile("" : "+f"(value)::"memory");
  }
};

// clang-format off
#define HOPPER_4(i) "+f"(values[i]), "+f"(values[i + 1]), "+f"(values[i + 2]), "+f"(values[i + 3])
#define HOPPER_16(i) HOPPER_4(i), HOPPER_4(i + 4), HOPPER_4(i + 8), HOPPER_4(i + 12)
#define HOPPER_64(i) HOPPER_16(i), HOPPER_16(i + 16), HOPPER_16(i + 32), HOPPER_16(i + 48)
#define HOPPER_WGMMA(type) \
  asm volatile( \
      "{ .reg .pred accumulate; setp.ne.b32 accumulate, %130, 0;" \
      "wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {" \
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, " \
      "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, " \
      "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, " \
      "%70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, " \
      "%87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, " \
      "%103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, " \
      "%117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127 " \
      "}, %128, %129, accumulate, 1, 1, %131, %132; }" \
      : HOPPER_64(0), HOPPER_64(64) \
      : "l"(a), "l"(b), "r"(int{accumulate}), "n"(int{!AKMajor}), "n"(int{!BKMajor}))
// clang-format on

template <typename T, bool AKMajor, bool BKMajor>
__device__ void Sums::multiply(uint64_t a, uint64_t b, bool accumulate) {
  if constexpr (std::is_same_v<T, opforge::bfloat16>) {
    HOPPER_WGMMA("bf16");
  } else {
    HOPPER_WGMMA("f16");
  }
}

// Two neighbours, rounded to T, as one word.
template <typename T>
__device__ uint32_t pair(float first, float second) {
  uint32_t word;
  if constexpr (std::is_same_v<T, opforge::bfloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  }
  return word;
}

}  // namespace hopper
