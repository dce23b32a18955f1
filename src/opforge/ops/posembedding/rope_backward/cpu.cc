#include "../rope_cpu.h"

template <typename T>
using RopeBackward = Rotation<T, Direction::backward>;

OPFORGE_KERNEL(RopeBackward, float, half, bfloat16)
