"""The fixes for opforge's own builds, where the settings of CMake and torch have no effect.

They are templates, like a rule's fix. A kind that is not here gets its summary and no fix.
"""

KERNEL_FIXES = {
    "compiler-not-found": "Install it and put its folder on PATH; CXX names the host compiler.",
    "compiler-oom": "Run fewer compilers (MAX_JOBS=1), or list fewer `archs` in build.toml.",
    "cxx-standard-too-low": "Add a later -std« (-std=c++{needed})» to `flags` in build.toml.",
    "cxx-stdlib-not-found": "Install libstdc++-N-dev for the newest gcc in /usr/lib/gcc.",
    "half-operator-ambiguity": "Convert the operands to float explicitly.",
    "host-compiler-too-new": "Set CXX to an older compiler, or install a newer CUDA toolkit.",
    "host-compiler-too-old": "Set CXX to a newer compiler.",
    "missing-header": (
        "«If {header} is installed, check the spelling and add its folder to `include` in "
        "build.toml. Otherwise it comes from {provider}.»"
    ),
    "missing-link-library": (
        "In build.toml, `libraries` names the libraries to link and `library-dirs` their folders."
        "« Add {link_flag} to `link-flags`: `flags` reaches only the compiler.»"
    ),
    "own-symbol-not-linked": (
        "In build.toml, add the file that defines it to `sources`, or its library to `libraries`. "
        "If it is there, check that the declaration and the definition agree."
    ),
    "submodule-missing": (
        "If it is a git submodule, run git submodule update --init --recursive. Its folder must be "
        "in `include` in build.toml."
    ),
    "toolkit-not-found": "opforge doctor shows which toolkit is in use, and what it lacks.",
    "unsupported-gpu-arch": "Change `archs` in build.toml, or --arch, or use another toolkit.",
}
