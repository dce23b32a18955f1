// Selecting and sorting ranks with a whole block, of at least one lane group.
#pragma once

#include "ranking.h"

// A bound that k ranks reach, or up to `spare` more. visit(use) calls use(rank, slot) on this
// thread's share of them. Each pass counts the values of one byte among those that agree with the
// bound so far.
template <typename Visit>
__device__ Rank bound_of_best(int k, int spare, const Visit& visit) {
  constexpr int bins = 256, bins_per_lane = bins / gpu::lane_group;
  __shared__ int counts[bins], found_digit, found_missing, found_surplus;
  Rank bound = 0, known = 0;
  for (int shift = 56;; shift -= 8) {
    for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) counts[bin] = 0;
    __syncthreads();
    // Adding a run at once keeps tied and masked ranks from queueing on one counter.
    int digit = 0, run = 0;
    visit([&](Rank each, int) {
      if ((each & known) != bound) return;
      const int own = each >> shift & (bins - 1);
      if (own != digit && run) atomicAdd(&counts[digit], run), run = 0;
      digit = own, ++run;
    });
    if (run) atomicAdd(&counts[digit], run);
    __syncthreads();

    const int lane = threadIdx.x % gpu::lane_group, first = lane * bins_per_lane;
    int total = 0, above = 0;
    for (int i = 0; i < bins_per_lane; ++i) total += counts[first + i];
    for (int distance = 1; distance < gpu::lane_group; distance *= 2) {
      const int other = gpu::shuffle_xor(total, distance);
      total += other, above += lane & distance ? 0 : other;
    }
    for (int bin = first + bins_per_lane - 1; threadIdx.x == lane && bin >= first; --bin) {
      if (above < k && k <= above + counts[bin]) {
        found_digit = bin, found_missing = k - above, found_surplus = above + counts[bin] - k;
      }
      above += counts[bin];
    }
    __syncthreads();
    bound |= Rank(found_digit) << shift, known |= Rank(bins - 1) << shift, k = found_missing;
    if (found_surplus <= spare || shift == 0) return bound;
  }
}

// A bitonic sort, best first. Every exchange points the same way, so any count needs no padding.
__device__ inline void sort_ranks(Rank* ranks, int count) {
  for (int run = 1; run < count; run *= 2) {
    for (int distance = run; distance > 0; distance /= 2) {
      for (int pair = threadIdx.x;; pair += blockDim.x) {
        const int low = 2 * pair - (pair & (distance - 1));
        const int high = low ^ (distance == run ? 2 * run - 1 : distance);
        if (low >= count) break;
        if (high >= count) continue;
        const Rank a = ranks[low], b = ranks[high];
        if (a < b) ranks[low] = b, ranks[high] = a;
      }
      __syncthreads();
    }
  }
}
