#include "op.h"

struct Affine {
  Status launch(const Args& args, const Context&) const {
    double constant = args.word ? (*args.word).size() : 0;
    for (const int64_t term : args.terms) constant += term;
    for (int64_t i = 0; i < args.x.numel(); ++i) {
      const double scaled = args.scale * args.x.data<double>()[i];
      args.out.data<double>()[i] = scaled + args.shift.data<double>()[i] + constant;
    }
    return ok;
  }
};

OPFORGE_KERNEL(Affine)
