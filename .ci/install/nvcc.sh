#!/usr/bin/env bash
# nvcc from NVIDIA's wheels, unless the machine has one. opforge finds it in the environment.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${VENV:-.venv}/bin/python

find='from opforge import platforms; platforms.get("cuda").toolchain()'
! "$python" -c "$find" 2>/dev/null || exit 0
"$python" -m pip install -q --only-binary :all: 'cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*'
"$python" -c "$find"
