#include "op.h"
#include "rule.h"
#include "tournament.h"

namespace simd = opforge::simd;

// Row d sends each lane to the one whose number differs in bit d.
constexpr int32_t partners[4][simd::max_lanes] = {
    {1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14},
    {2, 3, 0, 1, 6, 7, 4, 5, 10, 11, 8, 9, 14, 15, 12, 13},
    {4, 5, 6, 7, 0, 1, 2, 3, 12, 13, 14, 15, 8, 9, 10, 11},
    {8, 9, 10, 11, 12, 13, 14, 15, 0, 1, 2, 3, 4, 5, 6, 7}};

// The sum of the two largest keys, or NaN if any key is.
template <typename Vec>
OPFORGE_INLINE inline float group_score(const float* keys, int count) {
  float first = -INFINITY, second = -INFINITY, invalid = 0.0f;
  int at = 0;
  if (count >= Vec::lanes) {
    Vec firsts(first), seconds(second), invalids(0.0f);
    for (; at + Vec::lanes <= count; at += Vec::lanes) {
      const Vec key = Vec::load(keys + at);
      seconds = seconds.max(firsts.min(key)), firsts = firsts.max(key);
      invalids = invalids + Vec(0.0f).min(Vec(0.0f).max(key));
    }
    for (int bit = 0; 1 << bit < Vec::lanes; ++bit) {
      const Vec others = firsts.permuted(partners[bit]);
      seconds = seconds.max(seconds.permuted(partners[bit])).max(firsts.min(others));
      firsts = firsts.max(others);
    }
    first = firsts.largest(), second = seconds.largest(), invalid = invalids.nonzero() ? NAN : 0.0f;
  }
  for (; at < count; ++at) {
    if (isnan(keys[at])) return NAN;
    second = larger(second, keys[at] < first ? keys[at] : first), first = larger(first, keys[at]);
  }
  return first + second + invalid;
}

// Each step of a token waits for the one before, so the processor is given several tokens' in turn.
constexpr int together = 4;

// One thread's memory for routing. It works in floats, so that it is compiled for no dtype.
class Router {
 public:
  struct Token {
    float *logits, *scores, *keys, *group_keys;
    int64_t *ids, *groups;
    Scores softmax;
    Tournament tournament;
  };
  Token tokens[together];

  Router(const Rule& rule, const float* bias, int count)
      : rule_(rule),
        bias_(bias),
        floats_(count * token_floats()),
        groups_(rule.groups > 1 ? new int64_t[count * int64_t{rule.groups}] : nullptr) {
    for (int64_t index = 0; index < count; ++index) {
      Token& token = tokens[index];
      token.scores = floats_.data() + index * token_floats();
      token.logits = token.scores + padded(rule.experts);
      token.keys = token.logits + (rule.by_score ? padded(rule.experts) : 0);
      token.group_keys = token.keys + tournament_size(rule.experts);
      token.groups = groups_ ? groups_ + index * rule.groups : nullptr;
    }
  }
  ~Router() { delete[] groups_; }

  // From the first tokens' widened logits, writes their ids, and their weights over their scores.
  __attribute__((noinline)) void route(int count) {
    simd::run([&](auto isa) OPFORGE_INLINE {
      using Vec = typename decltype(isa)::Vec;
      for (int i = 0; i < count; ++i) make_keys<Vec>(tokens[i]);
      if (rule_.groups > 1) {
        for (int i = 0; i < count; ++i) score_groups<Vec>(tokens[i]);
        play<Vec>(count, rule_.top_groups);
        for (int i = 0; i < count; ++i) keep_best_groups(tokens[i]);
      }
      const int candidates = rule_.top_groups * rule_.group_size;
      for (int i = 0; i < count; ++i) {
        Token& token = tokens[i];
        token.tournament.start<Vec>(token.keys, candidates, rule_.k, token.scores, token.ids);
      }
      play<Vec>(count, rule_.k);
      for (int i = 0; rule_.by_score && i < count; ++i) {
        if (rule_.groups > 1) restore_ids(tokens[i]);
        gather<Vec>(tokens[i].logits, tokens[i].ids, rule_.k, tokens[i].scores);
      }
      for (int i = 0; i < count; ++i) weigh<Vec>(tokens[i]);
    });
  }

 private:
  int64_t token_floats() const {
    return 2 * padded(rule_.experts) + tournament_size(rule_.experts) +
           tournament_size(rule_.groups);
  }

  template <typename Vec>
  OPFORGE_INLINE void play(int count, int steps) {
    for (int step = 0; step < steps; ++step) {
      for (int i = 0; i < count; ++i) tokens[i].tournament.step<Vec>();
    }
  }

