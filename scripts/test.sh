#!/usr/bin/env bash
# Builds everything, and runs the C++ and Python tests on the CPU backend.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

# A test whose tool is missing says that it was skipped. With CI=true, it fails.
optional() {
  ("$@") || echo "run: the tests that need this will be skipped" >&2
}

mapfile -t go <"$root/examples/go/packages.txt"
mapfile -t java <"$root/examples/java/packages.txt"
need_libraries
optional need_packages git openssl
optional need_packages "${go[@]}"
optional need_packages "${java[@]}"
have grpcurl || optional need_tools grpcurl
need_python "$root/requirements-dev.txt"
build all

ctest --test-dir "$root/build" --output-on-failure
cd "$root"
pytest "$@"
