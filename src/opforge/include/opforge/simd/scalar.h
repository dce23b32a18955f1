// One lane, for any processor. Every instruction set's Vec has the members of this one.
#pragma once

#include <opforge/dtype.h>

namespace opforge::simd {

struct Scalar {
  struct Vec {
    static constexpr int lanes = 1;
    float value;

    explicit Vec(float each) : value(each) {}

    // T is float, half or bfloat16, or for a load int8_t. The address needs only T's alignment.
    template <typename T>
    static Vec load(const T* address) {
      return Vec(*address);
    }
    template <typename T>
    void store(T* address) const {
      *address = T(value);
    }
    // Each lane as it would be after a store to T and a load.
    template <typename T>
    Vec rounded(T) const {
      return Vec(T(value));
    }

    Vec operator+(const Vec& other) const { return Vec(value + other.value); }
    Vec operator-(const Vec& other) const { return Vec(value - other.value); }
    Vec operator*(const Vec& other) const { return Vec(value * other.value); }
    Vec operator/(const Vec& other) const { return Vec(value / other.value); }
    Vec sqrt() const { return Vec(__builtin_sqrtf(value)); }
    // this * factor + addend
    Vec fma(const Vec& factor, const Vec& addend) const { return *this * factor + addend; }
    // Where either is NaN, these give `other`.
    Vec max(const Vec& other) const { return value > other.value ? *this : other; }
    Vec min(const Vec& other) const { return value < other.value ? *this : other; }
    // 2 to the power of each lane, a whole number. -127 gives 0 and 128 gives infinity.
    Vec power_of_two() const {
      return Vec(value == value ? bit_cast<float>((static_cast<int32_t>(value) + 127) << 23)
                                : 0.0f);
    }

    // Lane i of the result is this vector's lane from[i].
    Vec permuted(const int32_t*) const { return *this; }
    // Bit i is set unless lane i equals zero.
    unsigned nonzero() const { return value != 0.0f; }
    float sum() const { return value; }
    float largest() const { return value; }
  };

  template <typename Body>
  __attribute__((flatten)) static void run(const Body& body) {
    body(Scalar{});
  }
};

}  // namespace opforge::simd
