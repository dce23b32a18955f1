/* Runs saved calls through a kernel library: host LIBRARY CALL...
 *
 * Each file is a Call and all that it points to, with offsets in place of addresses. It is changed
 * in place. support/foreign.py writes and reads them. */
#include <dlfcn.h>
#include <fcntl.h>
#include <opforge/abi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { THREADS = 3 };

typedef struct Call {
  int32_t status;
  int32_t count;
  char message[248];
  OpforgeValue values[];
} Call;

/* Splits as a pool would, but runs the parts in turn, last first. */
static void parallel_for(const OpforgeContext* context, int64_t count, int64_t grain,
                         OpforgeLoopBody body, void* closure) {
  int64_t step = (count + context->threads - 1) / context->threads;
  if (step < grain) step = grain;
  for (int64_t begin = (count - 1) / step * step; begin >= 0; begin -= step) {
    body(begin, begin + step < count ? begin + step : count, closure);
  }
}

static void* at(Call* call, const void* offset) { return (char*)call + (uintptr_t)offset; }

static void relocate(Call* call) {
  for (OpforgeValue* value = call->values; value < call->values + call->count; ++value) {
    if (value->kind == OPFORGE_STRING) value->as.text = at(call, value->as.text);
    if (value->kind == OPFORGE_INTS) value->as.integers = at(call, value->as.integers);
    if (value->kind == OPFORGE_TENSOR || value->kind == OPFORGE_TENSORS) {
      OpforgeTensor* first = at(call, value->as.tensor);
      const int64_t count = value->kind == OPFORGE_TENSORS ? value->length : 1;
      for (OpforgeTensor* tensor = first; tensor < first + count; ++tensor) {
        tensor->data = at(call, tensor->data);
        tensor->shape = at(call, tensor->shape);
        tensor->strides = at(call, tensor->strides);
      }
      value->as.tensor = first;
    }
  }
}

static int32_t run(const OpforgeKernel* kernel, Call* call) {
  OpforgeContext context = {.size = sizeof context,
                            .threads = THREADS,
                            .message = call->message,
                            .message_capacity = sizeof call->message,
                            .parallel_for = parallel_for};
  OpforgePlan plan = {.size = sizeof plan};
  int32_t status = kernel->plan ? kernel->plan(&context, call->values, &plan) : OPFORGE_OK;
  if (status != OPFORGE_OK) return status;

  context.workspace_bytes = plan.workspace_bytes;
  context.workspace = aligned_alloc(64, plan.workspace_bytes / 64 * 64 + 64);
  memset(context.workspace, 0xFF, plan.workspace_bytes);
  status = kernel->launch(&context, call->values, plan.state);
  free(context.workspace);
  if (plan.state && kernel->release) kernel->release(plan.state);
  return status;
}

int main(int count, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
  const OpforgeKernel* (*entry)(void) = dlsym(library, "opforge_kernel");
  for (int index = 2; index < count; ++index) {
    const int file = open(arguments[index], O_RDWR);
    const size_t size = lseek(file, 0, SEEK_END);
    Call* call = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (call == MAP_FAILED) return perror(arguments[index]), 1;
    relocate(call);
    call->status = run(entry(), call);
    munmap(call, size);
    close(file);
  }
  return 0;
}
