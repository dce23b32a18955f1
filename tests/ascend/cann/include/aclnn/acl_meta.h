// The part of CANN's acl_meta.h that opforge uses.
#pragma once

#include <acl/acl.h>

using aclnnStatus = int32_t;
struct aclOpExecutor;
struct aclTensor;
struct aclTensorList;
struct aclScalar;
struct aclScalarList;
struct aclIntArray;
struct aclFloatArray;
struct aclBoolArray;

#pragma GCC visibility push(default)
extern "C" {
aclTensor* aclCreateTensor(const int64_t* shape, uint64_t axes, aclDataType, const int64_t* strides,
                           int64_t offset, aclFormat, const int64_t* storage_shape,
                           uint64_t storage_axes, void* data);
aclTensorList* aclCreateTensorList(const aclTensor* const*, uint64_t);
aclScalar* aclCreateScalar(void*, aclDataType);
aclScalarList* aclCreateScalarList(const aclScalar* const*, uint64_t);
aclIntArray* aclCreateIntArray(const int64_t*, uint64_t);
aclFloatArray* aclCreateFloatArray(const float*, uint64_t);
aclBoolArray* aclCreateBoolArray(const bool*, uint64_t);

aclnnStatus aclDestroyTensor(const aclTensor*);
aclnnStatus aclDestroyTensorList(const aclTensorList*);
aclnnStatus aclDestroyScalar(const aclScalar*);
aclnnStatus aclDestroyScalarList(const aclScalarList*);
aclnnStatus aclDestroyIntArray(const aclIntArray*);
aclnnStatus aclDestroyFloatArray(const aclFloatArray*);
aclnnStatus aclDestroyBoolArray(const aclBoolArray*);

aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor*);
}
#pragma GCC visibility pop
