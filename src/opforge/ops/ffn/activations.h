// The gates' activations, written once for a CPU's vectors and a GPU's single lanes. The including
// header first defines exponential(V), reciprocal(V), and GATE_INLINE to mark functions of a V.
#pragma once

// Every activation here is x * open, where open rises from 0 to 1 with the slope `density`.
template <typename V>
struct Opening {
  V open, density;

  GATE_INLINE V value(const V& x) const { return x * open; }
  GATE_INLINE V slope(const V& x) const { return x.fma(density, open); }
};

struct Silu {
  template <typename V>
  GATE_INLINE static Opening<V> at(const V& x) {
    const V open = reciprocal(V(1.0f) + exponential(V(0.0f) - x));
    return {open, open * (V(1.0f) - open)};
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for a negative x.
struct GeluTanh {
  template <typename V>
  GATE_INLINE static Opening<V> at(const V& x) {
    constexpr float linear = 1.59576912f, cubic = 0.044715f * linear;  // 2 * sqrt(2 / pi)
    const V square = x * x;
    const Opening<V> sigmoid = Silu::at(x * square.fma(V(cubic), V(linear)));
    // The density is zero long before the limit, and must not be multiplied by infinity.
    return {sigmoid.open, sigmoid.density * square.min(V(1e4f)).fma(V(3 * cubic), V(linear))};
  }
};

// open is the normal distribution function. Its tail beyond |x| is exp(-x * x / 2) times a
// polynomial in t, a minimax fit whose relative error is 2.1e-7 for |x| up to 14.5.
struct GeluErf {
  template <typename V>
  GATE_INLINE static Opening<V> at(const V& x) {
    const V t = reciprocal(x.max(V(0.0f) - x).fma(V(0.3125f), V(1.0f)));
    V series = t.fma(V(0.0353272016f), V(-0.135798474f)).fma(t, V(0.140349829f));
    series = series.fma(t, V(-0.00451540209f)).fma(t, V(0.105397672f)).fma(t, V(0.109673805f));
    series = series.fma(t, V(0.12490311f)).fma(t, V(0.124662362f));
    const V bell = exponential(x * V(-0.5f) * x), tail = series * t * bell;
    // 1 for a positive x and 0 for a negative one, except so near zero that it makes no difference.
    const V positive = (x * V(1e30f)).max(V(0.0f)).min(V(1.0f));
    return {positive.fma(tail.fma(V(-2.0f), V(1.0f)), tail), bell * V(0.398942280f)};
  }
};

// An operator's gate calls use(activation) with the one that the arguments ask for.
struct SiluGate {
  template <typename Arguments, typename Use>
  static auto choose(const Arguments&, const Use& use) {
    return use(Silu{});
  }
};

struct GeluGate {
  template <typename Arguments, typename Use>
  static auto choose(const Arguments& args, const Use& use) {
    return args.approximate == "tanh" ? use(GeluTanh{}) : use(GeluErf{});
  }
};

// Where a backward pass writes the forward result again. One that does not is given any output.
template <bool Again, typename Arguments>
const auto& result_of(const Arguments& args) {
  if constexpr (Again) {
    return args.out;
  } else {
    return args.grad_up;
  }
}
