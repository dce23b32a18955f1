"""Reference data for the fixes. Each key is a pattern that must match at the start of a name."""

import re

VENDOR_FOLDERS = r"(?i:third[-_]?party|3rd[-_]?party|extern(?:als?)?|submodules|vendor|deps)"

HEADER_PROVIDERS = {
    r"Python\.h|pyconfig\.h": "this Python's development package (python3-dev, python3-devel)",
    r"cudnn": "cuDNN's development files (libcudnn9-dev-cuda-N, or nvidia-cudnn-cuN from pip)",
    r"nccl": "NCCL's development files (libnccl-dev, or nvidia-nccl-cuN from pip)",
    r"cu(?:blas|sparse|solver|rand|fft|file|pti)|nvrtc|nvToolsExt|nvtx|nvml": (
        "that CUDA library's development package, or the whole toolkit"
    ),
    r"(?:thrust|cub|nv|cuda)/": "CUDA's CCCL headers (cuda-cccl; CUDA 13 has them in include/cccl)",
    r"cuda|crt/|device_launch|vector_types|driver_types": "the CUDA toolkit (cuda-cudart-dev)",
    r"hip|roc|rccl|miopen|hsa/": "that ROCm library's -dev package",
    r"acl|hccl|kernel_operator|register/|tiling/": "the CANN toolkit",
    r"(?:torch|ATen|c10)/": "torch (torch.utils.cpp_extension.include_paths() lists its folders)",
    r"pybind11/": "pybind11",
    r"numpy/": "numpy (numpy.get_include() gives its folder)",
    r"mpi\.h": "an MPI development package (libopenmpi-dev)",
    r"omp\.h": "the compiler's OpenMP package (libomp-dev)",
    r"numa": "libnuma-dev",
    r"libaio": "libaio-dev",
    r"infiniband/": "libibverbs-dev",
    r"crypt\.h": "libcrypt-dev (libxcrypt in conda)",
    r"zlib\.h": "zlib1g-dev",
    r"Eigen/": "libeigen3-dev",
    r"boost/": "libboost-dev",
    r"E?GL/": "libgl-dev and libegl-dev",
    r"(?:stdio|stdlib|assert|features|limits)\.h|bits/|sys/": "the C library's headers (libc6-dev)",
    r"": "a package that is missing, or another release of one that is installed",
}

LIBRARY_PROVIDERS = {
    r"cuda$|nvidia-ml": "the driver's library, or use the toolkit's stub in lib64/stubs",
    r"cudnn": "cuDNN's development files",
    r"nccl": "NCCL's development files",
    r"cu[a-z]|nv[A-Za-z]": "the CUDA toolkit's development files (in conda: lib, not lib64)",
    r"amdhip|hip|roc|rccl": "that ROCm library's -dev package",
    r"ascend|hccl|opapi|nnopbase": "the CANN toolkit",
    r"torch|c10": "a torch build that has it (CPU builds lack the CUDA libraries)",
    r"python": "this Python's development files",
    r"stdc\+\+": "libstdc++-N-dev for the gcc that the compiler selects",
    r"aio$": "libaio-dev",
    r"": "its development files",
}

PACKAGE_HINTS = {
    r"Torch$": "torch.utils.cmake_prefix_path gives torch's prefix.",
    r"pybind11$": "python -m pybind11 --cmakedir gives its folder.",
    r"(?i)cudnn": "Many projects read CUDNN_PATH, and need an unversioned libcudnn.so.",
    r"(?i)hip|roc|rccl|miopen|amd": "ROCm's prefix is usually /opt/rocm.",
}

