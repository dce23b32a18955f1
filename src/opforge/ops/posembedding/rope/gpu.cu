#include "../rope_gpu.h"

template <typename T>
using Rope = Rotation<T, Direction::forward>;

OPFORGE_KERNEL(Rope, float, half, bfloat16)
