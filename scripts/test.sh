#!/usr/bin/env bash
# Builds everything, and runs the C++ and Python tests on the CPU backend.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

need_libraries
need_test_tools
build all
use_built_server

ctest --test-dir "$build" --output-on-failure
cd "$root"
pytest "$@"
