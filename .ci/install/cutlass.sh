#!/usr/bin/env bash
# CUTLASS's headers from NVIDIA's wheel, in a folder that tests put on PYTHONPATH.
set -euo pipefail
cd "$(dirname "$0")/../.."

wheel=nvidia-cutlass==4.2.0.0
target=.tools/cutlass
[ "$(cat $target/installed 2>/dev/null)" != $wheel ] || exit 0

rm -rf $target
"${VENV:-.venv}/bin/python" -m pip install -q --no-deps --no-compile --only-binary :all: --target $target $wheel
echo $wheel >$target/installed
