"""The many ways in which projects word one thing. A pattern writes {absent} for any of them."""

import re

_CANNOT = (
    r"(?:can ?not|can't|could ?not|couldn't|did(?: not|n't)|unable to|fail(?:ed|ure|s)(?: to)?)"
)
_FIND = r"(?:find(?:ing)?|locate|(?:auto-?)?detect)"
_IS = r"(?:(?:is|was|are|were|has been) )?"

PHRASES = {
    # After a name.
    "absent": (
        rf"'?:? {_IS}(?:not (?:found|installed|detected|present|located)|missing|unavailable"
        rf"|{_CANNOT} be (?:found|located|detected)|does(?: not|n't) exist|NOTFOUND)"
    ),
    "refused": rf"{_IS}(?:(?:not|no longer) (?:yet |currently )?supported|unsupported)",
    "wrong_release": (
        r"(?:too (?:old|new|low|high)|outdated|mismatch|(?:does|do) not match|incompatib"
        r"|not compatible|(?:must|should) be (?:at least|>=?|version|\d)|(?:older|lower) than)"
    ),
    "or_later": r"(?:\+|(?: or| and) (?:later|newer|higher|above|greater|up))",
    # Before a name.
    "cannot_find": rf"{_CANNOT} {_FIND} (?:(?:the|a|any|valid|working|compatible) )*'?",
    "cannot_load": rf"{_CANNOT} (?:find/)?(?:load|dlopen) (?:(?:the|a|any|some) )*'?",
    "needs": (
        r"(?:requires?|needs?(?: to work with)?|expect(?:s|ed)"
        r"|only (?:support(?:s|ed)?|available|works)(?: on| with| for)?)"
        r" (?:at least |a minimum of |an? )?"
    ),
    "built_for": r"(?:built|compiled|linked) (?:against|for|with|using)",
    # Names.
    "version": (
        r"(?:[ -]?(?:version|release))?[ :(']{0,3}(?:[<>=!]=? ?)?v?"
        r"(?:\d+(?:\.[\dx]+)+|[1-9]\d*\b(?!-bit))"
    ),
    "torch": r"\b(?:py|lib)?torch(?!\w|\.\w| (?:dtype|tensor|device|module)s?\b)",
    "framework_package": r"triton|torch(?:audio|vision|codec|ao|_npu)|jax(?:lib)?|warp|mindspore",
    "compiler": r"\b(?:gcc|g\+\+|clang|MSVC|Visual Studio|host compiler)(?: compiler)?",
    "tool": (
        r"(?:\b(?:C|C\+\+|host|Fortran|Rust) compiler|\b(?:gcc|g\+\+|cl\.exe|MSVC|ninja|cmake|icpx"
        r"|cargo|swig|nmake|pkg-config|patchelf|Metal Toolchain|(?<=linker ')[\w.-]+))"
    ),
    "cuda": r"\b(?:CUDA|nvcc)(?: toolkit| runtime| compiler)?",
    "sdk": (
        r"(?:NCCL|RCCL|cuDNN|cuBLAS(?:Lt)?|cuSPARSE(?:Lt)?|cuSOLVER|cuFFT|cuTENSOR|nvJitLink|NVSHMEM"
        r"|TensorRT|CUTLASS|CCCL|OptiX|ROCm|HIP|MIOpen|CANN|oneAPI)"
    ),
    "sdk_namespace": (
        r"(?:nvinfer1|nvonnxparser|thrust|cub|cuda(?!::std)|cutlass|AscendC|rocprim|hipcub|ck_tile"
        r"|sycl)\b"
    ),
    "gpu": (
        r"(?:\b(?:sm|compute)[_ ]?\d\d+[af]?\b|\bSM \(?\d+|\bgfx\d\w+|(?:compute|CUDA) ?capabilit"
        r"|\b(?:GPU|CUDA|SM|device|target|offload)[ _-]arch"
        r"|(?<!/)\b(?:Volta|Turing|Ampere|Hopper|Blackwell)\b(?![/_]|\.\w|-v\d))"
    ),
}


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """A phrase matches in either case."""
    return re.compile(re.sub(r"\{([a-z_]+)\}", lambda name: f"(?i:{PHRASES[name[1]]})", pattern))
