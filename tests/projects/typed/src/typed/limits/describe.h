#include "op.h"

template <typename T>
OPFORGE_ANYWHERE void describe(float* out) {
  using L = std::numeric_limits<T>;
  static_assert(L::is_specialized && L::is_signed && !L::is_integer);
  constexpr T values[] = {L::lowest(),   L::max(),        L::min(),
                          L::epsilon(),  L::denorm_min(), L::round_error(),
                          L::infinity(), L::quiet_NaN(),  L::signaling_NaN()};
  constexpr int counts[] = {L::has_infinity, L::digits,       L::min_exponent,   L::max_exponent,
                            L::digits10,     L::max_digits10, L::min_exponent10, L::max_exponent10};
  for (const T value : values) *out++ = value;
  for (const int count : counts) *out++ = count;
}
