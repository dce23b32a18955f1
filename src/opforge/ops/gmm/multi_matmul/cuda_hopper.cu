#include "../../hopper/launch.h"
#include "op.h"

using product::Eight, product::Matrix, product::Place;

constexpr int most_outs = 4, most_terms = 8;

template <typename T>
struct Store {
  static constexpr bool paired = false, whole_warps = false;
  struct Fetched {};
  T* out;

  __device__ Fetched fetch(Place) const { return {}; }

  __device__ void apply(const Eight<T>* products, const Fetched&, Place place) const {
    *reinterpret_cast<Eight<T>*>(out + place.index) = *products;
  }
};

template <typename T>
struct MultiMatmul {
  static constexpr bool strided = true;
  Status (*run)(const Args&, const Context&);

  Status plan(const Args& args, Plan& plan) {
    if (args.outs.size() > most_outs || args.lefts.size() > most_terms) {
      return plan.decline("takes at most %d results and %d terms", most_outs, most_terms);
    }
    for (int j = 0; j < args.lefts.size(); ++j) {
      OPFORGE_TRY(check_sizes(plan, Matrix::of(args.lefts[j], 1), Matrix::of(args.rights[j], 0)));
    }
    for (const Input& out : args.outs) {
      if (!out.contiguous() || out.alignment() < 16) return plan.copy(args.outs);
    }
    if (args.lefts.alignment() < 16) return plan.copy(args.lefts);
    if (args.rights.alignment() < 16) return plan.copy(args.rights);
    plan.set_workspace(product::workspace_bytes);
    // A linear layer's result, the gradient of its input, and that of its weight.
    if (suits<true, true>(args) || suits<true, false>(args) || suits<false, false>(args)) return ok;
    for (const opforge::Inputs* list : {&args.lefts, &args.rights}) {
      for (const Input& each : *list) {
        if (!each.contiguous()) return plan.copy(*list);
      }
    }
    return plan.decline("needs widths that are multiples of 8");
  }

  Status launch(const Args& args, const Context& context) const { return run(args, context); }

  template <bool AKMajor, bool BKMajor>
  bool suits(const Args& args) {
    for (int j = 0; j < args.lefts.size(); ++j) {
      const Matrix a = Matrix::of(args.lefts[j], 1), b = Matrix::of(args.rights[j], 0);
      if (a.outer && b.outer && !(a.is(AKMajor) && b.is(BKMajor))) return false;
    }
    run = run_as<product::Problem<Store<T>, AKMajor, BKMajor, most_outs, most_terms>>;
    return true;
  }

  template <typename Problem>
  static Status run_as(const Args& args, const Context& context) {
    product::Launch<T, Problem> launch(context);
    OPFORGE_TRY(launch.start());
    for (int i = 0, j = 0; i < args.outs.size(); ++i) {
      const Output out = args.outs[i];
      launch.add_result({out.data<T>()}, out.size(0), out.size(1));
      for (const int end = j + args.terms[i]; j < end; ++j) {
        OPFORGE_TRY(launch.add_term(Matrix::of(args.lefts[j], 1), {Matrix::of(args.rights[j], 0)}));
      }
    }
    return launch.run();
  }
};

OPFORGE_KERNEL(MultiMatmul, half, bfloat16)
