#!/usr/bin/env bash
# .tools/jax: a virtual environment with JAX for the CPU, opforge's dependencies and pytest, but no torch.
set -euo pipefail
cd "$(dirname "$0")/../.."
venv=.tools/jax

mkdir -p .tools
[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv --without-pip "$venv"
"$venv/bin/python" - >"$venv/requirements.txt" <<'PYTHON'
import tomllib
with open("pyproject.toml", "rb") as file:
    own = tomllib.load(file)["project"]["dependencies"]
print("jax==0.10.2", "pytest", *own, sep="\n")
PYTHON
.venv/bin/python -m pip --python "$venv/bin/python" install -q --no-compile \
  --disable-pip-version-check -r "$venv/requirements.txt"
