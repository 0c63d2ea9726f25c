#!/usr/bin/env bash
# Generates Java from the .proto files and runs Search.java, on the Debian packages in packages.txt.
#
#   examples/java/run.sh [HOST:PORT]
set -euo pipefail
cd "$(dirname "$0")"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

classpath=$work$(printf ':/usr/share/java/%s.jar' protobuf guava perfmark-api \
  geronimo-annotation-1.3-spec grpc-{api,context,core,netty,protobuf,protobuf-lite,stub} \
  netty-{buffer,codec,codec-http,codec-http2,common,handler,handler-proxy,resolver,transport})

protoc -I ../../proto --java_out="$work" --grpc_out="$work" \
  --plugin=protoc-gen-grpc="$(command -v grpc_java_plugin)" ../../proto/vecreduce/v1/*.proto
javac -cp "$classpath" -d "$work" Search.java
java -cp "$classpath" Search "$@"
