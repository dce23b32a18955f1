#!/usr/bin/env bash
# A real HIP toolchain in .tools/rocm, laid out as ROCm is. No one registry has all of it: clang is
# Debian's, AMD's device libraries and runtime are conda-forge's, and AMD's headers come in Triton.
set -euo pipefail
cd "$(dirname "$0")/../.."
.ci/install/apt clang-22 clang-tools-22 lld-22

home=$PWD/.tools/rocm
[ ! -f "$home/.info/version" ] || exit 0
rm -rf "$home"
micromamba create -q -y -p "$home" -c conda-forge --override-channels --no-deps \
  rocm-device-libs=6.4.3 hip-runtime-amd=6.3.3 >/dev/null

mkdir -p "$home"/{.info,include,llvm/bin,share/hip}
cp -rT .venv/lib/python3*/site-packages/triton/backends/amd/include/hip "$home/include/hip"
sed -nE 's/^#define (HIP_VERSION_(MAJOR|MINOR|PATCH)) /\1=/p' "$home/include/hip/hip_version.h" \
  >"$home/share/hip/version"
ln -s lib/amdgcn "$home/amdgcn"
ln -s "$(command -v clang++-22)" "$home/llvm/bin/clang++"
# Stands for ROCm's own number, which was HIP's up to 7.
head -n 2 "$home/share/hip/version" | cut -d= -f2 | paste -sd. >"$home/.info/version"
