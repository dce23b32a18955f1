#include <opforge/simd.h>

#include "../../indices.h"
#include "op.h"

// A counting sort, then a copy in token order, which reads each token from memory once.
struct MoePermute {
  Status launch(const Args& args, const Context& context) const {
    OPFORGE_TRY(check_range(context, "expert_ids", args.expert_ids, args.num_experts));
    const Indices ids(args.expert_ids);
    const int64_t choices = args.expert_ids.numel(), k = args.expert_ids.size(-1);
    int32_t *row_index = args.row_index.data<int32_t>(), *next_row = args.offsets.data<int32_t>();

    // Each expert's next row begins as its first and finishes as its end, which is its offset.
    memset(next_row, 0, args.num_experts * sizeof(int32_t));
    for (int64_t choice = 0; choice < choices; ++choice) ++next_row[ids[choice]];
    for (int64_t expert = 0, start = 0; expert < args.num_experts; ++expert) {
      const int32_t count = next_row[expert];
      next_row[expert] = start;
      start += count;
    }
    for (int64_t choice = 0; choice < choices; ++choice)
      row_index[choice] = next_row[ids[choice]]++;

    const int64_t bytes = args.x.size(-1) * args.x.dtype().bits / 8;
    if (bytes == 0) return ok;
    const char* x = static_cast<const char*>(args.x.address());
    char* rows = static_cast<char*>(args.rows.address());
    const auto copy = [=](int64_t begin, int64_t end) {
      for (int64_t choice = begin; choice < end; ++choice) {
        memcpy(rows + row_index[choice] * bytes, x + choice / k * bytes, bytes);
      }
    };
    context.parallel_for(choices, opforge::simd::grain_for(bytes / 4), copy);
    return ok;
  }
};

OPFORGE_KERNEL(MoePermute)
