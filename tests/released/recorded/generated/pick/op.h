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

#define OPFORGE_SIGNATURE "pick(x: Tensor, index: Tensor, clock: overwritten Tensor, step: launch-only int, shifts: list[int], bias: Tensor | None, side: str, limit: float | None, signed: bool) -> (out, out_size)"

struct Args {
  Input x;
  Input index;
  Output clock;
  int64_t step;
  Ints shifts;
  Input bias;
  Text side;
  Optional<double> limit;
  bool signed_;
  Output out;
  Output out_size;

  static constexpr const char* opforge_signature = OPFORGE_SIGNATURE;
  static constexpr int opforge_leading = 0;

  static Args opforge_from(const OpforgeValue* values) {
    return {
        Input(values, 0, "x"),
        Input(values, 1, "index"),
        Output(values, 2, "clock"),
        values[3].as.integer,
        Ints(values[4]),
        Input(values, 5, "bias"),
        Text(values[6]),
        {values[7].kind != OPFORGE_NONE, values[7].as.real},
        values[8].as.integer != 0,
        Output(values, 9, "out"),
        Output(values, 10, "out_size"),
    };
  }
};
