#!/usr/bin/env bash
# Checks that includes between the project's folders go one way.
set -euo pipefail
cd "$(dirname "$0")/.."

# Each folder with what else it may include. Job and Batch are the engine's contract
# with plans.
contract='server/engine/(job|batch|limits)\.h|server/batch/task\.h'
rules=(
  'base/ base/'
  'kernels/ base/'
  'server/device/ base/|kernels/'
  'server/store/ base/|kernels/|server/device/'
  'server/table/ base/|kernels/|server/(device|store)/'
  'server/batch/ base/'
  'server/metrics/ base/|server/device/'
  'server/engine/ base/|kernels/|server/(batch|device|metrics|store|table)/'
  "server/plan/ base/|kernels/|server/(device|store|table)/|$contract"
  "server/api/ base/|kernels/|server/(device|plan|store|table)/|$contract"
  "server/ops/ base/|kernels/|server/(api|device|metrics|plan|store|table)/|$contract"
  'server/service/ base/|server/(api|batch|device|engine|metrics|store|table)/'
  'server/grpc/ base/|server/(api|batch|service)/'
  'server/http/ base/|server/(api|batch|service)/'
  'server/shard/ base/|kernels/|server/(api|batch|ops|plan|service|store|table)/'
  'server/program/ base/|server/(grpc|http|service|shard)/|server/engine/limits\.h|server/store/'
  'client/ base/'
  'tools/ base/|client/'
  'examples/ base/|client/|tools/'
)

includes() {
  grep -rnE --include='*.h' --include='*.cc' --include='*.cu' --include='*.cuh' \
    '^#include "(base|bench|client|examples|kernels|server|tests|tools)/' "$1" || true
}

failed=0
for rule in "${rules[@]}"; do
  folder=${rule%% *}
  if includes "$folder" | grep -vE "#include \"($folder|${rule#* })"; then
    echo "$folder may include only itself and ${rule#* }; see $0" >&2
    failed=1
  fi
done
for folder in server/*/; do
  [[ ${rules[*]} == *"$folder "* ]] || { echo "$folder has no rule in $0" >&2 && failed=1; }
done
exit "$failed"
