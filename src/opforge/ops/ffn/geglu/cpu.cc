#include "../gate_forward_cpu.h"

template <typename T>
using Geglu = Forward<T, GeluGate>;

OPFORGE_KERNEL(Geglu, float, half, bfloat16)
