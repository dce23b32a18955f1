// Element types. half and bfloat16 only store: they convert to float for arithmetic.
#pragma once

#include <opforge/abi.h>

#if defined(__CUDACC__) || defined(__HIP__) || defined(__MACACC__) || defined(__MUSACC__)
#define OPFORGE_ANYWHERE __attribute__((host)) __attribute__((device)) inline
#else
#define OPFORGE_ANYWHERE inline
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

struct bfloat16 {
  uint16_t bits;

  bfloat16() = default;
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

struct DType {
  uint8_t code;
  uint8_t bits;

  constexpr bool operator==(DType other) const { return code == other.code && bits == other.bits; }
  constexpr bool operator!=(DType other) const { return !(*this == other); }

  const char* name() const {
    switch (code) {
      case OPFORGE_CODE_INT:
        return bits == 8 ? "int8" : bits == 16 ? "int16" : bits == 32 ? "int32" : "int64";
      case OPFORGE_CODE_UINT:
        return bits == 8 ? "uint8" : bits == 16 ? "uint16" : bits == 32 ? "uint32" : "uint64";
      case OPFORGE_CODE_FLOAT:
        return bits == 16 ? "float16" : bits == 32 ? "float32" : "float64";
      case OPFORGE_CODE_BFLOAT:
        return "bfloat16";
      case OPFORGE_CODE_COMPLEX:
        return bits == 64 ? "complex64" : "complex128";
      case OPFORGE_CODE_BOOL:
        return "bool";
      case OPFORGE_CODE_FLOAT8_E4M3FN:
        return "float8_e4m3fn";
      case OPFORGE_CODE_FLOAT8_E5M2:
        return "float8_e5m2";
    }
    return "unknown";
  }
};

// Left undefined for other types, so that a wrong element type is a compile error.
template <typename T>
struct DTypeOf;

#define OPFORGE_DTYPE(Type, CODE)                                        \
  template <>                                                            \
  struct DTypeOf<Type> {                                                 \
    static constexpr DType value{OPFORGE_CODE_##CODE, 8 * sizeof(Type)}; \
  }
OPFORGE_DTYPE(bool, BOOL);
OPFORGE_DTYPE(int8_t, INT);
OPFORGE_DTYPE(int16_t, INT);
OPFORGE_DTYPE(int32_t, INT);
OPFORGE_DTYPE(int64_t, INT);
OPFORGE_DTYPE(uint8_t, UINT);
OPFORGE_DTYPE(uint16_t, UINT);
OPFORGE_DTYPE(uint32_t, UINT);
OPFORGE_DTYPE(uint64_t, UINT);
OPFORGE_DTYPE(half, FLOAT);
OPFORGE_DTYPE(float, FLOAT);
OPFORGE_DTYPE(double, FLOAT);
OPFORGE_DTYPE(bfloat16, BFLOAT);
#undef OPFORGE_DTYPE

template <typename T>
inline constexpr DType dtype_of = DTypeOf<T>::value;

}  // namespace opforge
