#!/usr/bin/env bash
# Regenerates the package's messages after a change to proto/.
#
# Use protoc 3.21, as in Debian 12 and Ubuntu 24.04. Its code loads on every protobuf from 4.21 on,
# while that of a recent protoc refuses any runtime older than itself.
set -euo pipefail
cd "$(dirname "$0")"
protoc -I ../../proto --python_out=src --pyi_out=src ../../proto/vecreduce/v1/*.proto
