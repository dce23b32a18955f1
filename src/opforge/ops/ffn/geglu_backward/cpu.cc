#include "../gate_backward_cpu.h"

template <typename T>
using GegluBackward = Backward<T, GeluGate>;

OPFORGE_KERNEL(GegluBackward, float, half, bfloat16)
