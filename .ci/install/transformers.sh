#!/usr/bin/env bash
# The oldest transformers that opforge supports, in a folder that .ci/run puts on PYTHONPATH.
set -euo pipefail
cd "$(dirname "$0")/../.."

wheels=(transformers==5.17.0 'huggingface-hub>=1.5,<2')
target=.tools/oldest-transformers
[ "$(cat $target/installed 2>/dev/null)" != "${wheels[*]}" ] || exit 0

rm -rf $target
"${VENV:-.venv}/bin/python" -m pip install -q --no-deps --no-compile --target $target "${wheels[@]}"
echo "${wheels[*]}" >$target/installed
