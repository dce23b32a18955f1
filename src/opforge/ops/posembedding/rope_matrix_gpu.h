// A small kernel finds each output column's source in the matrix, and the main kernel reads its
// answer from the workspace. So every call sees the matrix as it is now, and the host never waits.
//
// A thread owns one pack of columns at one position, and takes several heads through it, so that
// the tables and the sources are read once for all of them.
#pragma once

#include <opforge/gpu.h>

#include "rope_matrix_layout.h"

namespace gpu = opforge::gpu;

struct alignas(8) Source {
  int32_t column;  // Negative if there are several.
  float weight;
};

template <int N>
struct Count {
  static constexpr int value = N;
};

constexpr int block_threads = 256;
constexpr int heads_at_once = 4;

template <typename T>
__global__ void find_sources(Operands<T> in, Source* __restrict__ sources) {
  const int to = blockIdx.x * blockDim.y + threadIdx.y;
  // With one non-zero entry, the sums of the entries and of their indices are its own.
  float count = 0.0f, column = 0.0f, weight = 0.0f;
#pragma unroll 4
  for (int k = threadIdx.x; k < (to < in.width ? in.width : 0); k += gpu::lane_group) {
    const float entry = in.matrix[k * in.from_stride + to * in.to_stride];
    if (entry != 0.0f) count += 1.0f, column += k, weight += entry;
  }
  count = gpu::group_sum(count), column = gpu::group_sum(column), weight = gpu::group_sum(weight);
  if (threadIdx.x == 0 && to < in.width) {
    sources[to] = {count > 1.0f ? -1 : count == 1.0f ? static_cast<int>(column) : to, weight};
  }
}

// One thread's columns, for heads_at_once heads.
template <typename T, int Size, Direction direction>
struct Columns {
  using Pack = gpu::Pack<T, Size>;
  static constexpr bool forward = direction == Direction::forward;

  const T *x, *sin;  // The starts of rows.
  T* out;
  int64_t x_stride, out_stride;  // From head to head.
  int column, heads;
  Pack cos;

  // Stores x * cos + moved(head, own pack)[i] * factor[i] for each head.
  template <int Unroll, typename Moved>
  __device__ void rotate(const float (&factor)[Size], Moved moved) const {
#pragma unroll 1
    for (int first = 0; first < heads; first += Unroll) {
      Pack own[Unroll], other[Unroll];
#pragma unroll
      for (int h = 0; h < Unroll; ++h) {
        const T* row = x + (first + h < heads ? first + h : first) * x_stride;
        own[h] = gpu::load<Size>(row + column);
        other[h] = moved(row, own[h]);
      }
#pragma unroll
      for (int h = 0; h < Unroll; ++h) {
#pragma unroll
        for (int i = 0; i < Size; ++i) own[h][i] = fmaf(own[h][i], cos[i], other[h][i] * factor[i]);
        if (first + h < heads) gpu::store(out + (first + h) * out_stride + column, own[h]);
      }
    }
  }

  __device__ void multiply(const Operands<T>& in) const {
#pragma unroll 1
    for (int head = 0; head < heads; ++head) {
      const T* row = x + head * x_stride;
      float sums[Size] = {};
#pragma unroll 1
      for (int k = 0; k < in.width; k += Size) {
        const Pack values = gpu::load<Size>(row + k), sines = gpu::load<Size>(sin + k);
#pragma unroll
        for (int a = 0; a < Size; ++a) {
          // A pack of the matrix runs along the outputs going forward, along the inputs going back.
          const Pack entries =
              gpu::load<Size>(forward ? in.matrix + (k + a) * in.from_stride + column
                                      : in.matrix + (column + a) * in.to_stride + k);
#pragma unroll
          for (int b = 0; b < Size; ++b) {
            if (forward) sums[b] = fmaf(values[a], entries[b], sums[b]);
            if (!forward) sums[a] = fmaf(values[b] * sines[b], entries[b], sums[a]);
          }
        }
      }
      Pack own = gpu::load<Size>(row + column);
      const Pack sines = gpu::load<Size>(sin + column);
#pragma unroll
      for (int i = 0; i < Size; ++i) {
        own[i] = fmaf(own[i], cos[i], forward ? sums[i] * sines[i] : sums[i]);
      }
      gpu::store(out + head * out_stride + column, own);
    }
  }
};

