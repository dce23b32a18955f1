// The part of XLA's foreign function interface that the handler uses, so that building opforge
// needs no JAX. A test holds every offset and number to jaxlib's own header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace xla_ffi {

constexpr int major_version = 0, minor_version = 3;
constexpr int metadata_extension = 1;
constexpr int invalid_argument = 3, internal_error = 13;

struct Error;
struct Execution;

struct Extension {
  size_t size;
  int type;
  Extension* next;
};

// How nearly every struct starts.
struct Head {
  size_t size;
  Extension* extension;
};

struct Version {
  Head head;
  int major, minor;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};

struct MetadataExtension {
  Extension base;
  Metadata* metadata;
};

struct Buffer {
  Head head;
  int dtype;
  void* data;
  int64_t rank;
  const int64_t* shape;
};

struct Buffers {
  Head head;
  int64_t count;
  const int* types;
  const Buffer* const* items;
};

struct Text {
  const char* data;
  size_t length;
};

struct Scalar {
  int dtype;
  const void* value;
};

// Sorted by name.
struct Attributes {
  Head head;
  int64_t count;
  const int* types;
  const Text* const* names;
  const void* const* items;
};

struct NewError {
  Head head;
  const char* message;
  int code;
};

struct ErrorMessage {
  Head head;
  Error* error;
  const char* message;
  int code;  // From version 0.4.
};

struct DropError {
  Head head;
  Error* error;
};

template <typename Answer>
struct Question {
  Head head;
  Execution* execution;
  Answer answer;
};

struct Allocate {
  Head head;
  Execution* execution;
  size_t bytes, alignment;
  void* data;
};

struct Free {
  Head head;
  Execution* execution;
  size_t bytes;
  void* data;
};

struct Api {
  Head head;
  Version version;
  void* internal;
  Error* (*new_error)(NewError*);
  void (*error_message)(ErrorMessage*);
  void (*drop_error)(DropError*);
  void* registration;
  Error* (*stream)(Question<void*>*);
  void* types_and_state[4];
  Error* (*allocate)(Allocate*);
  Error* (*free)(Free*);
  void* threads_futures_and_runs[6];
  Error* (*device_index)(Question<int32_t>*);
};

struct Frame {
  Head head;
  const Api* api;
  Execution* execution;
  int stage;
  Buffers inputs, results;
  Attributes attributes;
};

// One of the structs above, with its head filled in.
template <typename Struct, typename... Fields>
Struct make(Fields... fields) {
  return {{sizeof(Struct), nullptr}, fields...};
}

}  // namespace xla_ffi
