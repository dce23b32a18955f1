// A matrix product for Hopper whose results go through an epilogue instead of to memory.
//
// A block's warps have three roles. One feeds a ring of stages by TMA. Two warpgroups multiply a
// 128 x 256 tile, round it, and leave it in shared memory. Three warps run the epilogue on it while
// the next tile is multiplied, so the epilogue's own loads and stores are hidden.
// The two blocks of a cluster take neighbouring rows, and each loads half of B for both.
//
// An epilogue has these members. `index` counts the elements of a [rows, columns] matrix.
//
//   paired    If true, B is two matrices of [columns, depth], and a tile has 128 columns of each.
//             Otherwise it is one matrix of [depth, columns].
//   fetch     Fetched fetch(index): starts the loads that 8 results need.
//   apply     void apply(products, fetched, index): takes 8 results, from shared memory.
#pragma once

#include "../hopper.h"
#include "op.h"

#ifndef TUNE_STAGES
#define TUNE_STAGES 4
#define TUNE_LAG 1
#define TUNE_STREAM 1
#define TUNE_BATCH 4
#endif
#ifndef TUNE_GROUP
#define TUNE_GROUP 8
#endif

namespace product {

namespace gpu = opforge::gpu;
using hopper::Barrier;
using opforge::ceil_div;

constexpr int warpgroup = 128, threads = 3 * warpgroup, finishers = 96, cluster = 2;
constexpr int tile_rows = 128, tile_columns = 256, tile_depth = hopper::box_columns;
constexpr int stages = TUNE_STAGES, slots = stages == 4 ? 1 : 2;
constexpr int a_bytes = tile_rows * hopper::box_row_bytes;
constexpr int b_bytes = tile_columns * hopper::box_row_bytes, stage_bytes = a_bytes + b_bytes;

// Beside four stages there is room for half of a finished tile. Half h has the rows whose bit 3 is
// h, which is half of each thread's sums. The padding spreads rows over the banks.
constexpr int half_rows = tile_rows / 2, pitch = tile_columns + 8;

template <typename T>
struct Shared {
  char ring[stages][stage_bytes];
  T finished[slots][half_rows][pitch];
  uint64_t loaded[stages], multiplied[stages], written[slots], read[slots];
};

__device__ inline Barrier barrier(const uint64_t& word) { return {hopper::address_of(&word)}; }

// A place in a ring, and the parity of the laps that led to it.
template <int Size>
struct Turn {
  uint32_t index = 0, lap = 0;

  __device__ void advance() {
    if (++index == Size) index = 0, lap ^= 1;
  }
};

struct Problem {
  hopper::TensorMap a, b[2];
  int rows, columns, steps;
  int down, across;  // In tiles of a cluster.
  int group;

