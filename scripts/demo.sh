#!/usr/bin/env bash
# Runs the demo against a server of its own, on free ports.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

log=$(mktemp)
"$bin/vecreduce-server" --in_memory --listen=127.0.0.1:0 --metrics_listen=127.0.0.1:0 2>"$log" &
server=$!
trap 'kill "$server" 2>/dev/null; wait; rm -f "$log"' EXIT

until [[ $(<"$log") =~ ready:\ listen=([^ ]+)\ metrics_listen=([^[:space:]]+) ]]; do
  kill -0 "$server" 2>/dev/null || die "the server did not start: $(<"$log")"
  sleep 0.1
done
"$bin/vecreduce-demo" --server="${BASH_REMATCH[1]}" --metrics="${BASH_REMATCH[2]}" "$@"
