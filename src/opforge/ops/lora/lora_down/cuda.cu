// One kernel rounds and stacks the factors, and a second reads x once for all of them.
#include "../../mma_gpu.h"
#include "op.h"

using opforge::ceil_div, tensor_cores::load_piece, tensor_cores::Piece;

constexpr int lanes = 32, warps = 8, threads = warps * lanes, most_factors = 8;
constexpr int block_rows = 32, block_ranks = 48;  // Three adapters of rank 16.
constexpr int step = 32;                          // The columns that a warp takes at once.

template <typename T>
struct Factors {
  struct {
    const void* from;
    T* to;
    int64_t count;
    bool wide;
  } each[most_factors];
};

template <typename T>
__global__ void stack(const __grid_constant__ Factors<T> factors) {
  const auto& factor = factors.each[blockIdx.y];
  const int64_t at = (int64_t{blockIdx.x} * threads + threadIdx.x) * 4;
  if (at >= factor.count) return;
  gpu::Pack<T, 4> rounded;
  if (factor.wide) {
    const auto values = gpu::load<4>(static_cast<const float*>(factor.from) + at);
#pragma unroll
    for (int i = 0; i < 4; ++i) rounded[i] = values[i];
  } else {
    rounded = gpu::load<4>(static_cast<const T*>(factor.from) + at);
  }
  gpu::store(factor.to + at, rounded);
}

// A block's warps share out the columns, and each lane feeds the tensor cores what it loaded.
template <typename T>
__global__ __launch_bounds__(threads, 2) void multiply(const T* x, const T* a, T* low,
                                                       int64_t tokens, int width, int ranks,
                                                       float scale) {
  __shared__ float shares[warps][block_rows][block_ranks];
  const int warp = threadIdx.x / lanes, group = threadIdx.x % lanes / 4, place = threadIdx.x % 4;
  const int64_t top = int64_t{blockIdx.x} * block_rows;
  const int first = blockIdx.y * block_ranks;

  float sums[block_rows / 16][block_ranks / 8][4] = {};
#pragma unroll 2
  for (int start = warp * step; start < width; start += warps * step) {
    const int column = start + 8 * place;
    const auto piece = [&](const T* matrix, int64_t row, int64_t rows) {
      return row < rows && column < width ? load_piece(matrix + row * width + column) : Piece{};
    };
    Piece of_x[block_rows / 8], of_a[block_ranks / 8];
#pragma unroll
    for (int i = 0; i < block_rows / 8; ++i) of_x[i] = piece(x, top + 8 * i + group, tokens);
#pragma unroll
    for (int j = 0; j < block_ranks / 8; ++j) of_a[j] = piece(a, first + 8 * j + group, ranks);
#pragma unroll
    for (int i = 0; i < block_rows / 16; ++i) {
#pragma unroll
      for (int j = 0; j < block_ranks / 8; ++j) {
        tensor_cores::mma<T>(sums[i][j], &of_x[2 * i][0], &of_x[2 * i + 1][0], &of_a[j][0]);
        tensor_cores::mma<T>(sums[i][j], &of_x[2 * i][2], &of_x[2 * i + 1][2], &of_a[j][2]);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < block_rows / 8; ++i) {
#pragma unroll
    for (int j = 0; j < block_ranks / 8; ++j) {
      const float* pair = sums[i / 2][j] + i % 2 * 2;
      gpu::store<2>(&shares[warp][8 * i + group][8 * j + 2 * place], {pair[0], pair[1]});
    }
  }
  __syncthreads();
  for (int index = threadIdx.x; index < block_rows * block_ranks; index += threads) {
    const int row = index / block_ranks, rank = index % block_ranks;
    if (top + row >= tokens || first + rank >= ranks) continue;
    float sum = 0;
    for (const auto& share : shares) sum += share[row][rank];
    low[(top + row) * ranks + first + rank] = scale * sum;
  }
}

template <typename T>
struct LoraDown {
  Status plan(const Args& args, Plan& plan) {
    if (!tensor_cores::available(multiply<T>)) return plan.decline("needs sm_80 or newer");
    const int64_t width = args.x.size(1), rank = args.a[0].size(0);
    if (width % 8 || rank % 4) return plan.decline("needs multiples of 8 columns and of 4 ranks");
    if (width >= 1 << 30 || rank >= 1 << 16) return plan.decline("takes no factors so large");
    if (args.a.size() + args.b.size() > most_factors) {
      return plan.decline("takes at most %d factors", most_factors);
    }
    if (args.x.alignment() < 16) return plan.copy(args.x);
    if (args.a.alignment() < 16) return plan.copy(args.a);
    return args.b.alignment() < 16 ? plan.copy(args.b) : ok;
  }

  Status launch(const Args& args, const Context& context) const {
    Factors<T> factors{};
    int count = 0;
    int64_t largest = 0;
    const auto add = [&](const opforge::Inputs& list, T* to) {
      for (const Input& each : list) {
        factors.each[count++] = {each.address(), to, each.numel(), each.dtype().bits == 32};
        to += each.numel();
        if (each.numel() > largest) largest = each.numel();
      }
    };
    add(args.a, args.stacked_a.data<T>());
    add(args.b, args.stacked_b.data<T>());
    const dim3 copies(ceil_div(largest, 4 * threads), count);
    OPFORGE_TRY(gpu::launch(context, stack<T>, copies, threads, factors));

    const int64_t tokens = args.x.size(0), ranks = args.low.size(1);
    const dim3 blocks(ceil_div(tokens, block_rows), ceil_div(ranks, block_ranks));
    return gpu::launch(context, multiply<T>, blocks, threads, args.x.data<T>(),
                       args.stacked_a.data<T>(), args.low.data<T>(), tokens, args.x.size(1), ranks,
                       args.scale);
  }
};

OPFORGE_KERNEL(LoraDown, half, bfloat16)
