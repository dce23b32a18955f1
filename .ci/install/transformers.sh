#!/usr/bin/env bash
# The oldest transformers that opforge supports, in a folder that .ci/run puts on PYTHONPATH.
set -euo pipefail
cd "$(dirname "$0")/../.."

wheels=(transformers==5.17.0 'huggingface-hub>=1.5,<2')
client='httpx>=0.23,<1'  # Both need it, and the newer ones do not.
target=.tools/oldest-transformers
[ "$(cat $target/installed 2>/dev/null)" != "${wheels[*]} $client" ] || exit 0

rm -rf $target
install=("${VENV:-.venv}/bin/python" -m pip install -q --no-compile --target $target)
"${install[@]}" --no-deps "${wheels[@]}"
"${install[@]}" "$client"
echo "${wheels[*]} $client" >$target/installed
