// Eight lanes, for x86-64 with AVX2, FMA and F16C. scalar.h describes the members.
#pragma once

#include <opforge/dtype.h>
#include <opforge/simd/x86.h>

#define OPFORGE_AVX2 __attribute__((target("avx2,fma,f16c")))

namespace opforge::simd {

struct Avx2 {
  struct Vec {
    static constexpr int lanes = 8;
    __m256 value;

    OPFORGE_AVX2 explicit Vec(float each) : value(_mm256_set1_ps(each)) {}
    OPFORGE_AVX2 Vec(__m256 all) : value(all) {}
    // A copy constructor makes every caller pass a Vec in memory, whatever its own target is.
    OPFORGE_AVX2 Vec(const Vec& other) : value(other.value) {}
    OPFORGE_AVX2 void operator=(const Vec& other) { value = other.value; }

    OPFORGE_AVX2 static Vec load(const float* address) { return _mm256_loadu_ps(address); }
    OPFORGE_AVX2 static Vec load(const half* address) {
      return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(address)));
    }
    OPFORGE_AVX2 static Vec load(const bfloat16* address) {
      // A broadcast from memory and an in-lane shuffle are one operation fewer than widen and
      // shift.
      const __m128i narrow = _mm_loadu_si128(reinterpret_cast<const __m128i*>(address));
      const __m256i spread = _mm256_setr_epi32(0x0100FFFF, 0x0302FFFF, 0x0504FFFF, 0x0706FFFF,
                                               0x0908FFFF, 0x0B0AFFFF, 0x0D0CFFFF, 0x0F0EFFFF);
      return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(narrow), spread));
    }
    OPFORGE_AVX2 static Vec load(const int8_t* address) {
      const __m128i narrow = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(address));
      return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(narrow));
    }

    OPFORGE_AVX2 void store(float* address) const { _mm256_storeu_ps(address, value); }
    OPFORGE_AVX2 void store(half* address) const {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(address), _mm256_cvtps_ph(value, 0));
    }
    OPFORGE_AVX2 void store(bfloat16* address) const {
      const __m256i upper_halves = _mm256_set1_epi64x(0x0F0E0B0A07060302);
      const __m256i packed = _mm256_shuffle_epi8(with_rounded_upper_half(), upper_halves);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(address),
                       _mm_blend_epi32(_mm256_castsi256_si128(packed),
                                       _mm256_extracti128_si256(packed, 1), 0b1100));
    }

    OPFORGE_AVX2 Vec rounded(float) const { return value; }
    OPFORGE_AVX2 Vec rounded(half) const { return _mm256_cvtph_ps(_mm256_cvtps_ph(value, 0)); }
    OPFORGE_AVX2 Vec rounded(bfloat16) const {
      const __m256i upper = _mm256_set1_epi32(static_cast<int>(0xFFFF0000));
      return _mm256_castsi256_ps(_mm256_and_si256(with_rounded_upper_half(), upper));
    }

    OPFORGE_AVX2 Vec operator+(const Vec& other) const { return value + other.value; }
    OPFORGE_AVX2 Vec operator-(const Vec& other) const { return value - other.value; }
    OPFORGE_AVX2 Vec operator*(const Vec& other) const { return value * other.value; }
    OPFORGE_AVX2 Vec operator/(const Vec& other) const { return value / other.value; }
    OPFORGE_AVX2 Vec sqrt() const { return _mm256_sqrt_ps(value); }
    OPFORGE_AVX2 Vec fma(const Vec& factor, const Vec& addend) const {
      return _mm256_fmadd_ps(value, factor.value, addend.value);
    }
    OPFORGE_AVX2 Vec max(const Vec& other) const { return _mm256_max_ps(value, other.value); }
    OPFORGE_AVX2 Vec min(const Vec& other) const { return _mm256_min_ps(value, other.value); }
    OPFORGE_AVX2 Vec power_of_two() const {
      const __m256i exponent = _mm256_add_epi32(_mm256_cvtps_epi32(value), _mm256_set1_epi32(127));
      return _mm256_castsi256_ps(_mm256_slli_epi32(exponent, 23));
    }

    OPFORGE_AVX2 Vec permuted(const int32_t* from) const {
      return _mm256_permutevar8x32_ps(value,
                                      _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
    }
    OPFORGE_AVX2 unsigned nonzero() const {
      return _mm256_movemask_ps(_mm256_cmp_ps(value, _mm256_setzero_ps(), _CMP_NEQ_UQ));
    }
    OPFORGE_AVX2 float sum() const {
      __m128 four = _mm256_castps256_ps128(value) + _mm256_extractf128_ps(value, 1);
      four += _mm_movehl_ps(four, four);
      return four[0] + four[1];
    }
    OPFORGE_AVX2 float largest() const {
      __m128 four = _mm_max_ps(_mm256_castps256_ps128(value), _mm256_extractf128_ps(value, 1));
      four = _mm_max_ps(four, _mm_movehl_ps(four, four));
      return four[0] > four[1] ? four[0] : four[1];
    }

   private:
    // Ties go to even. A NaN becomes all ones, because the carry could turn it into a number.
    OPFORGE_AVX2 __m256i with_rounded_upper_half() const {
      const __m256i bits = _mm256_castps_si256(value);
      const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
      const __m256i sum = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), odd);
      return _mm256_or_si256(sum, _mm256_castps_si256(_mm256_cmp_ps(value, value, _CMP_UNORD_Q)));
    }
  };

  // Every processor with AVX2 has F16C.
  static bool supported() {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  }

  template <typename Body>
  OPFORGE_AVX2 __attribute__((flatten)) static void run(const Body& body) {
    body(Avx2{});
  }
};

}  // namespace opforge::simd
