#include "../rope_matrix_gpu.h"

template <typename T>
using RopeMatrixBackward = Rotation<T, Direction::backward, &Args::dy>;

OPFORGE_KERNEL(RopeMatrixBackward, float, half, bfloat16)
