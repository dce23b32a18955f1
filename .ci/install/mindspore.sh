#!/usr/bin/env bash
# Real MindSpore for the slow tests, under .tools/:
#   wheels/            the wheels as published
#   mindspore-2.10.0/  a virtual environment: that version, opforge's dependencies and pytest, but no torch
#   mindspore-2.9.0/   that version unpacked, for use through PYTHONPATH
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
venv=.tools/mindspore-2.10.0

mkdir -p .tools/wheels
exec 9>.tools/mindspore.lock
flock 9
.ci/install/apt unzip

fetch() {
  compgen -G ".tools/wheels/mindspore-$1-*.whl" >/dev/null && return
  rm -rf ".tools/wheels/partial-$1"
  "$venv/bin/pip" download -q --no-deps --only-binary :all: -d ".tools/wheels/partial-$1" "mindspore==$1"
  mv ".tools/wheels/partial-$1"/*.whl .tools/wheels/
  rmdir ".tools/wheels/partial-$1"
}

# The GPU and Ascend plugins are two thirds of a wheel, and no test can run them.
unpack() {
  [ -e "$2/.mindspore-unpacked" ] && return
  unzip -q -o .tools/wheels/mindspore-"$1"-*.whl -d "$2" \
    -x 'mindspore/lib/plugin/*gpu*' 'mindspore/lib/plugin/*ascend*'
  touch "$2/.mindspore-unpacked"
}

[ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
(fetch 2.9.0 && unpack 2.9.0 .tools/mindspore-2.9.0) &
older=$!
fetch 2.10.0
site=$("$venv/bin/python" -c "import sysconfig; print(sysconfig.get_path('purelib'))")
unpack 2.10.0 "$site"

# MindSpore declares that it takes NumPy 2, but is compiled against NumPy 1.
"$venv/bin/python" - >"$venv/requirements.txt" <<'PYTHON'
import importlib.metadata, tomllib
with open("pyproject.toml", "rb") as file:
    own = tomllib.load(file)["project"]["dependencies"]
print("numpy<2", "pytest", *own, *importlib.metadata.requires("mindspore"), sep="\n")
PYTHON
"$venv/bin/pip" install -q --no-compile --disable-pip-version-check -r "$venv/requirements.txt"
wait "$older"
