#!/usr/bin/env bash
# NCCL and cuBLAS from NVIDIA's wheels, in a folder that tests put on PYTHONPATH.
set -euo pipefail
cd "$(dirname "$0")/../.."

wheels=(nvidia-cublas==13.1.2.11 nvidia-nccl-cu13==2.28.9)
target=.tools/nvidia
[ "$(cat $target/installed 2>/dev/null)" != "${wheels[*]}" ] || exit 0

python=.venv/bin/python
[ -x $python ] || python=python3
rm -rf $target
$python -m pip install -q --no-deps --no-compile --only-binary :all: --target $target "${wheels[@]}"
echo "${wheels[*]}" >$target/installed
