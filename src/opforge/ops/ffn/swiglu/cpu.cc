#include "../gate_forward_cpu.h"

template <typename T>
using Swiglu = Forward<T, SiluGate>;

OPFORGE_KERNEL(Swiglu, float, half, bfloat16)
