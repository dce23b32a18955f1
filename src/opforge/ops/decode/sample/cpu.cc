// Nothing is sorted. Each cut is a lowest score to keep: a cheap bound on it first drops most of
// the classes, and a radix selection among the rest finds it.
#include <math.h>
#include <opforge/simd.h>

#include "../rows_cpu.h"

constexpr int block = 64;  // Classes that are summed, or skipped, together.

// The highest of the scores at which the weights of those as high or higher add up to `wanted`.
// Without weights, each score counts as 1.
static float threshold(const float* scores, const float* weights, int64_t count, double wanted) {
  constexpr uint32_t sign = 1u << 31;
  uint32_t found = 0;  // The leading bits of a key that orders as the scores do.
  for (int shift = 24; shift >= 0; shift -= 8) {
    double mass[256] = {};
    for (int64_t index = 0; index < count; ++index) {
      const uint32_t bits = opforge::bit_cast<uint32_t>(scores[index]);
      const uint32_t key = (bits & sign ? ~bits : bits | sign) >> shift;
      if (key >> 8 == found) mass[key & 255] += weights ? weights[index] : 1.0f;
    }
    int lowest = 0, digit = 255;
    while (lowest < digit && mass[lowest] == 0) ++lowest;
    while (digit > lowest && (mass[digit] == 0 || mass[digit] < wanted)) wanted -= mass[digit--];
    found = found << 8 | digit;
  }
  return opforge::bit_cast<float>(found & sign ? found ^ sign : ~found);
}

// The classes of one row that are still in the running, in the order of their ids. Minus infinity
// pads the scores to whole blocks.
class Candidates {
 public:
  static int64_t floats(int64_t classes) {
    return opforge::ceil_div(classes, block) * (3 * block + simd::max_lanes);
  }

  Candidates(float* memory, const float* logits, int64_t classes)
      : count_(classes),
        scores_(memory),
        weights_(scores_ + blocks() * block),
        ids_(reinterpret_cast<int32_t*>(weights_ + blocks() * block)),
        by_block_(weights_ + 2 * blocks() * block) {
    memcpy(scores_, logits, classes * sizeof(float));
    pad();
  }

  void penalise(const bool* seen, float penalty) {
    const bool* end = seen + count_;
    for (const bool* at = seen; (at = static_cast<const bool*>(memchr(at, true, end - at))); ++at) {
      float& score = scores_[at - seen];
      score = score < 0 ? score * penalty : score / penalty;
    }
  }

  void ban(int64_t id) {
    if (id >= 0 && id < count_) scores_[id] = -INFINITY;
  }

  // As in PyTorch, NaN is the best score.
  int64_t argmax() {
    const float best = find_peaks(1.0f);
    int64_t id = 0;
    if (isnan(best)) {
      while (!isnan(scores_[id])) ++id;
    } else {
      while (by_block_[id / block] != best) id += block;
      while (scores_[id] != best) ++id;
    }
    return id;
  }

  int64_t draw(const Args& args, float uniform) {
    best_ = find_peaks(args.temperature);
    if (!isfinite(best_)) return 0;  // There are no probabilities.
    if (args.top_k > 0 && args.top_k < count_) {
      // k blocks have a score as high as the k-th peak.
      if (args.top_k <= blocks()) keep(threshold(by_block_, nullptr, blocks(), args.top_k));
      keep(threshold(scores_, nullptr, count_, args.top_k));
    }
    if (args.top_p < 1) {
      // Classes with under half an even share of 1 - top_p cannot add up to that.
      const double total = weigh();
      keep(best_ + log((1 - args.top_p) * total / count_ / 2));
      weigh();
      keep(threshold(scores_, weights_, count_, args.top_p * total));
    }
    if (args.min_p > 0) keep(best_ + log(args.min_p));

    double rest = uniform * weigh();
    const int64_t first = block * pass(by_block_, blocks(), rest);
    return id(first + pass(weights_ + first, block, rest));
  }

 private:
  int64_t blocks() const { return opforge::ceil_div(count_, block); }
  int64_t id(int64_t index) const { return has_ids_ ? ids_[index] : index; }

  void pad() {
    for (int64_t index = count_; index % block; ++index) scores_[index] = -INFINITY;
  }

  template <typename Vec>
  OPFORGE_INLINE static float peak(const float* scores) {
    Vec most = Vec::load(scores);
    for (int at = Vec::lanes; at < block; at += Vec::lanes) most = most.max(Vec::load(scores + at));
    return most.largest();
  }

