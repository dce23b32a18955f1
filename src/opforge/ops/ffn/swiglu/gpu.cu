#include "../gate_forward_gpu.h"

template <typename T>
using Swiglu = Forward<T, SiluGate>;

OPFORGE_KERNEL(Swiglu, float, half, bfloat16)
