#include "../backward_gpu.h"

template <typename T>
using AddRmsNormBackward = Backward<T, Norm::added_rms>;

OPFORGE_KERNEL(AddRmsNormBackward, float, half, bfloat16)
