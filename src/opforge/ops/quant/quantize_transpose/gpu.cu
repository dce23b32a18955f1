#include <initializer_list>

#include "../tiles_gpu.h"

// x, y and z as one matrix. Whole runs never cross from one to the next.
template <typename T>
struct Joined : Plain<T> {
  Matrix<T> y, z;
  int64_t y_start, z_start;
  bool stacked;

  __device__ const T* at(int, int64_t row, int64_t column) const {
    const int64_t place = stacked ? row : column;
    const Matrix<T> part = place < y_start ? this->x : place < z_start ? y : z;
    const int64_t start = place < y_start ? 0 : place < z_start ? y_start : z_start;
    return stacked ? part.at(row - start, column) : part.at(row, column - start);
  }
};

template <typename T>
struct QuantizeTranspose {
  static constexpr bool strided = true;
  Tiles<Joined<T>> tiles;
  int64_t ends[3];

  Status plan(const Args& args, Plan& plan) {
    bool whole = true;
    int64_t length = 0, *end = ends;
    for (const Input* tensor : {&args.x, &args.y, &args.z}) {
      if (*tensor && tensor->row_stride() < 0) return plan.copy(*tensor);
      whole &= has_whole_runs(*tensor);
      length += *tensor ? tensor->size(args.axis) : 0;
      *end++ = length;
    }
    return args.axis == 0 ? tiles.plan(plan, length, args.x.size(1), whole)
                          : tiles.plan(plan, args.x.size(0), length, whole);
  }

  Status launch(const Args& args, const Context& context) const {
    const Matrix<T> x(args.x), y(args.y), z(args.z);
    const Joined<T> source{{x}, y, z, ends[0], ends[1], args.axis == 0};
    return tiles.launch(context, source, format_of(args.dtype), args.codes.address(),
                        args.transposed.address(), args.scale.data<float>(), args.headroom);
  }
};

OPFORGE_KERNEL(QuantizeTranspose, float, half, bfloat16)
