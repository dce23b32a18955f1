// The narrow floating-point types. They only store: they convert to float for arithmetic.
#pragma once

#include <stdint.h>

#include <limits>

#if defined(__CUDACC__) || defined(__HIP__) || defined(__MACACC__) || defined(__MUSACC__)
#define OPFORGE_ANYWHERE __attribute__((host)) __attribute__((device)) inline
#else
#define OPFORGE_ANYWHERE inline
#endif

// Conversions to and from FP8 are instructions from Hopper on, and on Ada with CUDA 12.1 or later.
#if defined(__CUDA_ARCH__) && defined(__NVCC__)
#if __CUDA_ARCH__ >= 900 || \
    (__CUDA_ARCH__ == 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201)
#define OPFORGE_FP8_INSTRUCTIONS
#endif
#endif

namespace opforge {

template <typename To, typename From>
OPFORGE_ANYWHERE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast needs types of one size");
  union {
    From from;
    To to;
  } both{from};
  return both.to;
}

// half(FromBits{}, 0x3C00) is 1.
struct FromBits {};

struct bfloat16 {
  uint16_t bits;

  bfloat16() = default;
  OPFORGE_ANYWHERE constexpr bfloat16(FromBits, uint16_t raw) : bits(raw) {}
  // Rounds to nearest, ties to even.
  OPFORGE_ANYWHERE bfloat16(float value) {
#if defined(__CUDA_ARCH__) && defined(__NVCC__) && __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const uint32_t wide = bit_cast<uint32_t>(value);
    bits = value != value ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
#endif
  }
  OPFORGE_ANYWHERE operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

struct half {
  uint16_t bits;

  half() = default;
  OPFORGE_ANYWHERE constexpr half(FromBits, uint16_t raw) : bits(raw) {}
  // Rounds to nearest, ties to even.
  OPFORGE_ANYWHERE half(float value) {
#if defined(__CUDA_ARCH__) && defined(__NVCC__)
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#elif defined(__HIP_DEVICE_COMPILE__)
    bits = bit_cast<uint16_t>(static_cast<_Float16>(value));
#else
    const uint32_t wide = bit_cast<uint32_t>(value);
    const uint32_t magnitude = wide & 0x7FFFFFFF;
    uint32_t narrow;
    if (magnitude >= 0x47800000) {  // 65536 or more, or NaN
      narrow = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
    } else if (magnitude < 0x38800000) {  // Subnormal: adding 0.5 rounds at half's last place.
      narrow = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3F000000;
    } else {
      narrow = (magnitude - 0x38000000 + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    }
    bits = (wide >> 16 & 0x8000) | narrow;
#endif
  }

  OPFORGE_ANYWHERE operator float() const {
#if defined(__CUDA_ARCH__) && defined(__NVCC__)
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#elif defined(__HIP_DEVICE_COMPILE__)
    return bit_cast<_Float16>(bits);
#else
    const uint32_t magnitude = bits & 0x7FFF;
    uint32_t wide = (magnitude << 13) + 0x38000000;
    if (magnitude >= 0x7C00) wide |= 0x7F800000;
    if (magnitude < 0x0400) wide = bit_cast<uint32_t>(static_cast<float>(magnitude) / (1 << 24));
    return bit_cast<float>(uint32_t{bits & 0x8000u} << 16 | wide);
#endif
  }
};

namespace detail {

// Rounds to nearest, ties to even. Whatever lies beyond the code `top` becomes it.
template <int Mantissa, int Bias>
OPFORGE_ANYWHERE uint8_t to_float8(float value, uint32_t top) {
  constexpr int dropped = 23 - Mantissa;
  constexpr uint32_t rebias = uint32_t{127 - Bias} << 23;
  const uint32_t wide = bit_cast<uint32_t>(value);
  const uint32_t magnitude = wide & 0x7FFFFFFF;
  uint32_t narrow;
  if (magnitude < rebias + (1 << 23)) {  // Subnormal: this sum rounds at FP8's last place.
    constexpr uint32_t addend = rebias + (uint32_t{dropped + 1} << 23);
    narrow = bit_cast<uint32_t>(bit_cast<float>(magnitude) + bit_cast<float>(addend)) - addend;
  } else {
    narrow =
        (magnitude - rebias + (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
  }
  return (wide >> 24 & 0x80) | (magnitude > 0x7F800000 ? 0x7F : narrow < top ? narrow : top);
}

}  // namespace detail

// Has no infinity, so whatever is larger than 448 saturates to it. NaN stays NaN.
struct float8_e4m3fn {
  uint8_t bits;

  float8_e4m3fn() = default;
  OPFORGE_ANYWHERE constexpr float8_e4m3fn(FromBits, uint8_t raw) : bits(raw) {}
  // Rounds to nearest, ties to even.
  OPFORGE_ANYWHERE float8_e4m3fn(float value) {
#ifdef OPFORGE_FP8_INSTRUCTIONS
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
    bits = static_cast<uint8_t>(pair);
#else
    bits = detail::to_float8<3, 7>(value, 0x7E);
#endif
  }

  OPFORGE_ANYWHERE operator float() const {
#ifdef OPFORGE_FP8_INSTRUCTIONS
    uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16_t{bits}));
    return half(FromBits{}, static_cast<uint16_t>(pair));
#else
    // As a half it has the same digits, and an exponent that is 8 too small.
    const int magnitude = (bits & 0x7F) == 0x7F ? 0x7E00 : (bits & 0x7F) << 7;
    return half(FromBits{}, (bits & 0x80) << 8 | magnitude) * 256.0f;
#endif
  }
};

// The upper byte of a half. Like one, it overflows to infinity: from 61440 on.
struct float8_e5m2 {
  uint8_t bits;

