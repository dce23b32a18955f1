#include "../backward_gpu.h"

template <typename T>
using RmsNormBackward = Backward<T, Norm::rms>;

OPFORGE_KERNEL(RmsNormBackward, float, half, bfloat16)
