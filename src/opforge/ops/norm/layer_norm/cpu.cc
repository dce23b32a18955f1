#include "../forward_cpu.h"

template <typename T>
using LayerNorm = Forward<T, Norm::layer>;

OPFORGE_KERNEL(LayerNorm, float, half, bfloat16)
