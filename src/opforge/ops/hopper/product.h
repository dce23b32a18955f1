// Matrix products for Hopper, whose results go through an epilogue instead of to memory.
//
// One launch computes a few results. Each is a sum of terms A @ B, added up in float32.
//
// A block's warps have three roles. One feeds a ring of stages by TMA. Two warpgroups multiply a
// 128 x 256 tile, round it, and leave it in shared memory. Three warps run the epilogue on it while
// the next tile is multiplied, so the epilogue's own loads and stores are hidden.
// The blocks of a cluster take neighbouring rows, and each loads its share of B for all of them.
//
// An epilogue has these members.
//
//   paired        If true, a term has two B's, and a tile has 128 columns of each.
//   whole_warps   If true, a warp takes a row of a tile together, even past the last column.
//   fetch         Fetched fetch(place): starts the loads that 8 elements need.
//   apply         void apply(products, fetched, place): takes 8 elements of each B's product.
#pragma once

#include "instructions.h"

namespace product {

namespace gpu = opforge::gpu;
using hopper::Barrier;

constexpr int warpgroup = 128, threads = 3 * warpgroup, finishers = 96, cluster = 2;
constexpr int tile_rows = 128, tile_columns = 256, tile_depth = hopper::box_columns;
// On an H100, three stages were 2% slower, and clusters of four 5%, since only 30 of those fit.
constexpr int stages = 4, band = 8;
constexpr int a_bytes = tile_rows * hopper::box_row_bytes;
constexpr int b_bytes = tile_columns * hopper::box_row_bytes, stage_bytes = a_bytes + b_bytes;
constexpr int square_bytes = tile_depth * hopper::box_row_bytes;  // A box that is not K-major.

// Beside the stages there is room for half of a finished tile. Half h has the rows whose bit 3 is
// h, which is half of each thread's sums. The padding spreads rows over the banks.
constexpr int half_rows = tile_rows / 2, pitch = tile_columns + 8;

// Tiles' numbers go round a ring that needs no guard: the loads run at most `stages` tiles ahead of
// the multiplying, and that at most two ahead of the epilogue.
constexpr int announcements = 8;

template <typename T>
struct Shared {
  char ring[stages][stage_bytes];
  T finished[half_rows][pitch];
  uint64_t loaded[stages], multiplied[stages], written, read, announced[announcements];
  uint32_t tiles[announcements];
};

__device__ inline Barrier barrier(const uint64_t& word) { return {hopper::address_of(&word)}; }

// Of 8 elements in a result. The index is as in a contiguous matrix.
struct Place {
  int row, column;
  int64_t index;
};

template <typename T>
using Eight = gpu::Packed<T, 8>;

// A stage of the ring, and the parity of the laps that led to it.
struct Turn {
  uint32_t index = 0, lap = 0;

  __device__ void advance() {
    if (++index == stages) index = 0, lap ^= 1;
  }
};

template <typename Finisher, bool AKMajor, bool BKMajor, int Results = 1, int Terms = 1>
struct Problem {
  using Epilogue = Finisher;
  static constexpr int most_results = Results;
  static constexpr bool a_k_major = AKMajor, b_k_major = BKMajor;
  static constexpr int b_count = Epilogue::paired ? 2 : 1, tile_width = tile_columns / b_count;

  struct Result {
    Epilogue epilogue;
    int rows, columns;
    int down, across;  // In tiles of a cluster.
    int first_term, steps;
  };

  hopper::TensorMap a[Terms], b[Terms][b_count];
  int depths[Terms];
  Result results[Results];
  int count;
  unsigned* claimed;  // The number of tiles that clusters have asked for.
};

// One role's way through its block's tiles. A cluster claims each when it is ready for it. Fixed
// shares would take twice as long whenever another kernel, such as NCCL's, holds a few processors.
template <typename Problem, typename T>
class Tiles {
 public:
  int result, row, column;

  __device__ Tiles(const Problem& problem, Shared<T>& shared)
      : problem_(problem), shared_(shared) {}

  // By the one thread that loads. Each gives false if no tile is left.
  __device__ bool claim() {
    if (blockIdx.x % cluster == 0) {
      const uint32_t tile = atomicAdd(problem_.claimed, 1);
      for (int block = cluster - 1; block >= 0; --block) {
        announced().deliver(block, hopper::address_of(&shared_.tiles[seen_ % announcements]), tile);
      }
    }
    return locate(receive());
  }

  // By a whole warp. The shuffle shows the compiler that its threads agree.
  __device__ bool next() { return locate(__shfl_sync(~0u, receive(), 0)); }

 private:
  __device__ Barrier announced() const { return barrier(shared_.announced[seen_ % announcements]); }

  __device__ unsigned receive() {
    announced().wait(seen_ / announcements % 2);
    return shared_.tiles[seen_++ % announcements];
  }

