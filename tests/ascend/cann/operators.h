// The aclnn operators that the tests and the library call, with the parameters that CANN gives
// them. The tests make each of CANN's aclnnop headers an include of this one.
#pragma once

#include <aclnn/acl_meta.h>

#define OPERATOR(name, ...)                                                                 \
  extern "C" ACL_FUNC_VISIBILITY aclnnStatus name##GetWorkspaceSize(__VA_ARGS__, uint64_t*, \
                                                                    aclOpExecutor**);       \
  extern "C" ACL_FUNC_VISIBILITY aclnnStatus name(void*, uint64_t, aclOpExecutor*, aclrtStream)

OPERATOR(aclnnAdd, const aclTensor* self, const aclTensor* other, const aclScalar* alpha,
         aclTensor* out);
OPERATOR(aclnnInplaceAdd, const aclTensor* self, const aclTensor* other, const aclScalar* alpha);
OPERATOR(aclnnInplaceMul, aclTensor* self, const aclTensor* other);
OPERATOR(aclnnInplaceMuls, aclTensor* self, const aclScalar* other);
OPERATOR(aclnnSilu, const aclTensor* self, aclTensor* out);
OPERATOR(aclnnRelu, const aclTensor* self, const aclTensor* out);
OPERATOR(aclnnGeluV2, const aclTensor* x, int64_t approximate, aclTensor* y);
OPERATOR(aclnnSwiGlu, const aclTensor* x, int64_t dim, const aclTensor* out);
OPERATOR(aclnnRmsNorm, const aclTensor* x, const aclTensor* gamma, double epsilon,
         const aclTensor* y, const aclTensor* rstd);
OPERATOR(aclnnMm, const aclTensor* self, const aclTensor* mat2, aclTensor* out, int8_t cube_math);
OPERATOR(aclnnAddmm, const aclTensor* self, const aclTensor* mat1, const aclTensor* mat2,
         const aclScalar* beta, const aclScalar* alpha, aclTensor* out, int8_t cube_math);
OPERATOR(aclnnRotaryPositionEmbedding, const aclTensor* x, const aclTensor* cos,
         const aclTensor* sin, int64_t mode, aclTensor* out);
OPERATOR(aclnnRotaryPositionEmbeddingV2, const aclTensor* x, const aclTensor* cos,
         const aclTensor* sin, int64_t mode, const aclTensor* rotate, aclTensor* out);

// An invented operator with a parameter of every kind. It sums the tensors, and the others go into
// the text that stand_in_report() gives.
OPERATOR(aclnnMix, const aclTensor* absent, const aclTensor* optional, const aclTensorList* terms,
         const aclScalar* scalar, const aclScalarList* scalars, const aclIntArray* ints,
         const aclFloatArray* floats, const aclBoolArray* bools, char* text, aclDataType dtype,
         int8_t number, aclTensor* out);

#undef OPERATOR
