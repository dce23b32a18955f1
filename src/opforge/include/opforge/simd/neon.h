// Four lanes, for every aarch64 processor. scalar.h describes the members.
#pragma once

#include <arm_neon.h>
#include <opforge/dtype.h>

namespace opforge::simd {

struct Neon {
  struct Vec {
    static constexpr int lanes = 4;
    float32x4_t value;

    explicit Vec(float each) : value(vdupq_n_f32(each)) {}
    Vec(float32x4_t all) : value(all) {}

    static Vec load(const float* address) { return vld1q_f32(address); }
    static Vec load(const half* address) {
      return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&address->bits)));
    }
    static Vec load(const bfloat16* address) { return widened(vld1_u16(&address->bits)); }
    static Vec load(const int8_t* address) {
      int32_t four;
      __builtin_memcpy(&four, address, sizeof four);
      const int16x8_t wider = vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four)));
      return vcvtq_f32_s32(vmovl_s16(vget_low_s16(wider)));
    }

    void store(float* address) const { vst1q_f32(address, value); }
    void store(half* address) const {
      vst1_u16(&address->bits, vreinterpret_u16_f16(vcvt_f16_f32(value)));
    }
    void store(bfloat16* address) const { vst1_u16(&address->bits, narrowed()); }

    Vec rounded(float) const { return value; }
    Vec rounded(half) const { return vcvt_f32_f16(vcvt_f16_f32(value)); }
    Vec rounded(bfloat16) const { return widened(narrowed()); }

    Vec operator+(const Vec& other) const { return vaddq_f32(value, other.value); }
    Vec operator-(const Vec& other) const { return vsubq_f32(value, other.value); }
    Vec operator*(const Vec& other) const { return vmulq_f32(value, other.value); }
    Vec operator/(const Vec& other) const { return vdivq_f32(value, other.value); }
    Vec sqrt() const { return vsqrtq_f32(value); }
    Vec fma(const Vec& factor, const Vec& addend) const {
      return vfmaq_f32(addend.value, value, factor.value);
    }
    Vec max(const Vec& other) const {
      return vbslq_f32(vcgtq_f32(value, other.value), value, other.value);
    }
    Vec min(const Vec& other) const {
      return vbslq_f32(vcltq_f32(value, other.value), value, other.value);
    }
    Vec power_of_two() const {
      const int32x4_t exponent = vaddq_s32(vcvtq_s32_f32(value), vdupq_n_s32(127));
      return vreinterpretq_f32_s32(vshlq_n_s32(exponent, 23));
    }

    Vec permuted(const int32_t* from) const {
      const int32x4_t bytes = vmlaq_n_s32(vdupq_n_s32(0x03020100), vld1q_s32(from), 0x04040404);
      return vreinterpretq_f32_u8(
          vqtbl1q_u8(vreinterpretq_u8_f32(value), vreinterpretq_u8_s32(bytes)));
    }
    unsigned nonzero() const {
      const uint32x4_t lane_bits = {1, 2, 4, 8};
      return vaddvq_u32(vbicq_u32(lane_bits, vceqzq_f32(value)));
    }
    float sum() const { return vaddvq_f32(value); }
    float largest() const { return vmaxvq_f32(value); }

   private:
    static Vec widened(uint16x4_t bits) { return vreinterpretq_f32_u32(vshll_n_u16(bits, 16)); }

    // To bfloat16, ties to even. A NaN becomes all ones: the carry could turn it into a number.
    uint16x4_t narrowed() const {
      const uint32x4_t bits = vreinterpretq_u32_f32(value);
      const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
      const uint32x4_t sum = vaddq_u32(vaddq_u32(bits, vdupq_n_u32(0x7FFF)), odd);
      return vshrn_n_u32(vornq_u32(sum, vceqq_f32(value, value)), 16);
    }
  };

  template <typename Body>
  __attribute__((flatten)) static void run(const Body& body) {
    body(Neon{});
  }
};

}  // namespace opforge::simd