  template <typename Vec>
  OPFORGE_INLINE void make_keys(Token& token) const {
    const int experts = rule_.experts;
    token.softmax = rule_.needs_softmax()
                        ? undivided_softmax<Vec>(token.logits, experts, token.scores)
                        : Scores{0.0f, 1.0f};
    if (!rule_.by_score) return;  // The keys are the logits themselves.
    simd::for_each<Vec>(experts, [&](auto at) OPFORGE_INLINE {
      const Vec score = rule_.sigmoid
                            ? sigmoid_of(Vec::load(token.logits + at.index))
                            : Vec::load(token.scores + at.index) / Vec(token.softmax.divisor);
      (bias_ ? score + at.load(bias_) : score).store(token.keys + at.index);
    });
    pad(token.keys, experts);
  }

  template <typename Vec>
  OPFORGE_INLINE void score_groups(Token& token) const {
    const int size = rule_.group_size, groups = rule_.groups;
    for (int group = 0; group < groups; ++group) {
      token.group_keys[group] = group_score<Vec>(token.keys + group * size, size);
    }
    pad(token.group_keys, groups);
    token.tournament.start<Vec>(token.group_keys, groups, rule_.top_groups, token.scores,
                                token.groups);
  }

  // Puts the chosen groups in their order, which settles ties, and moves their keys to the front.
  void keep_best_groups(Token& token) const {
    const int size = rule_.group_size, count = rule_.top_groups;
    float* is_kept = token.group_keys;
    memset(is_kept, 0, rule_.groups * sizeof(float));
    for (int kept = 0; kept < count; ++kept) is_kept[token.groups[kept]] = 1.0f;
    for (int group = 0, kept = 0; group < rule_.groups; ++group) {
      token.groups[kept] = group;
      kept += is_kept[group] != 0.0f;
    }
    for (int kept = 0; kept < count; ++kept) {
      memmove(token.keys + kept * size, token.keys + token.groups[kept] * size,
              size * sizeof(float));
    }
    pad(token.keys, count * size);
  }

  // From places among the keys that were kept, to experts.
  void restore_ids(Token& token) const {
    for (int choice = 0; choice < rule_.k; ++choice) {
      const int place = token.ids[choice], size = rule_.group_size;
      token.ids[choice] = token.groups[place / size] * size + place % size;
    }
  }

  template <typename Vec>
  OPFORGE_INLINE void weigh(Token& token) const {
    float* chosen = token.scores;
    const float sum = undivided_weights<Vec>(chosen, rule_.k, rule_.sigmoid, rule_.normalize,
                                             token.softmax, chosen);
    const Vec divisor(isnan(token.softmax.divisor) ? NAN : sum), scale(rule_.scale);
    for (int at = 0; at < rule_.k; at += Vec::lanes) {
      (Vec::load(chosen + at) / divisor * scale).store(chosen + at);
    }
  }

  const Rule rule_;
  const float* bias_;
  Scratch floats_;
  int64_t* groups_;
};

template <typename T>
struct MoeTopk {
  Rule rule;

  Status plan(const Args& args, Plan& plan) { return rule.read(args, plan); }

  Status launch(const Args& args, const Context& context) const {
    const int64_t experts = rule.experts, k = rule.k;
    const T* logits = args.logits.data<T>();
    const float* bias = args.bias.data<float>();
    T* weights = args.weights.data<T>();
    int64_t* ids = args.expert_ids.data<int64_t>();

    const auto route = [=](auto isa, int64_t begin, int64_t end) OPFORGE_INLINE {
      using Vec = typename decltype(isa)::Vec;
      Router router(rule, bias, opforge::clamp(end - begin, 0, together));
      for (int64_t first = begin; first < end; first += together) {
        const int count = opforge::clamp(end - first, 0, together);
        for (int i = 0; i < count; ++i) {
          widen<Vec>(logits + (first + i) * experts, experts, router.tokens[i].logits);
          router.tokens[i].ids = ids + (first + i) * k;
        }
        router.route(count);
        for (int i = 0; i < count; ++i) {
          simd::for_each<Vec>(k, [&](auto at) OPFORGE_INLINE {
            at.store(weights + (first + i) * k, Vec::load(router.tokens[i].scores + at.index));
          });
        }
      }
    };
    simd::parallel_for(context, args.logits.rows(), simd::grain_for(experts + k * fan), route);
    return ok;
  }
};

OPFORGE_KERNEL(MoeTopk, float, half, bfloat16)
