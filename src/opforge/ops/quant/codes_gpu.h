// What every quantising kernel shares: reading eight values, their peak, the scale and the codes.
#pragma once

#include <float.h>
#include <opforge/gpu.h>

#include "op.h"

namespace gpu = opforge::gpu;
using opforge::bit_cast, opforge::float8_e4m3fn, opforge::float8_e5m2;

constexpr int threads = 256;
constexpr int run = 8;  // Neighbours in a row that one thread takes.

// The bits of |value|. As integers they are in order, with NaN above infinity, so none is lost.
using Peak = uint32_t;
constexpr Peak not_a_number = 0x7FC00000;

__device__ inline Peak peak_of(float value) { return bit_cast<Peak>(value) & 0x7FFFFFFF; }
__device__ inline Peak higher(Peak one, Peak other) { return one > other ? one : other; }

// The highest among the threads that share threadIdx.y. Every thread of the block calls.
__device__ inline Peak row_peak(Peak peak) {
  __shared__ Peak partial[1024 / gpu::lane_group];
  const int width = blockDim.x < gpu::lane_group ? blockDim.x : gpu::lane_group;
  for (int distance = width / 2; distance > 0; distance /= 2) {
    peak = higher(peak, gpu::shuffle_xor(peak, distance));
  }
  if (blockDim.x <= gpu::lane_group) return peak;
  const int groups = blockDim.x / gpu::lane_group, first = threadIdx.y * groups;
  __syncthreads();
  partial[first + threadIdx.x / gpu::lane_group] = peak;
  __syncthreads();
  for (int group = 0; group < groups; ++group) peak = higher(peak, partial[first + group]);
  return peak;
}

// A value of the kernel rather than a template parameter: the branch is uniform, and cheap.
enum class Format { e4m3, e5m2, int8 };

inline Format format_of(opforge::DType dtype) {
  if (dtype == opforge::dtype_of<float8_e4m3fn>) return Format::e4m3;
  return dtype == opforge::dtype_of<float8_e5m2> ? Format::e5m2 : Format::int8;
}

using Codes = gpu::Pack<uint32_t, run / 4>;

__device__ inline void store_codes(uint8_t* address, const Codes& codes) {
  gpu::store(reinterpret_cast<uint32_t*>(address), codes);
}

#ifndef OPFORGE_FP8_INSTRUCTIONS
// A copy of this for every pair in a tile would be most of a kernel's code and compile time.
__device__ inline __attribute__((noinline)) uint32_t float8_pair(Format to, float low, float high) {
  return to == Format::e4m3 ? float8_e4m3fn(low).bits | float8_e4m3fn(high).bits << 8
                            : float8_e5m2(low).bits | float8_e5m2(high).bits << 8;
}
#endif

struct Encoder {
  Format format;
  float scale, inverse;

  __device__ Encoder(Format to, Peak peak) : format(to) {
    const float step = to == Format::e4m3   ? float(1.0 / 448)
                       : to == Format::e5m2 ? float(1.0 / 57344)
                                            : float(1.0 / 127);
    const bool finite = peak <= peak_of(FLT_MAX);
    scale = finite ? fmaxf(bit_cast<float>(peak) * step, FLT_MIN) : bit_cast<float>(not_a_number);
    inverse = 1.0f / scale;
  }

  __device__ Codes operator()(const float (&values)[run]) const {
    if (scale != scale) return {};
    if (format == Format::e4m3) return in<Format::e4m3>(values);
    return format == Format::e5m2 ? in<Format::e5m2>(values) : in<Format::int8>(values);
  }

 private:
  template <Format To>
  __device__ Codes in(const float (&values)[run]) const {
    Codes codes{};
#pragma unroll
    for (int i = 0; i < run; i += 2) {
      codes[i / 4] |= pair<To>(values[i] * inverse, values[i + 1] * inverse) << i % 4 * 8;
    }
    return codes;
  }

  template <Format To>
  __device__ static uint32_t pair(float low, float high) {
    if (To == Format::int8) return (__float2int_rn(low) & 255) | (__float2int_rn(high) & 255) << 8;
#ifdef OPFORGE_FP8_INSTRUCTIONS
    uint16_t both;
    if (To == Format::e4m3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
    }
    return both;
#else
    return float8_pair(To, low, high);
#endif
  }
};

// `run` neighbours, from an address that is a multiple of 16 bytes.
template <typename T>
struct Run {
  static constexpr int size = gpu::widest<T>;
  gpu::Packed<T, size> parts[run / size];

  __device__ void load(const T* address) {
#pragma unroll
    for (int i = 0; i < run / size; ++i) parts[i].load(address + i * size);
  }
  __device__ float operator[](int index) const {
    return parts[index / size].unpack()[index % size];
  }
};

inline bool has_whole_runs(const Input& tensor) {
  return !tensor || (gpu::packable(tensor) && tensor.size(-1) % run == 0);
}

template <typename T>
struct Matrix {
  const T* data;
  int64_t stride;

  explicit Matrix(const Input& tensor)
      : data(tensor.data<T>()), stride(tensor ? tensor.row_stride() : 0) {}
  __device__ const T* at(int64_t row, int64_t column) const { return data + row * stride + column; }
};
