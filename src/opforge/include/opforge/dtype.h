// Element types, and the dtype that each C++ type stands for.
#pragma once

#include <opforge/abi.h>
#include <opforge/floats.h>

// The vendors' types are only declared, so that a kernel that does not use them never reads their
// headers.
#if defined(__HIP__)
struct __half;
struct __hip_bfloat16;
struct hip_bfloat16;
struct __hip_fp8_e4m3;
struct __hip_fp8_e5m2;
#elif defined(__NVCC__)
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;
#endif

namespace opforge {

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

#define OPFORGE_ELEMENT(Type, CODE, bits)                    \
  template <>                                                \
  struct DTypeOf<Type> {                                     \
    static constexpr DType value{OPFORGE_CODE_##CODE, bits}; \
  }
OPFORGE_ELEMENT(bool, BOOL, 8);
OPFORGE_ELEMENT(int8_t, INT, 8);
OPFORGE_ELEMENT(int16_t, INT, 16);
OPFORGE_ELEMENT(int32_t, INT, 32);
OPFORGE_ELEMENT(int64_t, INT, 64);
OPFORGE_ELEMENT(uint8_t, UINT, 8);
OPFORGE_ELEMENT(uint16_t, UINT, 16);
OPFORGE_ELEMENT(uint32_t, UINT, 32);
OPFORGE_ELEMENT(uint64_t, UINT, 64);
OPFORGE_ELEMENT(half, FLOAT, 16);
OPFORGE_ELEMENT(float, FLOAT, 32);
OPFORGE_ELEMENT(double, FLOAT, 64);
OPFORGE_ELEMENT(bfloat16, BFLOAT, 16);
OPFORGE_ELEMENT(float8_e4m3fn, FLOAT8_E4M3FN, 8);
OPFORGE_ELEMENT(float8_e5m2, FLOAT8_E5M2, 8);
#if defined(__HIP__)
OPFORGE_ELEMENT(__half, FLOAT, 16);
OPFORGE_ELEMENT(__hip_bfloat16, BFLOAT, 16);
OPFORGE_ELEMENT(hip_bfloat16, BFLOAT, 16);
OPFORGE_ELEMENT(__hip_fp8_e4m3, FLOAT8_E4M3FN, 8);
OPFORGE_ELEMENT(__hip_fp8_e5m2, FLOAT8_E5M2, 8);
#elif defined(__NVCC__)
OPFORGE_ELEMENT(__half, FLOAT, 16);
OPFORGE_ELEMENT(__nv_bfloat16, BFLOAT, 16);
OPFORGE_ELEMENT(__nv_fp8_e4m3, FLOAT8_E4M3FN, 8);
OPFORGE_ELEMENT(__nv_fp8_e5m2, FLOAT8_E5M2, 8);
#endif
#undef OPFORGE_ELEMENT

template <typename T>
inline constexpr DType dtype_of = DTypeOf<T>::value;

}  // namespace opforge
