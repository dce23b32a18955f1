#pragma once

#include <aclnn/acl_meta.h>

extern "C" {
// out = self + alpha * other
ACL_FUNC_VISIBILITY aclnnStatus aclnnAddGetWorkspaceSize(const aclTensor* self,
                                                         const aclTensor* other,
                                                         const aclScalar* alpha, aclTensor* out,
                                                         uint64_t*, aclOpExecutor**);
ACL_FUNC_VISIBILITY aclnnStatus aclnnAdd(void*, uint64_t, aclOpExecutor*, aclrtStream);
}
