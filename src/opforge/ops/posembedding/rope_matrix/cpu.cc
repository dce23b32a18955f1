#include "../rope_matrix_cpu.h"

template <typename T>
using RopeMatrix = Rotation<T, Direction::forward, &Args::x>;

OPFORGE_KERNEL(RopeMatrix, float, half, bfloat16)
