#pragma once

#include <aclnn/acl_meta.h>

extern "C" {
// An invented operator with a parameter of every kind. It sums the tensors, and the others go
// into the text that stand_in_report() gives.
ACL_FUNC_VISIBILITY aclnnStatus aclnnMixGetWorkspaceSize(
    const aclTensor* absent, const aclTensor* optional, const aclTensorList* terms,
    const aclScalar* scalar, const aclScalarList* scalars, const aclIntArray* ints,
    const aclFloatArray* floats, const aclBoolArray* bools, char* text, aclDataType dtype,
    int8_t number, aclTensor* out, uint64_t*, aclOpExecutor**);
ACL_FUNC_VISIBILITY aclnnStatus aclnnMix(void*, uint64_t, aclOpExecutor*, aclrtStream);
}