SYMBOL_LIBRARIES = {
    r"__cuda(?:Register(?!Linked)|Unregister|P\w+CallConf)": "-lcudart",
    r"cuda(?:Malloc|Free|Memcpy|Memset)$": "-lcudart",
    r"cuda(?:LaunchKernel|GetLastError|GetErrorString|[GS]etDevice(?:Count)?|DeviceSynchronize)$": (
        "-lcudart"
    ),
    r"cu(?:Init|GetError\w+|Ctx[GS]etCurrent|DeviceGet|DriverGetVersion|LaunchKernel)$": "-lcuda",
    r"cublas(?:Create|Destroy|[SD]gemm)_v2$": "-lcublas",
    r"__hip(?:Register|Unregister|P\w+CallConf)|hip(?:Malloc|Free|Memcpy)$": "-lamdhip64",
    r"__asan_": "-fsanitize=address",
    r"__ubsan_": "-fsanitize=undefined",
    r"__tsan_": "-fsanitize=thread",
    r"__gcov_": "--coverage",
    r"pthread_": "-pthread",
    r"dl(?:open|sym|close|error|addr)\b": "-ldl",
    r"shm_(?:open|unlink)|clock_gettime": "-lrt",
    r"omp_|GOMP_|__kmpc_": "-fopenmp",
    r"cblas_|[sdcz]gemm_$": "-lopenblas",
    r"__gxx_personality|operator (?:new|delete)|std::ios_base::Init|std::cout": "-lstdc++",
    r"std::(?:experimental::)?filesystem": "-lstdc++fs",
}

THIRD_PARTY_SYMBOLS = {
    r"google::protobuf": "protobuf",
    r"google::|gflags::|fL[BIS]::": "glog or gflags",
    r"absl::": "Abseil",
    r"boost::": "Boost",
    r"cv::": "OpenCV",
    r"fmt::|spdlog::": "fmt or spdlog",
    r"YAML::": "yaml-cpp",
    r"tbb::": "TBB",
    r"MPI(?:_|::)|ompi_": "MPI",
    r"ibv_|mlx5dv_|rdma_": "rdma-core",
    r"uc[pst]_": "UCX",
    r"numa_": "libnuma",
    r"LAPACKE_|[sdcz](?:ge|sy|po|tr)[a-z]{2,3}_$": "BLAS or LAPACK",
    r"e?gl[A-Z]": "OpenGL",
    r"av(?:codec|format|filter)?_|sw[sr]_": "FFmpeg",
    r"SSL_|EVP_|OPENSSL_": "OpenSSL",
    r"curl_": "libcurl",
    r"H5": "HDF5",
    r"gsl_": "GSL",
    r"ldap_": "OpenLDAP",
    r"ffi_": "libffi",
    r"ZSTD_|LZ4_|(?:de|in)flate": "a compression library",
    r"__atomic_": "libatomic",
    r"atexit$": "the C library",
    r"_?Py[A-Z_]": "Python",
}

SDK_PREFIXES = {
    r"p?nccl|NCCL_": "NCCL",
    r"cudnn|CUDNN_": "cuDNN",
    r"_*nvJitLink": "nvJitLink",
    r"nvshmem": "NVSHMEM",
    r"nvinfer1|nvonnxparser|createInfer": "TensorRT",
    r"thrust\b|cub\b|cuda(?:::|$)|texture$": "CUDA",
    r"cublas|CUBLAS": "cuBLAS",
    r"cu(?:da|pti|sparse|solver|fft|rand|File)?[A-Z]|CU[A-Za-z]|nv(?:rtc|ml|tx|vm|jpeg)": "CUDA",
    r"cutlass\b": "CUTLASS",
    r"IBV_|MLX5DV_": "rdma-core",
    r"PFN_cu|cutensor|cudss|npp[is]|NVTX_|CUFFT_|CUSPARSE_|CUSOLVER_|CURAND_": "CUDA",
    r"__nv_|__cuda|__hm": "CUDA",
    r"hip[A-Za-z]|HIP|__hip_|__AMDGCN|roc[a-z]|hsa_|amd_?(?:comgr|smi)|rsmi_|miopen|ck::": "ROCm",
    r"__builtin_amdgcn": "ROCm",
    r"ck_tile": "Composable Kernel",
    r"acl[A-Za-z]|ACL_|[Hh]ccl|HCCL_|rt[A-Z]": "CANN",
    r"(?:ge|gert|ErrorManager|atb|Mki|AsdOps|op|AscendC|platform_ascendc)::|AscendC$": "CANN",
    r"xpu_|baidu::xpu|xdnn|bkcl_|xblas": "the XPU runtime",
    r"dnnl_|dnnl::": "oneDNN",
    r"iJIT_|mkl_": "MKL",
    r"sycl\b|ur[A-Z]|ze[A-Z]|ccl::": "oneAPI",
    r"mu(?:sa|dnn|blas)|mccl": "MUSA",
}

