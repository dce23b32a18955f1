// Quantises a matrix with one scale, tile by tile, into its codes and their transpose.
//
// The scale needs the peak of the whole matrix, which would take a pass of its own. With headroom,
// the first launch reads only a sample of the rows. The second finds the true peak as it casts, and
// the third ends at once unless that was above the guess.
#pragma once

#include "codes_gpu.h"

constexpr int tile = 128;        // Both copies are then written in whole cache lines.
constexpr int sample_step = 32;  // As in scales.py.
constexpr int most_partials = 1024;

enum class Stage { measure, cast, repair };

struct Peaks {
  Peak guessed, found;
  Peak partials[most_partials];
};

struct Job {
  int64_t rows, columns;        // Of one plane.
  int64_t row_step;             // Between the rows that are read.
  uint8_t *codes, *transposed;  // Either may be null.
  int64_t transposed_stride;
  float* scale;
  Peaks* peaks;
  int partials;
  float headroom;
  Format format;
};

// A Source has `inputs` matrices to read, and `at` gives an element's address in one of them. From
// one element of each, `compute` gives one of each of its `planes`, which the codes hold side by
// side.
template <typename T>
struct Plain {
  using Element = T;
  static constexpr int inputs = 1, planes = 1;
  Matrix<T> x;

  __device__ const T* at(int, int64_t row, int64_t column) const { return x.at(row, column); }
  __device__ static float compute(int, const float (&given)[inputs]) { return given[0]; }
};

// Sets values[plane][at] from read(input). Zeros give zeros, which pads the matrix.
template <typename Source, typename Read>
__device__ void evaluate(const Read& read, float (&values)[Source::planes][run], int at,
                         Peak& peak) {
  float given[Source::inputs];
#pragma unroll
  for (int input = 0; input < Source::inputs; ++input) given[input] = read(input);
#pragma unroll
  for (int plane = 0; plane < Source::planes; ++plane) {
    values[plane][at] = Source::compute(plane, given);
    peak = higher(peak, peak_of(values[plane][at]));
  }
}

// Byte `column` of each of four words.
__device__ inline uint32_t column_of(uint32_t a, uint32_t b, uint32_t c, uint32_t d, int column) {
  const uint32_t pairs = column < 2 ? 0x5140 : 0x7362;
  return __byte_perm(__byte_perm(a, b, pairs), __byte_perm(c, d, pairs),
                     column % 2 ? 0x7632 : 0x5410);
}

// The peak that this launch scales by.
__device__ inline Peak peak_for(Stage stage, const Job& job) {
  if (stage == Stage::repair) return job.peaks->found;
  if (stage == Stage::measure) return not_a_number;  // An Encoder of it does no work.
  Peak peak = 0;
  for (int i = threadIdx.x; i < job.partials; i += threads) {
    peak = higher(peak, job.peaks->partials[i]);
  }
  peak = row_peak(peak);
  if (peak > peak_of(FLT_MAX)) return peak;
  return peak_of(fminf(bit_cast<float>(peak) * job.headroom, FLT_MAX));
}

// What a block leaves for the next launch.
__device__ inline void report(Stage stage, const Job& job, Peak assumed, Peak peak) {
  peak = row_peak(peak);
  if (threadIdx.x != 0) return;
  if (stage == Stage::measure) {
    job.peaks->partials[blockIdx.x] = peak;
    if (blockIdx.x == 0) job.peaks->found = 0;
    return;
  }
  if (blockIdx.x == 0) *job.scale = Encoder(job.format, assumed).scale;
  if (stage == Stage::repair) return;
  if (blockIdx.x == 0) job.peaks->guessed = assumed;
  if (peak > assumed) atomicMax(&job.peaks->found, peak);
}

// A thread takes a run from each of four rows, which makes one word of each transposed row.
struct WholeRuns {
  template <typename Source>
  __device__ static void quantize(const Job& job, const Source& source, const Encoder& encode,
                                  int64_t top, int64_t left, Peak& peak) {
    constexpr int planes = Source::planes, across = tile / run, down = threads / across;
    __shared__ Codes turned[planes][tile][across];
    const int x = threadIdx.x % across, y = threadIdx.x / across;
    const int64_t column = left + x * run;
#pragma unroll 1
    for (int word = y; word < tile / 4; word += down) {
      const int64_t first = top + word * 4;
      const auto inside = [&](int i) { return first + i < job.rows && column < job.columns; };
      Run<typename Source::Element> loaded[4][Source::inputs] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int input = 0; input < Source::inputs; ++input) {
          if (inside(i))
            loaded[i][input].load(source.at(input, (first + i) * job.row_step, column));
        }
      }
      Codes codes[planes][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float values[planes][run];
#pragma unroll
        for (int j = 0; j < run; ++j) {
          evaluate<Source>([&](int input) { return loaded[i][input][j]; }, values, j, peak);
        }
#pragma unroll
        for (int plane = 0; plane < planes; ++plane) {
          codes[plane][i] = encode(values[plane]);
          if (!job.codes || !inside(i)) continue;
          store_codes(job.codes + ((first + i) * planes + plane) * job.columns + column,
                      codes[plane][i]);
        }
      }
      if (!job.transposed) continue;
#pragma unroll
      for (int plane = 0; plane < planes; ++plane) {
        const Codes(&four)[4] = codes[plane];
#pragma unroll
        for (int j = 0; j < run; ++j) {  // The xor spreads a warp over the banks.
          turned[plane][x * run + j][(word / 2) ^ x][word % 2] =
              column_of(four[0][j / 4], four[1][j / 4], four[2][j / 4], four[3][j / 4], j % 4);
        }
      }
    }
    if (!job.transposed) return;
    __syncthreads();
    for (int plane = 0; plane < planes && top + x * run < job.transposed_stride; ++plane) {
#pragma unroll 4
      for (int j = y; j < tile && left + j < job.columns; j += down) {
        uint8_t* row = job.transposed + (plane * job.columns + left + j) * job.transposed_stride;
        store_codes(row + top + x * run, turned[plane][j][x ^ (j / run)]);
      }
    }
    __syncthreads();
  }
};