  // Divides the scores, and notes each block's highest. Gives the highest of all, or NaN.
  float find_peaks(float temperature) {
    float best = -INFINITY;
    simd::run([&](auto isa) OPFORGE_INLINE {
      using Vec = typename decltype(isa)::Vec;
      Vec nans(0.0f);
      for (int64_t index = 0; index < blocks(); ++index) {
        float* scores = scores_ + index * block;
        for (int at = 0; at < block; at += Vec::lanes) {
          if (temperature != 1.0f) (Vec::load(scores + at) / Vec(temperature)).store(scores + at);
          nans = nans + Vec(0.0f).min(Vec(0.0f).max(Vec::load(scores + at)));
        }
        by_block_[index] = peak<Vec>(scores);
        if (by_block_[index] > best) best = by_block_[index];
      }
      best += nans.sum();
    });
    return best;
  }

  // Drops the classes whose scores are below `floor`.
  __attribute__((noinline)) void keep(double floor) {
    int64_t kept = 0;
    simd::run([&](auto isa) OPFORGE_INLINE {
      for (int64_t first = 0; first < count_; first += block) {
        if (peak<typename decltype(isa)::Vec>(scores_ + first) < floor) continue;
        for (int64_t index = first; index < first + block && index < count_; ++index) {
          const float score = scores_[index];
          ids_[kept] = id(index), scores_[kept] = score;
          kept += score >= floor;
        }
      }
    });
    count_ = kept, has_ids_ = true;
    pad();
  }

  // Notes each class's probability over the best one's, and each block's sum. Gives the total.
  __attribute__((noinline)) double weigh() {
    double total = 0;
    simd::run([&](auto isa) OPFORGE_INLINE {
      using Vec = typename decltype(isa)::Vec;
      for (int64_t first = 0; first < count_; first += block) {
        Vec sum(0.0f);
        for (int64_t at = first; at < first + block; at += Vec::lanes) {
          const Vec weight = simd::exp(Vec::load(scores_ + at) - Vec(best_));
          weight.store(weights_ + at);
          sum = sum + weight;
        }
        total += by_block_[first / block] = sum.sum();
      }
    });
    return total;
  }

  // Takes weights from `rest` until one exceeds it, and gives that one's index. If rounding
  // carries the draw past them all, it is the last that is not zero.
  static int64_t pass(const float* weights, int64_t count, double& rest) {
    int64_t last = count - 1, index = 0;
    while (last > 0 && weights[last] == 0) --last;
    while (index < last && (weights[index] == 0 || weights[index] <= rest))
      rest -= weights[index++];
    return index;
  }

  int64_t count_;
  float *scores_, *weights_;
  int32_t* ids_;
  float* by_block_;
  float best_ = 0.0f;
  bool has_ids_ = false;
};

struct Sample {
  static constexpr bool strided = true;
  int64_t workers;

  Status plan(const Args& args, Plan& plan) {
    if (args.logits.size(1) > INT32_MAX) return plan.decline("has 32-bit ids for the classes");
    workers = opforge::clamp(args.logits.size(0), 0, plan.threads());
    plan.set_workspace(workers * Candidates::floats(args.logits.size(1)) * sizeof(float));
    return require_dense(plan, {args.logits, args.uniform, args.seen, args.banned});
  }

  Status launch(const Args& args, const Context& context) const {
    const int64_t rows = args.logits.size(0), classes = args.logits.size(1);
    const auto work = [&](int64_t begin, int64_t end) {
      float* memory = context.workspace<float>() + begin * Candidates::floats(classes);
      for (int64_t row = rows * begin / workers; row < rows * end / workers; ++row) {
        args.out.data<int64_t>()[row] = choose(args, row, memory);
      }
    };
    context.parallel_for(workers, simd::grain_for(classes), work);
    return ok;
  }

  static int64_t choose(const Args& args, int64_t row, float* memory) {
    Candidates candidates(memory, args.logits.data<float>() + row * args.logits.stride(0),
                          args.logits.size(1));
    if (args.seen) {
      candidates.penalise(args.seen.data<bool>() + row * args.seen.stride(0),
                          args.repetition_penalty);
    }
    for (int64_t index = 0; args.banned && index < args.banned.size(0); ++index) {
      candidates.ban(args.banned.data<int64_t>()[index]);
    }
    return args.uniform ? candidates.draw(args, args.uniform.data<float>()[row])
                        : candidates.argmax();
  }
};

OPFORGE_KERNEL(Sample)
