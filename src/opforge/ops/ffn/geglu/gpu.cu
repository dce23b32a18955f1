#include "../gate_forward_gpu.h"

template <typename T>
using Geglu = Forward<T, GeluGate>;

OPFORGE_KERNEL(Geglu, float, half, bfloat16)
