// Compiles only if each field that the handler uses is where XLA's own header has it.
#include "xla.h"
#include "xla/ffi/api/c_api.h"

using namespace xla_ffi;

#define SAME(Ours, ours, Theirs, theirs)                                      \
  static_assert(offsetof(Ours, ours) == offsetof(XLA_FFI_##Theirs, theirs) && \
                sizeof(Ours::ours) == sizeof(XLA_FFI_##Theirs::theirs))

static_assert(major_version == XLA_FFI_API_MAJOR && minor_version == XLA_FFI_API_MINOR);
static_assert(metadata_extension == XLA_FFI_Extension_Metadata);
static_assert(invalid_argument == XLA_FFI_Error_Code_INVALID_ARGUMENT);
static_assert(internal_error == XLA_FFI_Error_Code_INTERNAL);

SAME(Extension, size, Extension_Base, struct_size);
SAME(Extension, type, Extension_Base, type);
SAME(Extension, next, Extension_Base, next);
SAME(Head, size, Buffer, struct_size);
SAME(Head, extension, Buffer, extension_start);
SAME(Version, major, Api_Version, major_version);
SAME(Version, minor, Api_Version, minor_version);
SAME(Metadata, version, Metadata, api_version);
SAME(Metadata, traits, Metadata, traits);
SAME(MetadataExtension, base, Metadata_Extension, extension_base);
SAME(MetadataExtension, metadata, Metadata_Extension, metadata);
SAME(Buffer, data, Buffer, data);
SAME(Buffer, rank, Buffer, rank);
SAME(Buffer, shape, Buffer, dims);
SAME(Buffers, count, Args, size);
SAME(Buffers, items, Args, args);
SAME(Buffers, count, Rets, size);
SAME(Buffers, items, Rets, rets);
SAME(Text, data, ByteSpan, ptr);
SAME(Text, length, ByteSpan, len);
SAME(Scalar, value, Scalar, value);
SAME(Attributes, count, Attrs, size);
SAME(Attributes, items, Attrs, attrs);
SAME(NewError, message, Error_Create_Args, message);
SAME(NewError, code, Error_Create_Args, errc);
SAME(ErrorMessage, error, Error_GetMessage_Args, error);
SAME(ErrorMessage, message, Error_GetMessage_Args, message);
SAME(DropError, error, Error_Destroy_Args, error);
SAME(Question<void*>, execution, Stream_Get_Args, ctx);
SAME(Question<void*>, answer, Stream_Get_Args, stream);
SAME(Question<int32_t>, execution, DeviceOrdinal_Get_Args, ctx);
SAME(Question<int32_t>, answer, DeviceOrdinal_Get_Args, device_ordinal);
SAME(Allocate, execution, DeviceMemory_Allocate_Args, ctx);
SAME(Allocate, bytes, DeviceMemory_Allocate_Args, size);
SAME(Allocate, alignment, DeviceMemory_Allocate_Args, alignment);
SAME(Allocate, data, DeviceMemory_Allocate_Args, data);
SAME(Free, execution, DeviceMemory_Free_Args, ctx);
SAME(Free, bytes, DeviceMemory_Free_Args, size);
SAME(Free, data, DeviceMemory_Free_Args, data);
SAME(Api, new_error, Api, XLA_FFI_Error_Create);
SAME(Api, error_message, Api, XLA_FFI_Error_GetMessage);
SAME(Api, drop_error, Api, XLA_FFI_Error_Destroy);
SAME(Api, stream, Api, XLA_FFI_Stream_Get);
SAME(Api, allocate, Api, XLA_FFI_DeviceMemory_Allocate);
SAME(Api, free, Api, XLA_FFI_DeviceMemory_Free);
SAME(Api, device_index, Api, XLA_FFI_DeviceOrdinal_Get);
SAME(Frame, api, CallFrame, api);
SAME(Frame, execution, CallFrame, ctx);
SAME(Frame, inputs, CallFrame, args);
SAME(Frame, results, CallFrame, rets);
SAME(Frame, attributes, CallFrame, attrs);
