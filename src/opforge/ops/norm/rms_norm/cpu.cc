#include "../forward_cpu.h"

template <typename T>
using RmsNorm = Forward<T, Norm::rms>;

OPFORGE_KERNEL(RmsNorm, float, half, bfloat16)
