#include "../gate_backward_cpu.h"

template <typename T>
using SwigluRecomputeBackward = Backward<T, SiluGate, true>;

OPFORGE_KERNEL(SwigluRecomputeBackward, float, half, bfloat16)