  // Tiles go down a band of rows before they go across, so that its part of A stays in L2.
  __device__ bool locate(unsigned tile) {
#pragma unroll 1
    for (int i = 0; i < (Problem::most_results == 1 ? 1 : problem_.count); ++i) {
      const unsigned down = problem_.results[i].down, across = problem_.results[i].across;
      if (tile < down * across) {
        const unsigned top = tile / (band * across) * band, within = tile - top * across;
        const unsigned height = down - top < band ? down - top : band;
        result = i;
        row = ((top + within % height) * cluster + blockIdx.x % cluster) * tile_rows;
        column = within / height * Problem::tile_width;
        return true;
      }
      tile -= down * across;
    }
    return false;
  }

  const Problem& problem_;
  Shared<T>& shared_;
  unsigned seen_ = 0;
};

template <typename Problem, typename T>
__device__ void load(const Problem& problem, Shared<T>& shared) {
  constexpr int share = tile_columns / cluster;
  const int first = blockIdx.x % cluster * share;  // The columns of the tile that this block loads.
  Turn turn;
  for (Tiles tile(problem, shared); tile.claim();) {
    const auto& result = problem.results[tile.result];
#pragma unroll 1
    for (int step = 0, term = result.first_term, k = 0; step < result.steps; ++step) {
      const Barrier loaded = barrier(shared.loaded[turn.index]);
      const uint32_t a = hopper::address_of(shared.ring[turn.index]);
      const uint32_t b = a + a_bytes + first * hopper::box_row_bytes;
      barrier(shared.multiplied[turn.index]).wait(turn.lap ^ 1);
      loaded.arrive_expecting(stage_bytes);
      if constexpr (Problem::a_k_major) {
        hopper::load_box(a, problem.a[term], tile.row, k, loaded);
      } else {
        hopper::load_box(a, problem.a[term], k, tile.row, loaded);
        hopper::load_box(a + square_bytes, problem.a[term], k, tile.row + tile_depth, loaded);
      }
      const auto& map = problem.b[term][first / Problem::tile_width];
      const int own = tile.column + first % Problem::tile_width;
      if constexpr (Problem::b_k_major) {
        hopper::multicast_box<cluster>(b, map, own, k, loaded);
      } else {
#pragma unroll
        for (int i = 0; i < share / tile_depth; ++i) {
          hopper::multicast_box<cluster>(b + i * square_bytes, map, k, own + i * tile_depth,
                                         loaded);
        }
      }
      turn.advance();
      if ((k += tile_depth) >= problem.depths[term]) ++term, k = 0;
    }
  }
  // The other blocks signal these barriers, so this one must outlive their last signals.
  for (int i = 0; i < stages; ++i, turn.advance()) {
    barrier(shared.multiplied[turn.index]).wait(turn.lap ^ 1);
  }
}

// WGMMA's descriptor of an operand, and what to add to it to go 16 further along the summed axis.
template <bool KMajor>
struct Operand {
  static constexpr int stride = KMajor ? 2 : hopper::box_row_bytes;
  uint64_t descriptor;

