#include "../forward_cpu.h"

template <typename T>
using AddRmsNorm = Forward<T, true>;

OPFORGE_KERNEL(AddRmsNorm, float, half, bfloat16)