  float8_e5m2() = default;
  OPFORGE_ANYWHERE constexpr float8_e5m2(FromBits, uint8_t raw) : bits(raw) {}
  // Rounds to nearest, ties to even.
  OPFORGE_ANYWHERE float8_e5m2(float value) {
#ifdef OPFORGE_FP8_INSTRUCTIONS
    uint16_t pair;  // The instruction can only saturate, and infinity is the code after that.
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
    bits = static_cast<uint8_t>(pair + (fabsf(value) >= 61440.0f));
#else
    bits = detail::to_float8<2, 15>(value, 0x7C);
#endif
  }

  OPFORGE_ANYWHERE operator float() const { return half(FromBits{}, bits << 8); }
};

namespace detail {

template <typename T, int Mantissa, int Bias, bool HasInfinity = true>
class Limits {
  static constexpr int sign = 1 << (8 * sizeof(T) - 1);
  static constexpr int top_exponent = (sign - 1) >> Mantissa << Mantissa;
  static constexpr int largest = HasInfinity ? top_exponent - 1 : sign - 2;

  static OPFORGE_ANYWHERE constexpr T code(int bits) { return T(FromBits{}, bits); }

 public:
  static constexpr bool is_specialized = true, is_signed = true, is_bounded = true;
  static constexpr bool is_integer = false, is_exact = false, is_modulo = false;
  static constexpr bool is_iec559 = Mantissa == 10, traps = false, tinyness_before = false;
  static constexpr bool has_infinity = HasInfinity, has_signaling_NaN = HasInfinity;
  static constexpr bool has_quiet_NaN = true, has_denorm_loss = false;
  static constexpr auto has_denorm = std::numeric_limits<float>::has_denorm;
  static constexpr auto round_style = std::round_to_nearest;
  static constexpr int radix = 2, digits = Mantissa + 1;
  static constexpr int min_exponent = 2 - Bias, max_exponent = Bias + (HasInfinity ? 1 : 2);
  // 0.301 is log10(2).
  static constexpr int digits10 = Mantissa * 301 / 1000, max_digits10 = digits * 301 / 1000 + 2;
  static constexpr int min_exponent10 = (min_exponent - 1) * 301 / 1000;
  static constexpr int max_exponent10 = max_exponent * 301 / 1000;

  static OPFORGE_ANYWHERE constexpr T min() noexcept { return code(1 << Mantissa); }
  static OPFORGE_ANYWHERE constexpr T max() noexcept { return code(largest); }
  static OPFORGE_ANYWHERE constexpr T lowest() noexcept { return code(sign | largest); }
  static OPFORGE_ANYWHERE constexpr T denorm_min() noexcept { return code(1); }
  static OPFORGE_ANYWHERE constexpr T epsilon() noexcept {
    return code((Bias - Mantissa) << Mantissa);
  }
  static OPFORGE_ANYWHERE constexpr T round_error() noexcept {
    return code((Bias - 1) << Mantissa);
  }
  static OPFORGE_ANYWHERE constexpr T quiet_NaN() noexcept { return code(sign - 1); }
  static OPFORGE_ANYWHERE constexpr T signaling_NaN() noexcept {
    return code(HasInfinity ? top_exponent + 1 : sign - 1);
  }
  // Without one, this is what infinity converts to. The standard's 0 would spoil a search silently.
  static OPFORGE_ANYWHERE constexpr T infinity() noexcept {
    return code(HasInfinity ? top_exponent : largest);
  }
};

}  // namespace detail
}  // namespace opforge

namespace std {
template <>
class numeric_limits<opforge::half> : public opforge::detail::Limits<opforge::half, 10, 15> {};
template <>
class numeric_limits<opforge::bfloat16>
    : public opforge::detail::Limits<opforge::bfloat16, 7, 127> {};
template <>
class numeric_limits<opforge::float8_e4m3fn>
    : public opforge::detail::Limits<opforge::float8_e4m3fn, 3, 7, false> {};
template <>
class numeric_limits<opforge::float8_e5m2>
    : public opforge::detail::Limits<opforge::float8_e5m2, 2, 15> {};
}  // namespace std
