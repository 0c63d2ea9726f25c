#!/usr/bin/env bash
# Leaves in dist/ one wheel, with the Python client and the server for any recent x86-64 Linux.
set -euo pipefail
cd "$(dirname "$0")/.."

release/build-server.sh
rm -f dist/vecreduce-*.whl
build/release/toolchain/bin/python -I -m pip wheel -q --no-deps --no-build-isolation \
  --config-settings=server=build/release/server --wheel-dir=dist .
wheel=$(echo dist/vecreduce-*.whl)
bytes=$(stat -c %s "$wheel")
echo "$wheel: $((bytes / 1000000)) MB"
if ((bytes >= 100000000)); then
  echo "run: PyPI takes no file of 100 MB" >&2
  exit 1
fi
