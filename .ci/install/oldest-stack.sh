#!/usr/bin/env bash
# Python 3.10 and torch 2.9, as KunlunXin ships them, in .tools/oldest-stack. .ci/oldest-stack uses it.
set -euo pipefail
cd "$(dirname "$0")/../.."
prefix=$(realpath -m .tools/oldest-stack)

stack=(python=3.10 'pytorch=2.9.*=cpu*' pip)
own=$("${VENV:-.venv}/bin/python" -c '
from opforge import toml
with open("pyproject.toml", "rb") as file:
    print(*toml.load(file)["project"]["dependencies"], sep="\n")')
wheels=$(printf '%s\n' "$own" transformers==5.17.0 accelerate peft hypothesis ninja pytest pytest-{timeout,xdist})

if [ "$(cat "$prefix/stack" 2>/dev/null)" != "${stack[*]}" ]; then
  if ! command -v micromamba >/dev/null; then
    echo "error: Python 3.10 and torch 2.9 are installed by micromamba, which is not on PATH" >&2
    exit 1
  fi
  rm -rf "$prefix"
  micromamba create -q -y --no-pyc -p "$prefix" --override-channels -c conda-forge "${stack[@]}"
  echo "${stack[*]}" >"$prefix/stack"
fi
[ "$(cat "$prefix/wheels" 2>/dev/null)" != "$wheels" ] || exit 0
"$prefix/bin/python" -m pip install -q --no-compile --root-user-action ignore -r <(echo "$wheels")
echo "$wheels" >"$prefix/wheels"
