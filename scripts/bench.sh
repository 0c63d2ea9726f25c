#!/usr/bin/env bash
# Runs one set of built benchmarks beside its peers. Each checks its answers first.
set -euo pipefail

usage() {
  cat <<'END'
Usage: ./run bench SET [flags of the set's program]

  SET      What                                    python3 needs
  kernels  Normalize, ArgMax and sums on the GPU   torch
  keys     Top-k and ScoreFeatures                 torch, numpy
  shapes   Calls of random shapes                  torch, numpy, grpcio, protobuf
  cluster  Cluster                                 numpy, scipy, grpcio, protobuf
  serving  Calls through gRPC                      torch, numpy, grpcio, protobuf
  sharing  A quiet namespace beside a flood
  shards   Two CPU shards against one server       numpy, grpcio, protobuf, pytest
  store    Writes to resident tensors
  upserts  Writes to a table, and a restart        numpy, grpcio, protobuf
  replicas What --database costs, beside psql      numpy, grpcio, protobuf, pytest
  where    Searches of a table, with conditions    numpy, grpcio, protobuf
  cpu      The CPU backend                         numpy, threadpoolctl, grpcio, protobuf
  python   The Python client's overhead            numpy, grpcio, protobuf
  vectordbbench  Search beside pgvector            see docs/integrations.md

Results go to build/bench. bench/charts.py draws the charts of docs/performance.md.
END
}

set=${1:---help}
shift || true
bin=build/bin
out=build/bench/$set
mkdir -p build/bench

# Runs a program of ours, then its peer.
beside() {
  local peer
  read -ra peer <<<"$1"
  { "${@:2}" && python3 "${peer[@]}"; } | tee "$out.jsonl"
}

case $set in
  kernels) beside bench/kernels/torch_peer.py $bin/bench-segmented "$@" ;;
  keys) beside 'bench/keys/peers.py pytorch' $bin/bench-keys --backend=cuda "$@" ;;
  cluster | cpu | replicas | shards | vectordbbench)
    python3 "bench/$set/run.py" --json "$out.json" "$@"
    ;;
  shapes) python3 bench/shapes/main.py --json "$out.json" "$@" ;;
  serving) python3 bench/serving/run.py --output "$out.json" "$@" ;;
  sharing) python3 bench/serving/sharing.py "$@" | tee "$out.json" ;;
  store) $bin/bench-store "$@" | tee "$out.json" ;;
  where) python3 bench/tables/searches.py --json "$out.json" "$@" ;;
  upserts) python3 bench/tables/writes.py --json "$out.json" "$@" ;;
  python) python3 bench/python_client.py "$@" | tee "$out.json" ;;
  -h | --help) usage ;;
  *)
    usage >&2
    exit 2
    ;;
esac