  // Calls body(row, column) with the corner of each of this block's tiles. They go down a band of
  // rows before they go across, so that the band of A stays in the L2 cache.
  template <int Width, typename Body>
  __device__ void for_tiles(const Body& body) const {
    for (int tile = blockIdx.x / cluster; tile < down * across; tile += gridDim.x / cluster) {
      const unsigned top = tile / (group * across) * group, within = tile - top * across;
      const unsigned height = down - top < group ? down - top : group;
      body(((top + within % height) * cluster + blockIdx.x % cluster) * tile_rows,
           within / height * Width);
    }
  }
};

template <typename Epilogue>
constexpr int width_for = Epilogue::paired ? tile_columns / 2 : tile_columns;

template <typename Epilogue, typename T>
__device__ void load(const Problem& problem, Shared<T>& shared) {
  const int half = blockIdx.x % cluster;
  Turn<stages> turn;
  problem.for_tiles<width_for<Epilogue>>([&](int row, int column) {
#pragma unroll 1
    for (int k = 0; k < problem.steps * tile_depth; k += tile_depth, turn.advance()) {
      const Barrier loaded = barrier(shared.loaded[turn.index]);
      const uint32_t a = hopper::address_of(shared.ring[turn.index]);
      const uint32_t b = a + a_bytes + half * b_bytes / 2;
      barrier(shared.multiplied[turn.index]).wait(turn.lap ^ 1);
      loaded.arrive_expecting(stage_bytes);
      hopper::load_box(a, problem.a, row, k, loaded);
      if constexpr (Epilogue::paired) {
        hopper::multicast_box(b, problem.b[half], column, k, loaded);
      } else {
        const int first = column + half * tile_columns / 2;
        hopper::multicast_box(b, problem.b[0], k, first, loaded);
        hopper::multicast_box(b + b_bytes / 4, problem.b[0], k, first + tile_columns / 4, loaded);
      }
    }
  });
  // The other block signals these barriers, so this one must outlive its last signal.
  for (int i = 0; i < stages; ++i, turn.advance()) {
    barrier(shared.multiplied[turn.index]).wait(turn.lap ^ 1);
  }
}

template <typename Epilogue, typename T>
__device__ void multiply(const Problem& problem, Shared<T>& shared, int warp) {
  const int lane = threadIdx.x % 32;
  Turn<stages> turn;
  Turn<slots> slot;
  hopper::Sums sums;
  uint32_t words[tile_columns / 8];  // Half of the sums, rounded.
  bool holding = false;

  const auto round = [&](int half) {
#pragma unroll
    for (int j = 0; j < tile_columns / 8; ++j) {
      words[j] = hopper::pair<T>(sums.values[4 * j + 2 * half], sums.values[4 * j + 2 * half + 1]);
    }
  };
  const auto hand_over = [&] {
    auto* row = reinterpret_cast<uint32_t*>(shared.finished[slot.index][8 * warp + lane / 4]);
    barrier(shared.read[slot.index]).wait(slot.lap ^ 1);
#pragma unroll
    for (int j = 0; j < tile_columns / 8; ++j) row[4 * j + lane % 4] = words[j];
    barrier(shared.written[slot.index]).arrive();
    slot.advance();
  };
  const auto release = [&](uint32_t stage) {
    if (lane < cluster) barrier(shared.multiplied[stage]).arrive_in(lane);
  };

  problem.for_tiles<width_for<Epilogue>>([&](int, int) {
    uint32_t previous = 0;
#pragma unroll 1
    for (int step = 0; step < problem.steps; ++step, turn.advance()) {
      const uint32_t stage = hopper::address_of(shared.ring[turn.index]);
      const uint64_t a = hopper::operand(stage + warp / 4 * a_bytes / 2);
      const uint64_t b = Epilogue::paired ? hopper::operand(stage + a_bytes)
                                          : hopper::operand(stage + a_bytes, b_bytes / 4);
      barrier(shared.loaded[turn.index]).wait(turn.lap);
      sums.begin();
#pragma unroll
      for (int k = 0; k < tile_depth; k += 16) {  // Descriptors count in 16 bytes.
        const int b_offset = Epilogue::paired ? 2 * k : k * hopper::box_row_bytes;
        sums.multiply<T, !Epilogue::paired>(a + 2 * k / 16, b + b_offset / 16, step || k);
      }
      sums.commit();
      sums.wait<TUNE_LAG>();
      if (TUNE_LAG == 0) release(turn.index);
      if (TUNE_LAG && step > 0) release(previous);
      previous = turn.index;
      if (slots == 1 && holding && step == problem.steps / 2) hand_over();
    }
    sums.finish();
    if (TUNE_LAG) release(previous);
    round(0);
    hand_over();
    round(1);
    if (slots == 2) hand_over();
    holding = true;
  });
  if (slots == 1 && holding) hand_over();
}

template <typename Epilogue, typename T>
__device__ void finish(const Problem& problem, Shared<T>& shared, const Epilogue& epilogue) {
  // A thread takes 8 columns of every few rows, and fetches for a batch of rows ahead.
  constexpr int across = width_for<Epilogue> / 8, stride = finishers / across, batch = TUNE_BATCH;
  const int own_column = threadIdx.x % across * 8, first_row = threadIdx.x / across;
  struct Batch {
    typename Epilogue::Fetched items[batch];
  };
  Turn<slots> slot;

  problem.for_tiles<width_for<Epilogue>>([&](int top, int left) {
    const int rows = left + own_column < problem.columns ? problem.rows - top : 0;
    const int64_t corner = int64_t{top} * problem.columns + left + own_column;
#pragma unroll 1
    for (int half = 0; half < 2; ++half, slot.advance()) {
      const auto for_batch = [&](int start, const auto& body) {
#pragma unroll
        for (int i = 0; i < batch; ++i) {
          const int place = start + i * stride + first_row, row = place + (place & ~7) + 8 * half;
          if (place < half_rows && row < rows)
            body(i, place, corner + int64_t{row} * problem.columns);
        }
      };
      Batch next{};
      const auto fetch = [&](int i, int, int64_t index) { next.items[i] = epilogue.fetch(index); };

      for_batch(0, fetch);
      barrier(shared.written[slot.index]).wait(slot.lap);
#pragma unroll 1
      for (int start = 0; start < half_rows; start += batch * stride) {
        const Batch now = next;
        for_batch(start + batch * stride, fetch);
        for_batch(start, [&](int i, int place, int64_t index) {
          epilogue.apply(&shared.finished[slot.index][place][own_column], now.items[i], index);
        });
      }
      barrier(shared.read[slot.index]).arrive();
    }
  });
}

template <typename T, typename Epilogue>
__global__ __cluster_dims__(cluster, 1, 1)
    __launch_bounds__(threads, 1) void with_epilogue(const __grid_constant__ Problem problem,
                                                     const Epilogue epilogue) {
  extern __shared__ __align__(1024) char memory[];  // The swizzle repeats at this distance.
  auto& shared = *reinterpret_cast<Shared<T>*>(memory);
  if (threadIdx.x == 0) {
    for (int i = 0; i < stages; ++i) {
      barrier(shared.loaded[i]).initialise(1);
      barrier(shared.multiplied[i]).initialise(cluster * 2 * warpgroup / 32);
    }
    for (int i = 0; i < slots; ++i) {
      barrier(shared.written[i]).initialise(2 * warpgroup);
      barrier(shared.read[i]).initialise(finishers);
    }
  }
  hopper::publish_barriers();

  // The shuffle shows the compiler that a warp's threads agree, so descriptors stay in uniform
  // registers.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  constexpr int registers = 168;  // What __launch_bounds__ leaves each thread.
  if (warp < 4) {
    hopper::trade_registers<registers, 120>();
    if (warp < 3) {
      finish(problem, shared, epilogue);
    } else if (threadIdx.x == finishers) {
      load<Epilogue>(problem, shared);
    }
  } else {
    hopper::trade_registers<registers, 192>();
    multiply<Epilogue>(problem, shared, warp - 4);
  }
}

// The epilogue's tensors pass through once, and should not push the operands out of the L2 cache.
template <typename T>
__device__ gpu::Packed<T, 8> stream_in(const T* address) {
  const uint4* words = reinterpret_cast<const uint4*>(address);
  return opforge::bit_cast<gpu::Packed<T, 8>>(TUNE_STREAM ? __ldcs(words) : __ldcg(words));
}

template <typename T>
__device__ void stream_out(T* address, const gpu::Pack<T, 8>& pack) {
  uint4* words = reinterpret_cast<uint4*>(address);
  if (TUNE_STREAM)
    __stcs(words, opforge::bit_cast<uint4>(pack));
  else
    __stcg(words, opforge::bit_cast<uint4>(pack));
}

// The host's side. A is [rows, depth], and every tensor is contiguous.
template <typename T, typename Epilogue>
class Launcher {
 public:
  Status plan(Plan& plan, const Input& a, int64_t columns,
              std::initializer_list<const Input*> others) {
    const int64_t rows = a.rows(), depth = a.size(-1);
    if (depth == 0 || depth % 8 || columns % 8) {
      return plan.decline("needs widths that are multiples of 8");
    }
    if (rows >= 1 << 24 || (columns | depth) >= 1 << 20) {
      return plan.decline("takes fewer than 2^24 rows, and widths below 2^20");
    }
    if (a.alignment() < 16) return plan.copy(a);
    for (const Input* each : others) {
      if (each->alignment() < 16) return plan.copy(*each);
    }
    problem_.rows = rows, problem_.columns = columns, problem_.steps = ceil_div(depth, tile_depth);
    problem_.down = ceil_div(rows, cluster * tile_rows);
    problem_.across = ceil_div(columns, width_for<Epilogue>);
    problem_.group = TUNE_GROUP;

    int processors = 0;
    OPFORGE_TRY(gpu::check(plan, gpu::processor_count(&processors, plan.device_index())));
    // The fewest clusters that take no more rounds, which draws less power.
    const int64_t tiles = problem_.down * problem_.across;
    blocks_ = tiles ? cluster * ceil_div(tiles, ceil_div(tiles, processors / cluster)) : 0;
    return ok;
  }

  Status launch(const Context& context, const Input& a, std::initializer_list<const Input*> b,
                const Epilogue& epilogue) const {
    if (blocks_ == 0) return ok;
    constexpr size_t bytes = sizeof(Shared<T>);
    const auto kernel = with_epilogue<T, Epilogue>;
    // This also gives a new thread, such as autograd's, the context that the driver's call needs.
    OPFORGE_TRY(gpu::check(context, gpu::allow_shared(kernel, bytes, context.device_index())));
    Problem problem = problem_;
    OPFORGE_TRY(hopper::describe(context, problem.a, a.address(), a.rows(), a.size(-1), tile_rows));
    hopper::TensorMap* map = problem.b;
    for (const Input* each : b) {
      OPFORGE_TRY(hopper::describe(context, *map++, each->address(), each->size(0), each->size(1),
                                   Epilogue::paired ? tile_columns / 2 : tile_depth));
    }
    kernel<<<blocks_, threads, bytes, gpu::stream(context)>>>(problem, epilogue);
    return gpu::check(context, gpu::last_error());
  }

 private:
  Problem problem_{};
  unsigned blocks_ = 0;
};

}  // namespace product
