#include "../rope_cpu.h"

template <typename T>
using Rope = Rotation<T, Direction::forward>;

OPFORGE_KERNEL(Rope, float, half, bfloat16)
