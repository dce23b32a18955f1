// All of an AdamW kernel but its loop, `update`, which each platform defines.
#pragma once

#include <math.h>

#include "../lists.h"

// The numbers that one step applies to every element.
struct Rates {
  float decay, step_size, eps;
  float keep_mean, add_mean, keep_square, add_square;
  float unbias_root;  // What the root of the second moment is multiplied by.

  // In double, since 1 - beta would lose most of a float's bits.
  Status read(const Args& args, const Context& context) {
    const auto is_beta = [](double beta) { return beta >= 0 && beta < 1; };
    if (args.step < 1 || !is_beta(args.beta1) || !is_beta(args.beta2)) {
      return context.fail("step counts from 1, and each beta must be in [0, 1)");
    }
    const double step = args.step;
    decay = 1 - args.lr * args.weight_decay;
    step_size = args.lr / (1 - pow(args.beta1, step));
    eps = args.eps;
    keep_mean = args.beta1, add_mean = 1 - args.beta1;
    keep_square = args.beta2, add_square = 1 - args.beta2;
    unbias_root = 1 / sqrt(1 - pow(args.beta2, step));
    return ok;
  }
};

template <typename T, typename Moment>
Status update(const Args& args, const Context& context, const Rates& rates);

template <typename T>
struct AdamW {
  static constexpr bool strided = true;

  Status plan(const Args& args, Plan& plan) {
    return require_flat(plan, args.params, args.grads, args.exp_avgs, args.exp_avg_sqs);
  }

  Status launch(const Args& args, const Context& context) const {
    Rates rates;
    OPFORGE_TRY(rates.read(args, context));
    return opforge::dispatch<T, float>(context, args.exp_avgs[0].dtype(), [&](auto moment) {
      return update<T, decltype(moment)>(args, context, rates);
    });
  }
};
