// Sixteen lanes, for x86-64 with AVX-512 F, BW and VL. scalar.h describes the members.
#pragma once

#include <opforge/dtype.h>
#include <opforge/simd/x86.h>

#define OPFORGE_AVX512 __attribute__((target("avx512f,avx512bw,avx512vl,avx2,fma,f16c")))

namespace opforge::simd {

struct Avx512 {
  struct Vec {
    static constexpr int lanes = 16;
    __m512 value;

    OPFORGE_AVX512 explicit Vec(float each) : value(_mm512_set1_ps(each)) {}
    OPFORGE_AVX512 Vec(__m512 all) : value(all) {}
    // A copy constructor makes every caller pass a Vec in memory, whatever its own target is.
    OPFORGE_AVX512 Vec(const Vec& other) : value(other.value) {}
    OPFORGE_AVX512 void operator=(const Vec& other) { value = other.value; }

    OPFORGE_AVX512 static Vec load(const float* address) { return _mm512_loadu_ps(address); }
    OPFORGE_AVX512 static Vec load(const half* address) {
      return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(address)));
    }
    OPFORGE_AVX512 static Vec load(const bfloat16* address) {
      const __m256i narrow = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(address));
      return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(narrow), 16));
    }
    OPFORGE_AVX512 static Vec load(const int8_t* address) {
      const __m128i narrow = _mm_loadu_si128(reinterpret_cast<const __m128i*>(address));
      return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(narrow));
    }

    OPFORGE_AVX512 void store(float* address) const { _mm512_storeu_ps(address, value); }
    OPFORGE_AVX512 void store(half* address) const {
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(address), _mm512_cvtps_ph(value, 0));
    }
    OPFORGE_AVX512 void store(bfloat16* address) const {
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(address),
                          _mm512_cvtepi32_epi16(_mm512_srli_epi32(with_rounded_upper_half(), 16)));
    }

    OPFORGE_AVX512 Vec rounded(float) const { return value; }
    OPFORGE_AVX512 Vec rounded(half) const { return _mm512_cvtph_ps(_mm512_cvtps_ph(value, 0)); }
    OPFORGE_AVX512 Vec rounded(bfloat16) const {
      const __m512i upper = _mm512_set1_epi32(static_cast<int>(0xFFFF0000));
      return _mm512_castsi512_ps(_mm512_and_si512(with_rounded_upper_half(), upper));
    }

    OPFORGE_AVX512 Vec operator+(const Vec& other) const { return value + other.value; }
    OPFORGE_AVX512 Vec operator-(const Vec& other) const { return value - other.value; }
    OPFORGE_AVX512 Vec operator*(const Vec& other) const { return value * other.value; }
    OPFORGE_AVX512 Vec operator/(const Vec& other) const { return value / other.value; }
    OPFORGE_AVX512 Vec sqrt() const { return _mm512_sqrt_ps(value); }
    OPFORGE_AVX512 Vec fma(const Vec& factor, const Vec& addend) const {
      return _mm512_fmadd_ps(value, factor.value, addend.value);
    }
    OPFORGE_AVX512 Vec max(const Vec& other) const { return _mm512_max_ps(value, other.value); }
    OPFORGE_AVX512 Vec min(const Vec& other) const { return _mm512_min_ps(value, other.value); }
    OPFORGE_AVX512 Vec power_of_two() const {
      const __m512i exponent = _mm512_add_epi32(_mm512_cvtps_epi32(value), _mm512_set1_epi32(127));
      return _mm512_castsi512_ps(_mm512_slli_epi32(exponent, 23));
    }

    OPFORGE_AVX512 Vec permuted(const int32_t* from) const {
      return _mm512_permutexvar_ps(_mm512_loadu_si512(from), value);
    }
    OPFORGE_AVX512 unsigned nonzero() const {
      return _mm512_cmp_ps_mask(value, _mm512_setzero_ps(), _CMP_NEQ_UQ);
    }
    OPFORGE_AVX512 float sum() const { return _mm512_reduce_add_ps(value); }
    OPFORGE_AVX512 float largest() const { return _mm512_reduce_max_ps(value); }

   private:
    // Ties go to even. A NaN becomes all ones, because the carry could turn it into a number.
    OPFORGE_AVX512 __m512i with_rounded_upper_half() const {
      const __m512i bits = _mm512_castps_si512(value);
      const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
      return _mm512_mask_add_epi32(_mm512_set1_epi32(-1),
                                   _mm512_cmp_ps_mask(value, value, _CMP_ORD_Q),
                                   _mm512_add_epi32(bits, _mm512_set1_epi32(0x7FFF)), odd);
    }
  };

  static bool supported() {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl");
  }

  template <typename Body>
  OPFORGE_AVX512 __attribute__((flatten)) static void run(const Body& body) {
    body(Avx512{});
  }
};

}  // namespace opforge::simd
