#include <atomic>
#include <vector>

#include "op.h"

static std::atomic<long> made, destroyed;

extern "C" OPFORGE_EXPORT long states_made() { return made; }
extern "C" OPFORGE_EXPORT long states_destroyed() { return destroyed; }

// Its state is the offset of each element, on the heap, and its workspace holds running sums.
struct WindowSum {
  static constexpr bool strided = true;
  std::vector<int64_t> offsets;

  WindowSum() { ++made; }
  ~WindowSum() { ++destroyed; }

  Status plan(const Args& args, Plan& plan) {
    if (args.x.address() != nullptr) return plan.fail("a plan saw data");
    if (args.width == 13) return plan.decline("does not do windows of %d", 13);
    if (args.width == 17) return plan.fail("cannot plan windows of %d", 17);
    for (int64_t i = 0; i < args.x.size(0); ++i) offsets.push_back(i * args.x.stride(0));
    plan.set_workspace((offsets.size() + 1) * sizeof(double));
    return ok;
  }

  Status launch(const Args& args, const Context& context) const {
    double* sums = context.workspace<double>();
    sums[0] = 0;
    for (size_t i = 0; i < offsets.size(); ++i) {
      sums[i + 1] = sums[i] + args.x.data<float>()[offsets[i]];
    }
    for (int64_t i = 0; i < args.out.numel(); ++i) {
      args.out.data<float>()[i] = sums[i + args.width] - sums[i];
    }
    return ok;
  }
};

OPFORGE_KERNEL(WindowSum)
