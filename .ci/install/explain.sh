#!/usr/bin/env bash
# The slow tests of `opforge explain` make clang, lld and the HIP toolchain fail.
set -euo pipefail
exec "$(dirname "$0")/hip.sh"
