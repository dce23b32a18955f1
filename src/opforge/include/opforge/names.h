// The names that op.h makes global.
#pragma once

#include <opforge/kernel.h>

using opforge::bfloat16;
using opforge::Context;
using opforge::float8_e4m3fn;
using opforge::float8_e5m2;
using opforge::Input;
using opforge::Ints;
using opforge::ok;
using opforge::Optional;
using opforge::Output;
using opforge::Plan;
using opforge::Status;
using opforge::Text;

// The global `half` goes to whoever asks first: a vendor's half header, or this one.
// OPFORGE_VENDOR_HALF always leaves it to the vendor.
#if !defined(OPFORGE_VENDOR_HALF) && (!defined(__CUDA_FP16_H__) || defined(CUDA_NO_HALF)) && \
    (!defined(HIP_INCLUDE_HIP_AMD_DETAIL_HIP_FP16_H) || defined(HIP_NO_HALF))
using opforge::half;

// These switches stop the vendor's header from declaring `half`, and `half2` along with it. That
// comes back as a macro, since a typedef would clash with a kernel's own type of that name.
#if defined(__HIP__) && !defined(HIP_NO_HALF)
#define HIP_NO_HALF
#define half2 __half2
#elif defined(__NVCC__) && !defined(CUDA_NO_HALF)
#define CUDA_NO_HALF
#define half2 __half2
#endif
#endif
