#include "../backward_gpu.h"

template <typename T>
using RmsNormBackward = Backward<T, false>;

OPFORGE_KERNEL(RmsNormBackward, float, half, bfloat16)
