// Generated from op.py. Edit that file instead.
#pragma once

#include <opforge/kernel.h>

using opforge::bfloat16;
using opforge::Context;
using opforge::Input;
using opforge::Ints;
using opforge::ok;
using opforge::Optional;
using opforge::Output;
using opforge::Plan;
using opforge::Status;
using opforge::Text;
#ifndef OPFORGE_VENDOR_HALF  // Defined by kernels whose vendor headers declare a global half.
using opforge::half;
#endif

#define OPFORGE_SIGNATURE "weigh(x: Tensor, gain: float) -> (out, slope)"

struct Args {
  Input x;
  double gain;
  Output out;
  Output slope;

  static constexpr const char* opforge_signature = OPFORGE_SIGNATURE;
  static constexpr int opforge_leading = 0;

  static Args opforge_from(const OpforgeValue* values) {
    return {
        Input(values, 0, "x"),
        values[1].as.real,
        Output(values, 2, "out"),
        Output(values, 3, "slope"),
    };
  }
};
