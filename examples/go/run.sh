#!/usr/bin/env bash
# Generates Go from the .proto files and runs main.go, on the Debian packages in packages.txt.
#
#   examples/go/run.sh [HOST:PORT]
set -euo pipefail
cd "$(dirname "$0")"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

mkdir "$work/src"
protoc -I ../../proto --go_out="$work/src" --go-grpc_out="$work/src" ../../proto/vecreduce/v1/*.proto
GO111MODULE=off GOPATH=$work:/usr/share/gocode go run main.go "$@"
