// The CPU kernel of the norms' backward passes. With g = dy * (offset + weight), and n for the
// normalised x:
//
//   grad_x = scale * (g - n * mean(g * n)), less scale * mean(g) for layer_norm
//
// Products are taken with n, not x, whose own size could make them overflow or underflow.
#pragma once

#include "row_cpu.h"

// Rows are cut into chunks, and each adds up its own share of the vectors' gradients in float32.
template <typename T, Norm Kind>
struct Backward {
  using Operands = BackwardOperands<T, Kind>;
  static constexpr bool strided = true;
  int64_t chunks;

  Status plan(const Args& args, Plan& plan) {
    OPFORGE_TRY(require_rows<Operands>(args, plan));
    // The thread count plays no part, so that results are the same on any machine.
    // Short chunks keep each running sum's error small.
    chunks = opforge::clamp(args.x.rows() / 24, 1, 128);
    plan.set_workspace((1 + chunks * Operands::vectors) * args.x.size(-1) * sizeof(float));
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    const Operands in(args);
    const int64_t rows = in.rows, hidden = in.hidden, chunks = this->chunks;
    if (hidden == 0) return ok;
    const int64_t share_size = Operands::vectors * hidden;
    float *factors = context.workspace<float>(), *shares = factors + hidden;

    simd::run([=](auto isa) OPFORGE_INLINE {
      using Vec = typename decltype(isa)::Vec;
      simd::for_each<Vec>(hidden, [=](auto at) OPFORGE_INLINE {
        at.store(factors, in.weight ? at.load(in.weight) + Vec(in.offset) : Vec(1.0f));
      });
    });

    const auto differentiate = [=](auto isa, int64_t begin, int64_t end) OPFORGE_INLINE {
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        float* share = shares + chunk * share_size;
        memset(share, 0, share_size * sizeof(float));
        for (int64_t row = rows * chunk / chunks; row < rows * (chunk + 1) / chunks; ++row) {
          differentiate_row<typename decltype(isa)::Vec>(in, row, factors, share);
        }
      }
    };
    simd::parallel_for(context, chunks, simd::grain_for(rows / chunks * hidden), differentiate);

    const auto add_up = [=](auto isa, int64_t begin, int64_t end) OPFORGE_INLINE {
      using Vec = typename decltype(isa)::Vec;
      for (int vector = 0; vector < Operands::vectors; ++vector) {
        float* total = shares + vector * hidden + begin;
        T* out = (vector == 0 ? in.grad_weight : in.grad_bias) + begin;
        for (int64_t chunk = 1; chunk < chunks; ++chunk) {
          simd::for_each<Vec>(end - begin, [=](auto at) OPFORGE_INLINE {
            at.store(total, at.load(total) + at.load(total + chunk * share_size));
          });
        }
        simd::for_each<Vec>(end - begin,
                            [=](auto at) OPFORGE_INLINE { at.store(out, at.load(total)); });
      }
    };
    simd::parallel_for(context, hidden, simd::grain_for(chunks), add_up);
    return ok;
  }

 private:
  template <typename Vec>
  OPFORGE_INLINE static void differentiate_row(const Operands& in, int64_t row,
                                               const float* factors, float* share) {
    const int64_t hidden = in.hidden, next = row + 1 < in.rows ? row + 1 : row;
    const T *dy = in.dy[row], *dx = in.dx[row], *next_dy = in.dy[next], *next_x = in.x[next];
    T* grad_x = in.grad_x + row * hidden;
    const NormedRow<Vec, T, Kind> normed(in.x[row], hidden, in.eps);
    const float dot = simd::sum<Vec>(hidden, [=](auto at, const Vec& sum) OPFORGE_INLINE {
      return (at.load(dy) * at.load(factors)).fma(normed.load(at), sum);
    });
    float total = 0.0f;
    if constexpr (Kind == Norm::layer) {
      total = simd::sum<Vec>(hidden, [=](auto at, const Vec& sum) OPFORGE_INLINE {
        return at.load(dy).fma(at.load(factors), sum);
      });
    }
    const float along_x = -dot / hidden, along_ones = -total / hidden, scale = normed.scale();
    simd::for_each<Vec>(hidden, [=](auto at) OPFORGE_INLINE {
      __builtin_prefetch(next_x + at.index, 0, 2);
      __builtin_prefetch(next_dy + at.index, 0, 2);
      const Vec grad = at.load(dy), value = normed.load(at);
      // An fma is never fused into a later sum, so equal values of g cancel their mean exactly.
      const Vec weighted = grad.fma(at.load(factors), Vec(0.0f));
      const Vec across =
          value.fma(Vec(along_x), Kind == Norm::layer ? weighted + Vec(along_ones) : weighted);
      at.store(grad_x,
               Kind == Norm::added_rms ? across.fma(Vec(scale), at.load(dx)) : across * Vec(scale));
      at.store(share, grad.fma(value, at.load(share)));
      if constexpr (Kind == Norm::layer) at.store(share + hidden, grad + at.load(share + hidden));
    });
  }
};
