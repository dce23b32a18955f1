/* A finished library for any operator. Its launch fails, with a description of what it was given.
 * The command line defines SIGNATURE, and COUNT, the number of arguments and outputs. */
#include <opforge/abi.h>
#include <stdio.h>

static void describe(FILE* out, const OpforgeValue* value) {
  if (value->kind == OPFORGE_TENSOR) {
    const OpforgeTensor* tensor = value->as.tensor;
    fprintf(out, "%d/%d", tensor->dtype.code, tensor->dtype.bits);
    for (int i = 0; i < tensor->ndim; ++i) fprintf(out, ",%ld", tensor->shape[i]);
  }
  if (value->kind == OPFORGE_INTS) {
    for (int i = 0; i < value->length; ++i) fprintf(out, ",%ld", value->as.integers[i]);
  }
  if (value->kind == OPFORGE_INT) fprintf(out, "%ld", value->as.integer);
  if (value->kind == OPFORGE_BOOL) fputs(value->as.integer ? "true" : "false", out);
  if (value->kind == OPFORGE_FLOAT) fprintf(out, "%#.3g", value->as.real);
  if (value->kind == OPFORGE_STRING) fputs(value->as.text, out);
  if (value->kind == OPFORGE_NONE) fputs("none", out);
}

static int32_t launch(const OpforgeContext* context, const OpforgeValue* values, void* state) {
  FILE* out = fmemopen(context->message, context->message_capacity, "w");
  for (int i = 0; i < COUNT; ++i) {
    fputs(i ? " " : "saw ", out);
    describe(out, &values[i]);
  }
  fclose(out);
  return OPFORGE_FAILED;
}

const OpforgeKernel* opforge_kernel(void) {
  static const OpforgeKernel kernel = {.abi_version = OPFORGE_ABI_VERSION,
                                       .size = sizeof kernel,
                                       .signature = SIGNATURE,
                                       .launch = launch};
  return &kernel;
}
