#include "../forward_gpu.h"

template <typename T>
using RmsNorm = Forward<T, false>;

OPFORGE_KERNEL(RmsNorm, float, half, bfloat16)
