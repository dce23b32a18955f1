#include "../gate_backward_gpu.h"

template <typename T>
using SwigluBackward = Backward<T, SiluGate>;

OPFORGE_KERNEL(SwigluBackward, float, half, bfloat16)
