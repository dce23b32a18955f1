#include "../forward_cpu.h"

template <typename T>
using AddRmsNorm = Forward<T, Norm::added_rms>;

OPFORGE_KERNEL(AddRmsNorm, float, half, bfloat16)
