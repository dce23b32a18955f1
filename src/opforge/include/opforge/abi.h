/* The boundary between a kernel library and whatever calls it. Plain C99.
 *
 * A library exports one function, opforge_kernel(). Structs that start with `size` only ever
 * grow at the end; anything else that changes needs a new OPFORGE_ABI_VERSION. */
#ifndef OPFORGE_ABI_H
#define OPFORGE_ABI_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define OPFORGE_ABI_VERSION 1
#define OPFORGE_MAX_ARGUMENTS 64
#define OPFORGE_MAX_ALIGNMENT 256
#define OPFORGE_EXPORT __attribute__((visibility("default")))

/* What plan and launch return. All but OK and COPY leave a message in the context. */
enum { OPFORGE_OK = 0, OPFORGE_FAILED = 1, OPFORGE_DECLINED = 2, OPFORGE_COPY = 3 };

/* The next three structs have the layout and codes of DLPack's DLDataType, DLDevice, DLTensor. */
enum {
  OPFORGE_CODE_INT = 0,
  OPFORGE_CODE_UINT = 1,
  OPFORGE_CODE_FLOAT = 2,
  OPFORGE_CODE_BFLOAT = 4,
  OPFORGE_CODE_COMPLEX = 5,
  OPFORGE_CODE_BOOL = 6,
  OPFORGE_CODE_FLOAT8_E4M3FN = 10,
  OPFORGE_CODE_FLOAT8_E5M2 = 12
};

typedef struct OpforgeDType {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
} OpforgeDType;

typedef struct OpforgeDevice {
  int32_t type;
  int32_t index;
} OpforgeDevice;

typedef struct OpforgeTensor {
  void* data; /* NULL in plan. The first element is at data + byte_offset. */
  OpforgeDevice device;
  int32_t ndim;
  OpforgeDType dtype;
  const int64_t* shape;
  const int64_t* strides; /* In elements. Always given. */
  uint64_t byte_offset;
} OpforgeTensor;

enum {
  OPFORGE_NONE = 0, /* An absent argument or output; in plan, also a launch-only argument. */
  OPFORGE_TENSOR = 1,
  OPFORGE_INT = 2,
  OPFORGE_FLOAT = 3,
  OPFORGE_BOOL = 4,
  OPFORGE_STRING = 5,
  OPFORGE_INTS = 6,
  OPFORGE_DTYPE = 7,
  OPFORGE_FLOATS = 8,
  OPFORGE_TENSORS = 9
};

/* One argument. A call passes the contract's arguments in order, then its outputs, then an int64
 * tensor of one element for each output whose length the kernel reports. Everything that a value
 * points to is borrowed for the duration of the call. */
typedef struct OpforgeValue {
  int32_t kind;
  /* TENSOR: a power of two that divides the first element's address. TENSORS: that of each. */
  int32_t alignment;
  int64_t length; /* STRING: bytes, less the final NUL. INTS, FLOATS, TENSORS: elements. */
  union {
    const OpforgeTensor* tensor;
    int64_t integer; /* INT, and BOOL as 0 or 1. */
    double real;
    const char* text; /* UTF-8. */
    const int64_t* integers;
    OpforgeDType dtype;
    const double* reals;
    const OpforgeTensor* tensors; /* An array. They have one dtype and one device. */
  } as;
} OpforgeValue;

typedef void (*OpforgeLoopBody)(int64_t begin, int64_t end, void* closure);

typedef struct OpforgeContext {
  uint32_t size;
  int32_t threads;      /* How many threads parallel_for may use; at least 1. */
  OpforgeDevice device; /* The host has made it current. */
  void* stream;         /* launch only. NULL is the device's default stream. */
  void* workspace;      /* launch only. Uninitialised device memory, aligned to 64 bytes. */
  uint64_t workspace_bytes;
  char* message; /* Room for a NUL-terminated reason or error. */
  uint64_t message_capacity;
  /* Covers [0, count) with calls of body, about grain items or more each, and waits for them. */
  void (*parallel_for)(const struct OpforgeContext* context, int64_t count, int64_t grain,
                       OpforgeLoopBody body, void* closure);
  void* host; /* The host's own. */
} OpforgeContext;

/* The host zeroes this and sets size; plan fills in the rest. */
typedef struct OpforgePlan {
  uint32_t size;
  /* With COPY: 0, or 1 + the index of a tensor whose order of axes the copies are to have. */
  uint32_t copy_like;
  uint64_t workspace_bytes;
  uint64_t copy_mask; /* With COPY: bit i asks to plan again with a dense copy of value i. */
  void* state;        /* With OK: handed to each launch, then once to release. */
} OpforgePlan;

enum { OPFORGE_STRIDED = 1 /* Takes any strides. Otherwise every tensor arrives contiguous. */ };

/* A host refuses a kernel that sets one of these flags and is not understood. It ignores others. */
#define OPFORGE_BINDING_FLAGS 0xFFFFFFFF00000000u

typedef struct OpforgeKernel {
  uint32_t abi_version; /* First in every version, so that any host can read it. */
  uint32_t size;
  uint64_t flags;
  const char* signature; /* The contract that it was compiled against. */
  /* Optional. Sees shapes, strides, dtypes, alignment and scalars, but no data. */
  int32_t (*plan)(const OpforgeContext* context, const OpforgeValue* values, OpforgePlan* plan);
  /* Neither allocates nor waits. Several threads may launch one state at once. */
  int32_t (*launch)(const OpforgeContext* context, const OpforgeValue* values, void* state);
  /* Optional. Called once for each state that is not NULL, on any thread. */
  void (*release)(void* state);
} OpforgeKernel;

OPFORGE_EXPORT const OpforgeKernel* opforge_kernel(void);

#ifdef __cplusplus
}
#endif

#endif
