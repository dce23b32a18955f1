#include "../rope_matrix_gpu.h"

template <typename T>
using RopeMatrix = Rotation<T, Direction::forward, &Args::x>;

OPFORGE_KERNEL(RopeMatrix, float, half, bfloat16)