_SM = r"(?:sm_?|compute_?)?"
FIRST_CUDA_FOR_ARCH = {
    _SM + r"11\.?0": "13.0",
    _SM + r"(?:10\.?3|12\.?1|1\d\df)": "12.9",
    _SM + r"(?:10\.?[01]|12\.?0)": "12.8",
    _SM + r"9\.?0a": "12.0",
    _SM + r"(?:8\.?9|9\.?0)": "11.8",
    _SM + r"8\.?7": "11.4",
    _SM + r"8\.?6": "11.1",
    _SM + r"8\.?0": "11.0",
    _SM + r"7\.?5": "10.0",
    r"native": "11.6",
}
CUDA_THAT_DROPPED_ARCH = {
    _SM + r"2[01]$": "9.0",
    _SM + r"3[02]$": "11.0",
    _SM + r"3[57]$": "12.0",
    _SM + r"(?:[56]\d|7[02]|101a?)$": "13.0",
}
ARCH_FOR_INSTRUCTION = {
    r".*(?:wgmma)": "sm_90a",
    r".*tcgen05": "sm_100a and its family",
}

TORCH_REPLACEMENTS = {
    r"AT_CHECK": "TORCH_CHECK",
    r"THCudaCheck": "C10_CUDA_CHECK",
    r"THCCeilDiv": "at::ceil_div",
    r"THCuda(?:Malloc|Free)": "c10::cuda::CUDACachingAllocator::raw_alloc and raw_delete",
    r"THCState_getCurrentStream": "at::cuda::getCurrentCUDAStream()",
    r"THC/THCAtomics": "ATen/cuda/Atomic.cuh",
    r"THC?/": "ATen/ATen.h and ATen/cuda/CUDAContext.h",
    r"torch\.utils\.ffi": "torch.utils.cpp_extension",
    r"": "its ATen or c10 equivalent",
}

FIRST_GCC_FOR_GLIBCXX = {
    r"GLIBCXX_3\.4\.21|CXXABI_1\.3\.9$": "5",
    r"GLIBCXX_3\.4\.22": "6",
    r"GLIBCXX_3\.4\.2[34]|CXXABI_1\.3\.11": "7",
    r"GLIBCXX_3\.4\.25": "8",
    r"GLIBCXX_3\.4\.2[678]|CXXABI_1\.3\.12": "9.3",
    r"GLIBCXX_3\.4\.29|CXXABI_1\.3\.13": "11",
    r"GLIBCXX_3\.4\.30": "12",
    r"GLIBCXX_3\.4\.3[12]|CXXABI_1\.3\.14": "13.2",
    r"GLIBCXX_3\.4\.33|CXXABI_1\.3\.15": "14",
}

_STRING = re.compile(r"basic_string<char, std::char_traits<char>, std::allocator<char> ?> ?")


def shorten(symbol: str) -> str:
    """A declaration as people write it, cut to fit a summary."""
    text = _STRING.sub("string ", symbol.strip()).replace("string )", "string)").replace(" ,", ",")
    return text if len(text) <= 200 else text[:197] + "..."


def bare_name(symbol: str) -> str:
    """The qualified name alone: `int ns::f<int>(char) const` gives `ns::f`."""
    if nested := re.match(r"_ZN[KRO]*(\d+)(\w+)", symbol):  # Cut off, so not demangled.
        return nested[2][: int(nested[1])] + "::"
    for _ in range(10):
        symbol = re.sub(r"<[^<>]*>", "", symbol)
    words = symbol.partition("(")[0].partition("::operator")[0].split()
    return words[-1] if words else ""
