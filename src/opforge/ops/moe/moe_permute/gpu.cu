// A stable counting sort without atomics, so that a row's place is the same in every run.
// Invalid ids count as one expert after the last: their rows are zero and their index is -1.
#include <opforge/gpu.h>

#include "../../indices.h"
#include "op.h"

namespace gpu = opforge::gpu;

// Choices that are counted together, and the most threads in any block.
constexpr int chunk = 256;

struct Sort {
  Indices ids;
  int choices, experts, chunks;
  int32_t* counts;  // [experts + 1, chunks]; once summed, of this chunk and those before it.
  int32_t* row_index;
  int32_t* offsets;

  __device__ int expert(int64_t choice) const { return ids.within(choice, experts, experts); }

  // From the summed counts and offsets, and the place in its chunk that row_index holds.
  __device__ int counted_row(int choice, int own) const {
    const int part = choice / chunk;
    return (own ? offsets[own - 1] : 0) + (part ? counts[own * chunks + part - 1] : 0) +
           row_index[choice];
  }

  // From the ids alone: how many choices come before this one of this expert.
  __device__ int searched_row(int choice, int own) const {
    int before = 0;
    for (int other = 0; other < choices; ++other) before += expert(other) < own + (other < choice);
    return before;
  }
};

__global__ __launch_bounds__(chunk) void count_chunks(Sort sort) {
  __shared__ int experts[chunk];
  const int64_t choice = int64_t{blockIdx.x} * chunk + threadIdx.x;
  const int own = experts[threadIdx.x] = choice < sort.choices ? sort.expert(choice) : -1;
  for (int expert = threadIdx.x; expert <= sort.experts; expert += chunk) {
    sort.counts[expert * sort.chunks + blockIdx.x] = 0;
  }
  __syncthreads();
  if (own < 0) return;
  int before = 0, all = 0;
#pragma unroll 32
  for (int other = 0; other < chunk; ++other) {
    all += experts[other] == own;
    before += experts[other] == own && other < threadIdx.x;
  }
  sort.row_index[choice] = before;
  if (before == 0) sort.counts[own * sort.chunks + blockIdx.x] = all;
}

// Each block writes the running sums of `length` values that lie `step` apart.
__global__ __launch_bounds__(chunk) void running_sums(const int32_t* in, int step, int32_t* out,
                                                      int length) {
  constexpr int groups = chunk / gpu::lane_group;
  __shared__ int totals[groups];
  in += blockIdx.x * length, out += blockIdx.x * length;
  for (int first = 0, carry = 0; first < length; first += chunk) {
    const int at = first + threadIdx.x;
    int sum = at < length ? in[at * step] : 0, total = sum;
    for (int distance = 1; distance < gpu::lane_group; distance *= 2) {
      const int other = gpu::shuffle_xor(total, distance);
      if (threadIdx.x & distance) sum += other;
      total += other;
    }
    totals[threadIdx.x / gpu::lane_group] = total;
    __syncthreads();
    for (int group = 0; group < groups; ++group) {
      if (group == threadIdx.x / gpu::lane_group) sum += carry;
      carry += totals[group];
    }
    if (at < length) out[at] = sum;
    __syncthreads();
  }
}

// A block reads one token and writes its k rows. With a single chunk it needs no kernel before it.
template <typename Unit>
__global__ __launch_bounds__(chunk) void scatter(Sort sort, const void* all_x, void* all_rows,
                                                 int k, int64_t units) {
  __shared__ int targets[chunk];
  const bool alone = sort.chunks <= 1;
  if (alone && blockIdx.x == gridDim.x - 1) {
    for (int expert = threadIdx.x; expert < sort.experts; expert += blockDim.x) {
      sort.offsets[expert] = sort.searched_row(0, expert + 1);
    }
    return;
  }
  const Unit* x = static_cast<const Unit*>(all_x) + blockIdx.x * units;
  Unit* rows = static_cast<Unit*>(all_rows);
  const Unit head = threadIdx.x < units ? x[threadIdx.x] : Unit{};  // In flight during the look-up.

  for (int64_t first = 0; first < k; first += blockDim.x) {
    const int count = opforge::clamp(k - first, 0, blockDim.x);
    if (first) __syncthreads();
    if (threadIdx.x < count) {
      const int choice = blockIdx.x * k + first + threadIdx.x, own = sort.expert(choice);
      const int row = alone ? sort.searched_row(choice, own) : sort.counted_row(choice, own);
      sort.row_index[choice] = own < sort.experts ? row : -1;
      targets[threadIdx.x] = own < sort.experts ? row : ~row;
    }
    __syncthreads();
    for (int64_t at = threadIdx.x; at < units; at += blockDim.x) {
      const Unit value = at == threadIdx.x ? head : x[at];
      for (int j = 0; j < count; ++j) {
        const int row = targets[j];
        rows[(row < 0 ? ~row : row) * units + at] = row < 0 ? Unit{} : value;
      }
    }
  }
}

struct MoePermute {
  decltype(&scatter<uint4>) kernel;
  int64_t units, chunks, threads;

  Status plan(const Args& args, Plan& plan) {
    const bool packed = gpu::packable(args.x);
    kernel = packed ? scatter<uint4> : scatter<uint16_t>;
    units = args.x.size(-1) * args.x.dtype().bits / (packed ? 128 : 16);
    threads = opforge::clamp(opforge::ceil_div(units, 64) * 64, 64, chunk);
    chunks = opforge::ceil_div(args.expert_ids.numel(), chunk);
    if (args.num_experts > 1 << 28 || (args.num_experts + 1) * chunks > 1 << 28) {
      return plan.decline("has too many experts for this many rows");
    }
    if (chunks > 1) plan.set_workspace((args.num_experts + 1) * chunks * sizeof(int32_t));
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    const int choices = args.expert_ids.numel(), experts = args.num_experts;
    const Sort sort{Indices(args.expert_ids),
                    choices,
                    experts,
                    static_cast<int>(chunks),
                    context.workspace<int32_t>(),
                    args.row_index.data<int32_t>(),
                    args.offsets.data<int32_t>()};
    if (chunks > 1) {
      OPFORGE_TRY(gpu::launch(context, count_chunks, chunks, chunk, sort));
      OPFORGE_TRY(gpu::launch(context, running_sums, experts + 1, chunk, sort.counts, 1,
                              sort.counts, chunks));
      OPFORGE_TRY(gpu::launch(context, running_sums, 1, chunk, sort.counts + chunks - 1, chunks,
                              sort.offsets, experts));
    }
    const int64_t blocks = (choices ? args.x.rows() : 0) + (chunks <= 1);
    return gpu::launch(context, kernel, blocks, threads, sort, args.x.address(),
                       args.rows.address(), args.expert_ids.size(-1), units);
  }
};

OPFORGE_KERNEL(MoePermute)
