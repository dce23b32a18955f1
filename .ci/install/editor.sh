#!/usr/bin/env bash
# clangd and gdb. Older releases of clangd cannot read the headers of CUDA 13.
set -euo pipefail
bash "$(dirname "$0")/apt" clangd-22 gdb
