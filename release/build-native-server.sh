#!/usr/bin/env bash
# Builds the server with this system's libraries, for `pip install git+URL`. It installs nothing.
# Usage: build-native-server.sh FOLDER
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/../scripts/setup.sh"

objects=$root/build/pip/objects
# CMake decides, since a library need not come from apt. But it stops at the first that is missing.
if ! configure_in "$objects" -DVECREDUCE_TESTS=OFF -DVECREDUCE_TOOLS=OFF; then
  have dpkg-query || die "the server needs this system's equivalents of: ${server_packages[*]}"
  mapfile -t missing < <(missing_packages "${server_packages[@]}")
  ((${#missing[@]} == 0)) || die "the server needs more packages: apt-get install ${missing[*]}"
  exit 1
fi
ninja -C "$objects" -j "$jobs" vecreduce-server
install -D -t "$1/bin" "$objects/bin/vecreduce-server"