// For any width and alignment. A thread's run goes down a column.
struct SingleElements {
  template <typename Source>
  __device__ static void quantize(const Job& job, const Source& source, const Encoder& encode,
                                  int64_t top, int64_t left, Peak& peak) {
    const int64_t column = left + threadIdx.x % tile;
    if (column >= job.columns) return;
#pragma unroll 1
    for (int64_t first = top + threadIdx.x / tile * run; first < top + tile;
         first += threads / tile * run) {
      float values[Source::planes][run];
#pragma unroll
      for (int i = 0; i < run; ++i) {
        const auto read = [&](int input) {
          return first + i < job.rows ? float(*source.at(input, (first + i) * job.row_step, column))
                                      : 0.0f;
        };
        evaluate<Source>(read, values, i, peak);
      }
#pragma unroll
      for (int plane = 0; plane < Source::planes; ++plane) {
        const Codes codes = encode(values[plane]);
        const int64_t place = plane * job.columns + column;
        if (job.transposed && first < job.transposed_stride) {
          store_codes(job.transposed + place * job.transposed_stride + first, codes);
        }
        uint64_t bytes = codes[0] | uint64_t{codes[1]} << 32;
#pragma unroll 1
        for (int64_t row = first; job.codes && row < first + run && row < job.rows;
             ++row, bytes >>= 8) {
          job.codes[row * Source::planes * job.columns + place] = static_cast<uint8_t>(bytes);
        }
      }
    }
  }
};

template <typename Method, typename Source>
__global__ __launch_bounds__(threads) void quantize_tiles(Stage stage, Job job, Source source) {
  gpu::release_next();
  gpu::wait_for_previous();
  if (stage == Stage::repair && job.peaks->found <= job.peaks->guessed) return;
  const Peak assumed = peak_for(stage, job);
  const Encoder encode(job.format, assumed);
  const unsigned across = (job.columns + tile - 1) / tile;
  const unsigned tiles = (job.rows + tile - 1) / tile * across;
  Peak peak = 0;
  for (unsigned index = blockIdx.x; index < tiles; index += gridDim.x) {
    Method::quantize(job, source, encode, int64_t{index / across} * tile,
                     int64_t{index % across} * tile, peak);
  }
  report(stage, job, assumed, peak);
}

// The state of a plan, and its launches.
template <typename Source>
class Tiles {
 public:
  // whole: whether every input has_whole_runs.
  Status plan(Plan& plan, int64_t rows, int64_t columns, bool whole) {
    rows_ = rows;
    columns_ = columns;
    kernel_ = whole ? quantize_tiles<WholeRuns, Source> : quantize_tiles<SingleElements, Source>;
    if (tiles(rows, INT64_MAX) > INT32_MAX) return plan.decline("has too many tiles");
    plan.set_workspace(sizeof(Peaks));
    return gpu::resident_blocks(plan, kernel_, threads, resident_);
  }

  // headroom is 1 for the exact scale.
  Status launch(const Context& context, const Source& source, Format format, void* codes,
                void* transposed, float* scale, double headroom) const {
    const bool guesses = headroom > 1;
    const int64_t step = guesses ? sample_step : 1, sampled = opforge::ceil_div(rows_, step);
    const int partials = tiles(sampled, resident_ < most_partials ? resident_ : most_partials);
    const Job job{rows_,
                  columns_,
                  1,
                  static_cast<uint8_t*>(codes),
                  static_cast<uint8_t*>(transposed),
                  opforge::ceil_div(rows_, 16) * 16,
                  scale,
                  static_cast<Peaks*>(context.workspace()),
                  partials,
                  static_cast<float>(headroom),
                  format};
    Job sample = job;
    sample.rows = sampled;
    sample.row_step = step;
    sample.codes = sample.transposed = nullptr;
    const auto start = [&](Stage stage, int blocks, const Job& part) {
      return gpu::launch(context, {.overlap = true}, kernel_, blocks, threads, stage, part, source);
    };
    OPFORGE_TRY(start(Stage::measure, partials, sample));
    OPFORGE_TRY(start(Stage::cast, tiles(rows_, INT32_MAX), job));
    return guesses ? start(Stage::repair, tiles(rows_, resident_), job) : ok;
  }

 private:
  // At least one, since even an empty matrix has a scale to write.
  int64_t tiles(int64_t rows, int64_t most) const {
    return opforge::clamp(opforge::ceil_div(rows, tile) * opforge::ceil_div(columns_, tile), 1,
                          most);
  }

  void (*kernel_)(Stage, Job, Source);
  int64_t rows_, columns_;
  int resident_;
};
