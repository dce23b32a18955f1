#include "../backward_cpu.h"

template <typename T>
using LayerNormBackward = Backward<T, Norm::layer>;

OPFORGE_KERNEL(LayerNormBackward, float, half, bfloat16)
