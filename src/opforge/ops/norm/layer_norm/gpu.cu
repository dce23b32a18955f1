#include "../forward_gpu.h"

template <typename T>
using LayerNorm = Forward<T, Norm::layer>;

OPFORGE_KERNEL(LayerNorm, float, half, bfloat16)
