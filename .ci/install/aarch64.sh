#!/usr/bin/env bash
# A cross compiler and an emulator, to run the CPU kernels' NEON paths on any machine.
set -euo pipefail
"$(dirname "$0")/apt" g++-aarch64-linux-gnu qemu-user
