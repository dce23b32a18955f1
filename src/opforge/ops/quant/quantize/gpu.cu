#include "../tiles_gpu.h"

// The threads that share threadIdx.y take a row. Its second reading comes from the cache.
template <typename T, int Size>
__global__ void quantize_rows(Matrix<T> x, int64_t rows, int64_t columns, Format format,
                              uint8_t* codes, float* scales) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const auto for_each_run = [&](auto use) {
#pragma unroll 4
    for (int64_t at = threadIdx.x * Size; at < (row < rows ? columns : 0);
         at += blockDim.x * Size) {
      float values[run] = {};
      if constexpr (Size == 1) {
        values[0] = *x.at(row, at);
      } else {
        Run<T> loaded;
        loaded.load(x.at(row, at));
#pragma unroll
        for (int i = 0; i < run; ++i) values[i] = loaded[i];
      }
      use(at, values);
    }
  };
  Peak peak = 0;
  for_each_run([&](int64_t, const float (&values)[run]) {
#pragma unroll
    for (int i = 0; i < Size; ++i) peak = higher(peak, peak_of(values[i]));
  });
  const Encoder encode(format, row_peak(peak));
  if (row < rows && threadIdx.x == 0) scales[row] = encode.scale;
  for_each_run([&](int64_t at, const float (&values)[run]) {
    if constexpr (Size == 1) {
      codes[row * columns + at] = static_cast<uint8_t>(encode(values)[0]);
    } else {
      store_codes(codes + row * columns + at, encode(values));
    }
  });
}

template <typename T>
struct Quantize {
  static constexpr bool strided = true;
  Tiles<Plain<T>> tiles;
  int64_t stride;

  Status plan(const Args& args, Plan& plan) {
    stride = args.x.row_stride();
    if (stride < 0) return plan.copy(args.x);
    if (args.per_row) return args.x.rows() <= INT32_MAX ? ok : plan.decline("has too many rows");
    if (args.x.contiguous() && args.x.numel() % tile == 0) {  // Any shape then fills the tiles.
      stride = tile;
      return tiles.plan(plan, args.x.numel() / tile, tile, args.x.alignment() >= 16);
    }
    return tiles.plan(plan, args.x.rows(), args.x.size(-1), has_whole_runs(args.x));
  }

  Status launch(const Args& args, const Context& context) const {
    Matrix<T> x(args.x);
    x.stride = stride;
    const Format format = format_of(args.dtype);
    float* scale = args.scale.data<float>();
    if (!args.per_row)
      return tiles.launch(context, {x}, format, args.codes.address(), nullptr, scale, 1);
    const int64_t rows = args.x.rows(), columns = args.x.size(-1);
    const dim3 block = gpu::row_block(opforge::clamp(columns / (4 * run), 1, 512));
    return gpu::launch(context,
                       has_whole_runs(args.x) ? quantize_rows<T, run> : quantize_rows<T, 1>,
                       opforge::ceil_div(rows, block.y), block, x, rows, columns, format,
                       static_cast<uint8_t*>(args.codes.address()), scale);
  }
};

OPFORGE_KERNEL(Quantize, float, half, bfloat16)
