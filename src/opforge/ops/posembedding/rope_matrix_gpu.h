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

constexpr int block_threads = 256;
// On an H100 at 1 x 24 x 28800 x 128, groups of 4 to 8 heads are level, and 2 is 3% slower.
constexpr int group_heads = 4;

// Also copies the matrix into dense[from][to], so that both directions read it the same way.
template <typename T>
__global__ void find_sources(Operands<T> in, Source* __restrict__ sources, T* __restrict__ dense) {
  const int to = blockIdx.x * blockDim.y + threadIdx.y;
  // With one non-zero entry, the sums of the entries and of their indices are its own.
  float count = 0.0f, column = 0.0f, weight = 0.0f;
#pragma unroll 4
  for (int k = threadIdx.x; k < (to < in.width ? in.width : 0); k += gpu::lane_group) {
    const T entry = in.matrix[k * in.from_stride + to * in.to_stride];
    dense[k * in.width + to] = entry;
    if (entry != 0.0f) count += 1.0f, column += k, weight += entry;
  }
  count = gpu::group_sum(count), column = gpu::group_sum(column), weight = gpu::group_sum(weight);
  if (threadIdx.x == 0 && to < in.width) {
    sources[to] = {count > 1.0f ? -1 : count == 1.0f ? static_cast<int>(column) : to, weight};
  }
}

// One thread's pack of columns, for a group of heads.
template <typename T, int Size, Direction direction>
struct Columns {
  using Pack = gpu::Pack<T, Size>;
  static constexpr bool forward = direction == Direction::forward;

  const T *x, *sin;  // The starts of rows.
  T* out;
  int64_t x_stride, out_stride;  // From head to head.
  int column, heads;
  Pack cosines, sines;

  // A short group repeats its first head, which keeps the loads free of branches.
  __device__ const T* row(int head) const { return x + (head < heads ? head : 0) * x_stride; }

  template <typename Term>
  __device__ void finish(int head, Pack own, Term term) const {
#pragma unroll
    for (int i = 0; i < Size; ++i) own[i] = fmaf(own[i], cosines[i], term(i));
    if (head < heads) gpu::store(out + head * out_stride + column, own);
  }

  // moved(row, own pack) gives the pack of the columns' sources in that row.
  template <typename Moved>
  __device__ void permute(const Pack (&own)[group_heads], const gpu::Pack<Source, Size>& from,
                          Moved moved) const {
    const Pack scales = forward ? sines : moved(sin, sines);
    float factor[Size];
#pragma unroll
    for (int i = 0; i < Size; ++i) factor[i] = scales[i] * from[i].weight;
#pragma unroll
    for (int head = 0; head < group_heads; ++head) {
      const Pack other = moved(row(head), own[head]);
      finish(head, own[head], [&](int i) { return other[i] * factor[i]; });
    }
  }

  // Two heads share each load of the matrix. More would cost the other paths their registers.
  __device__ void multiply(const T* dense, int width) const {
#pragma unroll 1
    for (int head = 0; head < heads; head += 2) {
      float sums[2][Size] = {};
#pragma unroll 1
      for (int k = 0; k < width; k += Size) {
        const Pack values[2] = {gpu::load<Size>(row(head) + k), gpu::load<Size>(row(head + 1) + k)};
        const Pack scales = gpu::load<Size>(sin + k);
#pragma unroll
        for (int a = 0; a < Size; ++a) {
          const Pack entries = gpu::load<Size>(dense + (k + a) * width + column);
#pragma unroll
          for (int h = 0; h < 2; ++h) {
            const float value = forward ? float(values[h][a]) : values[h][a] * scales[a];
#pragma unroll
            for (int i = 0; i < Size; ++i) sums[h][i] = fmaf(value, entries[i], sums[h][i]);
          }
        }
      }
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        finish(head + h, gpu::load<Size>(row(head + h) + column),
               [&](int i) { return forward ? sums[h][i] * sines[i] : sums[h][i]; });
      }
    }
  }
};

// Blocks that share a position's tables are neighbours, so all but the first find them in L2.
template <typename T, int Size, Direction direction>
__global__ __launch_bounds__(block_threads, 3) void rotate(Operands<T> in,
                                                           const Source* __restrict__ sources,
                                                           const T* __restrict__ dense,
                                                           unsigned groups, unsigned tiles) {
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
      gpu::load<Size>(in.cos + position * in.cos_stride + column),
      gpu::load<Size>(in.sin + position * in.sin_stride + column)};
  // Asked for before the sources are known, so that the two waits overlap.
  Pack own[group_heads];
#pragma unroll
  for (int h = 0; h < group_heads; ++h) own[h] = gpu::load<Size>(columns.row(h) + column);
  const gpu::Pack<Source, Size> from = gpu::load<Size>(sources + column);

  bool several = false, shifted = from[0].column % Size == 0, swapped = Size > 1;
#pragma unroll
  for (int i = 0; i < Size; ++i) {
    several |= from[i].column < 0;
    shifted &= from[i].column == from[0].column + i;
    swapped &= from[i].column == column + (i ^ 1);
  }
  if (several) {
    columns.multiply(dense, in.width);
  } else if (shifted) {  // Halves.
    columns.permute(own, from, [&](const T* row, const Pack&) {
      return gpu::load<Size>(row + from[0].column);
    });
  } else if (swapped) {  // Interleaved pairs.
    columns.permute(own, from, [](const T*, const Pack& mine) {
      Pack other;
#pragma unroll
      for (int i = 0; i < Size; ++i) other[i] = mine[(i ^ 1) % Size];
      return other;
    });
  } else {
    columns.permute(own, from, [&](const T* row, const Pack&) {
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
  int64_t groups, tiles, blocks;

  Status plan(const Args& args, Plan& plan) {
    const Input& x = args.*input;
    OPFORGE_TRY(require_dense_rows(args, x, plan));
    if (x.numel() == 0) return ok;
    const int64_t width = x.size(3);
    if (width > max_width) return plan.decline("takes rows of at most %d", max_width);
    const bool packed = gpu::packable(x) && gpu::packable(args.sin) && gpu::packable(args.cos);
    kernel = packed ? rotate<T, gpu::widest<T>, direction> : rotate<T, 1, direction>;
    const int64_t items = x.size(2) * width / (packed ? gpu::widest<T> : 1);
    tiles = opforge::ceil_div(items, block_threads);
    groups = opforge::ceil_div(x.size(1), group_heads);
    blocks = x.size(0) * tiles * groups;
    if (items > INT32_MAX || blocks > INT32_MAX) return plan.decline("has too large a grid");
    plan.set_workspace(width * sizeof(Source) + width * width * sizeof(T));
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    if (blocks == 0) return ok;
    const Operands<T> in(args, args.*input, direction);
    Source* sources = context.workspace<Source>();
    T* dense = reinterpret_cast<T*>(sources + in.width);
    OPFORGE_TRY(gpu::launch(context, find_sources<T>, opforge::ceil_div(in.width, 4),
                            dim3(gpu::lane_group, 4), in, sources, dense));
    return gpu::launch(context, kernel, blocks, block_threads, in, sources, dense, groups, tiles);
  }
};