  __device__ explicit Operand(uint32_t address)
      : descriptor(KMajor ? hopper::operand(address) : hopper::operand(address, square_bytes)) {}
};

template <typename Problem, typename T>
__device__ void multiply(const Problem& problem, Shared<T>& shared, int warp) {
  const int lane = threadIdx.x % 32;
  Turn turn;
  hopper::Sums sums{};  // Left undefined, they make CUDA 12 wait for each WGMMA in turn.
  uint32_t words[tile_columns / 8];  // Half of the sums, rounded.
  bool holding = false;              // The last tile's second half waits for the first to be read.

  const auto round = [&](int half) {
#pragma unroll
    for (int j = 0; j < tile_columns / 8; ++j) {
      words[j] = hopper::pair<T>(sums.values[4 * j + 2 * half], sums.values[4 * j + 2 * half + 1]);
    }
  };
  const auto hand_over = [&](int half) {
    auto* row = reinterpret_cast<uint32_t*>(shared.finished[8 * warp + lane / 4]);
    barrier(shared.read).wait(half ^ 1);
#pragma unroll
    for (int j = 0; j < tile_columns / 8; ++j) row[4 * j + lane % 4] = words[j];
    barrier(shared.written).arrive();
  };
  const auto release = [&](uint32_t stage) {
    if (lane < cluster) barrier(shared.multiplied[stage]).arrive_in(lane);
  };

  Tiles tile(problem, shared);
  for (bool more = tile.next(); more;) {
    const auto& result = problem.results[tile.result];
    uint32_t previous = 0;
    int step = 0;
#pragma unroll 1
    do {
      const uint32_t stage = hopper::address_of(shared.ring[turn.index]);
      const Operand<Problem::a_k_major> a(stage + warp / 4 * a_bytes / 2);
      const Operand<Problem::b_k_major> b(stage + a_bytes);
      barrier(shared.loaded[turn.index]).wait(turn.lap);
      sums.begin();
#pragma unroll
      for (int i = 0; i < tile_depth / 16; ++i) {
        sums.multiply<T, Problem::a_k_major, Problem::b_k_major>(
            a.descriptor + i * a.stride, b.descriptor + i * b.stride, step || i);
      }
      sums.commit();
      sums.wait<1>();
      if (step > 0) release(previous);
      if (holding && step == result.steps / 2) hand_over(1);
      previous = turn.index;
      turn.advance();
    } while (++step < result.steps);
    more = tile.next();  // While the last products run.
    sums.finish();
    release(previous);
    round(0);
    hand_over(0);
    round(1);
    holding = true;
  }
  if (holding) hand_over(1);
}

template <typename Problem, typename T>
__device__ void finish(const Problem& problem, Shared<T>& shared) {
  // A thread takes 8 columns of every few rows, and fetches for a batch of rows ahead.
  constexpr int across = Problem::tile_width / 8, stride = finishers / across, batch = 4;
  const int own_column = threadIdx.x % across * 8, first_row = threadIdx.x / across;
  struct Batch {
    typename Problem::Epilogue::Fetched items[batch];
  };

  for (Tiles tile(problem, shared); tile.next();) {
    const auto& result = problem.results[tile.result];
    const auto& epilogue = result.epilogue;
    const int column = tile.column + own_column;
    const int rows = Problem::Epilogue::whole_warps || column < result.columns ? result.rows : 0;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const auto for_batch = [&](int start, const auto& body) {
#pragma unroll
        for (int i = 0; i < batch; ++i) {
          const int line = start + i * stride + first_row;
          const int row = tile.row + line + (line & ~7) + 8 * half;
          if (line < half_rows && row < rows) {
            body(i, line, Place{row, column, int64_t{row} * result.columns + column});
          }
        }
      };
      Batch next{};
      const auto fetch = [&](int i, int, Place place) { next.items[i] = epilogue.fetch(place); };

      for_batch(0, fetch);
      barrier(shared.written).wait(half);
#pragma unroll 1
      for (int start = 0; start < half_rows; start += batch * stride) {
        const Batch now = next;
        for_batch(start + batch * stride, fetch);
        Eight<T> products[batch]
                         [Problem::b_count];  // All first: shared memory is slow, being busy.
        for_batch(start, [&](int i, int line, Place) {
#pragma unroll
          for (int b = 0; b < Problem::b_count; ++b) {
            products[i][b].load(&shared.finished[line][own_column + b * Problem::tile_width]);
          }
        });
        for_batch(start, [&](int i, int, Place place) {
          epilogue.apply(products[i], now.items[i], place);
        });
      }
      barrier(shared.read).arrive();
    }
  }
}

template <typename T, typename Problem>
__global__ __cluster_dims__(cluster, 1, 1)
    __launch_bounds__(threads, 1) void with_epilogue(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(1024) char memory[];  // The swizzle repeats at this distance.
  auto& shared = *reinterpret_cast<Shared<T>*>(memory);
  if (threadIdx.x == 0) {
    for (int i = 0; i < stages; ++i) {
      barrier(shared.loaded[i]).initialise(1);
      barrier(shared.multiplied[i]).initialise(cluster * 2 * warpgroup / 32);
    }
    for (const uint64_t& each : shared.announced) barrier(each).initialise(1);
    barrier(shared.written).initialise(2 * warpgroup);
    barrier(shared.read).initialise(finishers);
  }
  hopper::publish_barriers();

  // The shuffle shows the compiler that a warp's threads agree, so descriptors stay in uniform
  // registers.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  constexpr int registers = 168;  // What __launch_bounds__ leaves each thread.
  if (warp < 4) {
    hopper::trade_registers<registers, 120>();
    if (warp < 3) {
      finish(problem, shared);
    } else if (threadIdx.x == finishers) {
      load(problem, shared);
    }
  } else {
    hopper::trade_registers<registers, 192>();
    multiply(problem, shared, warp - 4);
  }
}

// The epilogue's tensors pass through once, and should not push the operands out of the L2 cache.
template <typename T>
__device__ Eight<T> stream_in(const T* address) {
  return opforge::bit_cast<Eight<T>>(__ldcs(reinterpret_cast<const uint4*>(address)));
}

template <typename T>
__device__ void stream_out(T* address, const gpu::Pack<T, 8>& pack) {
  __stcs(reinterpret_cast<uint4*>(address), opforge::bit_cast<uint4>(pack));
}

}  // namespace product
