// The GPU kernel of rope and its backward. One launch rotates q and k. A thread reads two packs
// of each table once, and applies them to the same columns of a few heads. In a partial
// rotation, further threads copy two packs each of the columns that pass through.
#pragma once

#include <opforge/gpu.h>

#include "rope_layout.h"

namespace gpu = opforge::gpu;

constexpr int threads = 256;
constexpr int heads_per_thread = 2;

// Threads are numbered by pack, then group of heads, then position, then batch.
struct Work {
  unsigned count, packs, q_groups, groups;
  int step, apart;  // A thread's packs start at pack * step, and `apart` columns further on.
  // Threads from turning_packs on copy. Their second packs end with the row, so the first of those
  // may be the last of the first packs again.
  unsigned turning_packs;
  int passed_apart;
};

template <Direction Way, typename T>
__device__ void rotate_pair(T& a, T& b, float cos_a, float cos_b, float sin_a, float sin_b) {
  const float x = a, y = b;
  a = fmaf(x, cos_a, Way == Direction::forward ? -y * sin_a : y * sin_b);
  b = fmaf(y, cos_b, Way == Direction::forward ? x * sin_b : -x * sin_a);
}

// Pairs lie across the two packs, or else are neighbours within each.
template <typename T, Direction Way, int Size, bool Within>
__global__ __launch_bounds__(threads) void rotate(Operands<T> in, Work work) {
  using Pack = gpu::Pack<T, Size>;
  const unsigned item = blockIdx.x * threads + threadIdx.x;
  if (item >= work.count) return;
  const unsigned pack = item % work.packs, row = item / work.packs;
  const bool turns = pack < work.turning_packs;
  const unsigned column =
      turns ? pack * work.step : unsigned(in.width) + (pack - work.turning_packs) * Size;
  const int apart = turns ? work.apart : work.passed_apart;
  const unsigned group = row % work.groups, token = row / work.groups;
  const unsigned batch = token / unsigned(in.length), position = token % unsigned(in.length);
  const Heads<T> own = group < work.q_groups ? in.q : in.k;
  const unsigned first = (group < work.q_groups ? group : group - work.q_groups) * heads_per_thread;

  gpu::Packed<T, Size> rows[heads_per_thread][2], cos_words[2] = {}, sin_words[2] = {};
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const unsigned at = column + side * apart;
#pragma unroll
    for (int h = 0; h < heads_per_thread; ++h) {
      // Reading a head again, rather than branching, keeps all the loads in flight together.
      const unsigned head = first + h < own.count ? first + h : first;
      rows[h][side].load(own.in.at(batch, position, head) + at);
    }
    if (turns) {
      cos_words[side].load(in.cos.at(batch, position) + at);
      sin_words[side].load(in.sin.at(batch, position) + at);
    }
  }
  const Pack cos[2] = {cos_words[0].unpack(), cos_words[1].unpack()};
  const Pack sin[2] = {sin_words[0].unpack(), sin_words[1].unpack()};
#pragma unroll
  for (int h = 0; h < heads_per_thread; ++h) {
    if (first + h >= own.count) return;
    Pack x[2] = {rows[h][0].unpack(), rows[h][1].unpack()};
    if (turns) {
#pragma unroll
      for (int pair = 0; pair < Size; ++pair) {
        const int side_a = Within ? pair % 2 : 0, side_b = Within ? pair % 2 : 1;
        const int a = Within ? pair / 2 * 2 : pair, b = Within ? a + 1 : pair;
        rotate_pair<Way>(x[side_a][a], x[side_b][b], cos[side_a][a], cos[side_b][b], sin[side_a][a],
                         sin[side_b][b]);
      }
    }
    T* out = own.out.at(batch, position, first + h) + column;
    gpu::store(out, x[0]);
    gpu::store(out + apart, x[1]);
  }
}

template <typename T, Direction Way>
struct Rotation {
  static constexpr bool strided = true;
  decltype(&rotate<T, Way, 1, false>) kernel;
  Work work;

  Status plan(const Args& args, Plan& plan) {
    OPFORGE_TRY(require_dense_rows(args, plan));
    const Operands<T> in(args);
    constexpr int wide = gpu::widest<T>;
    const int64_t half = in.width / 2;
    const bool packed = half % wide == 0 && gpu::packable(args.q) && gpu::packable(args.k) &&
                        gpu::packable(args.cos) && gpu::packable(args.sin);
    const int size = packed ? wide : 1;
    const int64_t turning = half / size, passing = opforge::ceil_div(in.passed, 2 * size);
    const int64_t packs = turning + passing;
    const int64_t q_groups = opforge::ceil_div(in.q.count, heads_per_thread);
    const int64_t groups = q_groups + opforge::ceil_div(in.k.count, heads_per_thread);
    const int64_t count = in.batch * in.length * groups * packs;
    if (count > INT32_MAX || args.q.size(3) > 1 << 30)
      return plan.decline("has too large a row or grid");

    work = {unsigned(count),
            unsigned(packs),
            unsigned(q_groups),
            unsigned(groups),
            1,
            int(half),
            unsigned(turning),
            int(in.passed - passing * size)};
    if (packed) {
      kernel = args.interleaved ? rotate<T, Way, wide, true> : rotate<T, Way, wide, false>;
      work.step = wide;
    } else {
      kernel = rotate<T, Way, 1, false>;
      if (args.interleaved) work.step = 2, work.apart = 1;
    }
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    return gpu::launch(context, kernel, opforge::ceil_div(work.count, threads), threads,
                       Operands<T>(args), work);
  }
};