// Blocks that share a position's tables are neighbours, so all but the first find them in L2.
template <typename T, int Size, Direction direction>
__global__ __launch_bounds__(block_threads,
                             4) void rotate(Operands<T> in, const Source* __restrict__ sources,
                                            unsigned groups, int group_heads, unsigned tiles) {
  using Pack = gpu::Pack<T, Size>;
  const unsigned group = blockIdx.x % groups, tile = blockIdx.x / groups % tiles;
  const int64_t batch = blockIdx.x / groups / tiles, head = int64_t{group} * group_heads;
  const unsigned packs = in.width / Size, item = tile * block_threads + threadIdx.x;
  const int64_t position = item / packs;
  const int column = item % packs * Size;
  if (position >= in.length) return;

  const Columns<T, Size, direction> columns{
      in.x + batch * in.batch_stride + head * in.head_stride + position * in.row_stride,
      in.sin + position * in.sin_stride,
      in.out + ((batch * in.heads + head) * in.length + position) * in.width,
      in.head_stride,
      in.length * in.width,
      column,
      static_cast<int>(opforge::clamp(in.heads - head, 0, group_heads)),
      gpu::load<Size>(in.cos + position * in.cos_stride + column)};
  const Pack own_sines = gpu::load<Size>(columns.sin + column);
  const gpu::Pack<Source, Size> from = gpu::load<Size>(sources + column);

  bool dense = false, shifted = from[0].column % Size == 0, swapped = Size > 1;
#pragma unroll
  for (int i = 0; i < Size; ++i) {
    dense |= from[i].column < 0;
    shifted &= from[i].column == from[0].column + i;
    swapped &= from[i].column == column + (i ^ 1);
  }
  if (dense) return columns.multiply(in);

  const auto run = [&](auto unroll, auto moved) {
    const Pack sines = direction == Direction::forward ? own_sines : moved(columns.sin, own_sines);
    float factor[Size];
#pragma unroll
    for (int i = 0; i < Size; ++i) factor[i] = sines[i] * from[i].weight;
    columns.template rotate<decltype(unroll)::value>(factor, moved);
  };
  if (shifted) {  // Halves.
    run(Count<heads_at_once>{},
        [&](const T* row, const Pack&) { return gpu::load<Size>(row + from[0].column); });
  } else if (swapped) {  // Interleaved pairs.
    run(Count<heads_at_once>{}, [](const T*, const Pack& own) {
      Pack other;
#pragma unroll
      for (int i = 0; i < Size; ++i) other[i] = own[(i ^ 1) % Size];
      return other;
    });
  } else {
    run(Count<2>{}, [&](const T* row, const Pack&) {
      Pack other;
#pragma unroll
      for (int i = 0; i < Size; ++i) other[i] = row[from[i].column];
      return other;
    });
  }
}

template <typename T, Direction direction, Input Args::* input>
struct Rotation {
  static constexpr bool strided = true;
  decltype(&rotate<T, 1, direction>) kernel;
  int64_t groups, group_heads, tiles, blocks;

  Status plan(const Args& args, Plan& plan) {
    const Input& x = args.*input;
    OPFORGE_TRY(require_dense_rows(args, x, plan));
    if (x.numel() == 0) return ok;
    const bool packed = gpu::packable(x) && gpu::packable(args.matrix) && gpu::packable(args.sin) &&
                        gpu::packable(args.cos);
    kernel = packed ? rotate<T, gpu::widest<T>, direction> : rotate<T, 1, direction>;
    const int64_t items = x.size(2) * x.size(3) / (packed ? gpu::widest<T> : 1);
    tiles = opforge::ceil_div(items, block_threads);
    group_heads = heads_at_once;
    groups = opforge::ceil_div(x.size(1), group_heads);
    blocks = x.size(0) * tiles * groups;
    if (items > INT32_MAX || blocks > INT32_MAX) return plan.decline("has too large a grid");
    plan.set_workspace(x.size(3) * sizeof(Source));
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    if (blocks == 0) return ok;
    const Operands<T> in(args, args.*input, direction);
    Source* sources = context.workspace<Source>();
    OPFORGE_TRY(gpu::launch(context, find_sources<T>, opforge::ceil_div(in.width, 4),
                            dim3(gpu::lane_group, 4), in, sources));
    return gpu::launch(context, kernel, blocks, block_threads, in, sources, groups, group_heads,
                       tiles);
  }
};
