// What the kernels of decode_linear and decode_gated_linear are given, and how they finish a sum.
#pragma once

#include "chain_gpu.h"
#include "norm_gpu.h"

enum class Activation { silu, gelu, gelu_tanh };

__device__ inline float activate(Activation activation, float x) {
  if (activation == Activation::gelu) return 0.5f * x * erfcf(-0.707106781f * x);
  // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for a negative x.
  const float u = activation == Activation::silu ? x : 1.59576912f * x * fmaf(0.044715f * x, x, 1);
  return x / (1 + __expf(-u));
}

// The weights count as one tall matrix. If Gated, its upper half is the gate.
template <typename T, bool Gated>
struct Product {
  const T* x;
  const void *weight, *weight2, *weight3;
  int start2, start3;  // The first rows of weight2 and weight3.
  const T *bias, *residual, *norm_weight;
  const float* scales;
  void* out;
  bool wide_out;
  int rows, width, outputs;
  Norm norm;
  Activation activation;

  // A block takes a tile of Height weight rows, each in its own `place`.
  template <int Height>
  static constexpr int outputs_in = Gated ? Height / 2 : Height;

  // A tile that hangs over the end repeats the last row.
  template <int Height>
  __device__ int weight_row(int tile, int place) const {
    const int output = tile * outputs_in<Height> + place % outputs_in<Height>;
    return (output < outputs ? output : outputs - 1) + (place < outputs_in<Height> ? 0 : outputs);
  }

  template <typename W>
  __device__ const W* weights_of(int row) const {
    const void* base = row < start2 ? weight : row < start3 ? weight2 : weight3;
    const int start = row < start2 ? 0 : row < start3 ? start2 : start3;
    return static_cast<const W*>(base) + int64_t{row - start} * width;
  }
};

// One thread's part in finishing a tile: the sum for one row of x and one place. Its operands are
// loaded early, so that they have arrived when the sum is ready.
template <typename T, bool Gated, int Height>
struct Finisher {
  static constexpr int outputs_in_tile = Product<T, Gated>::template outputs_in<Height>;
  float scale = 1;
  T bias = 0.0f, residual = 0.0f;
  int64_t at = -1;

  // Before the wait. A thread with no output of its own gives p.rows or more as its row.
  __device__ Finisher(const Product<T, Gated>& p, int tile, int row, int place) {
    if (row >= p.rows) return;
    const int weight_row = p.template weight_row<Height>(tile, place);
    if (p.scales) scale = p.scales[weight_row];
    if (p.bias) bias = p.bias[weight_row];
    const int output = tile * outputs_in_tile + place;
    if (place < outputs_in_tile && output < p.outputs) at = int64_t{row} * p.outputs + output;
  }

  __device__ void load_residual(const Product<T, Gated>& p) {
    if (!Gated && p.residual && at >= 0) residual = p.residual[at];
  }

  // Whole wavefronts call this, with places in the low bits of the lane.
  __device__ void store(const Product<T, Gated>& p, float sum) const {
    float value = fmaf(sum, scale, float{bias}) + float{residual};
    if constexpr (Gated)
      value = gpu::shuffle_xor(value, Height / 2) * activate(p.activation, value);
    if (at < 0) return;
    if (p.wide_out) {
      static_cast<float*>(p.out)[at] = value;
    } else {
      static_cast<T*>(p.out)[at] = value;
    }
  }
};
