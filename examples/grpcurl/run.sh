#!/usr/bin/env bash
# Uploads three vectors, and finds the two closest to a query.
#
#   examples/grpcurl/run.sh [HOST:PORT]
set -euo pipefail
address=${1:-127.0.0.1:50051}
protos=$(dirname "$0")/../../proto

# The server also has reflection, so -import-path and -proto can be left out.
call() {
  grpcurl -plaintext -import-path "$protos" -proto vecreduce/v1/reduction.proto \
    -d "$2" "$address" "vecreduce.v1.$1"
}

call TensorService/Put '{
  "name": "example.docs",
  "rows": {"shape": [3, 2], "floats": [1, 0, 0, 1, 3, 4]},
  "ttl": "60s"
}' >/dev/null

call ReductionService/Similarity '{
  "queries": {"floats": [6, 8]},
  "corpus": {"name": "example.docs"},
  "top_k": 2
}'
