#!/usr/bin/env bash
# Huawei's Triton and its compiler, in a folder that tests put on PYTHONPATH.
set -euo pipefail
cd "$(dirname "$0")/../.."

wheels=(triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11)
target=.tools/triton-ascend
[ "$(cat $target/installed 2>/dev/null)" != "${wheels[*]}" ] || exit 0

rm -rf $target
"${VENV:-.venv}/bin/python" -m pip install -q --no-compile --no-deps --target $target "${wheels[@]}"
rm $target/ascendnpuir/bin/{*-a5,bishengir-opt}  # 400 MB that a 910B's compile does not use.
echo "${wheels[*]}" >$target/installed
