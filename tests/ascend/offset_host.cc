// Launches a wrapped operator on every other element, from the offset planned and from another.
#include <aclnnop/aclnn_add.h>
#include <opforge/aclnn.h>

struct Args {
  opforge::Input x;
  opforge::Output out;
};

struct Twice : opforge::aclnn::Kernel<Twice> {
  static auto call(const Args& args) {
    return OPFORGE_ACLNN(aclnnAdd, args.x, args.x, 1.0, args.out);
  }
};

int main() {
  const int64_t size = 2, every_other = 2, dense = 1;
  const OpforgeDType float32{OPFORGE_CODE_FLOAT, 32, 1};
  OpforgeTensor x{nullptr, {}, 1, float32, &size, &every_other, 2 * sizeof(float)};
  OpforgeTensor out{nullptr, {}, 1, float32, &size, &dense, 0};
  const OpforgeValue values[] = {{OPFORGE_TENSOR, 4, 0, {&x}}, {OPFORGE_TENSOR, 4, 0, {&out}}};
  const Args args{{values, 0, "x"}, {values, 1, "out"}};

  float input[] = {0, 1, 2, 3, 4, 5}, output[2], workspace[2];
  OpforgeContext context{};
  context.workspace = workspace;
  context.workspace_bytes = sizeof workspace;
  OpforgePlan answer{};
  opforge::Plan plan(&context, &answer);
  Twice kernel;
  if (kernel.plan(args, plan).failed()) return 1;

  x.data = input;
  out.data = output;
  for (int turn = 0; turn < 2; ++turn, x.byte_offset += sizeof(float)) {
    if (kernel.launch(args, opforge::Context(&context)).failed()) return 1;
    printf("%g %g\n", output[0] / 2, output[1] / 2);
  }
}
