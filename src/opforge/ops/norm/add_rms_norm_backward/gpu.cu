#include "../backward_gpu.h"

template <typename T>
using AddRmsNormBackward = Backward<T, true>;

OPFORGE_KERNEL(AddRmsNormBackward, float, half, bfloat16)
