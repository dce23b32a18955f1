#!/usr/bin/env bash
# uv, auditwheel, and a wheelhouse of what opforge needs, so that tests can install it with no index.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${VENV:-.venv}/bin/python
tools=.tools/packaging

wanted=$("$python" -c '
from opforge import toml
with open("pyproject.toml", "rb") as file:
    project = toml.load(file)
print("build", "pip", *project["project"]["dependencies"], *project["build-system"]["requires"], sep="\n")')
[ "$wanted" != "$(cat "$tools/installed" 2>/dev/null)" ] || exit 0

[ -x "$tools/venv/bin/python" ] || "$python" -m venv --without-pip "$tools/venv"
"$python" -m pip --python "$tools/venv/bin/python" install -q --no-compile uv auditwheel
"$python" -m pip download -q --only-binary :all: -d "$tools/house" -r <(echo "$wanted")
echo "$wanted" >"$tools/installed"
