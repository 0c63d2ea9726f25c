#!/usr/bin/env bash
# Runs the built test programs on the GPU, then the kernels' tests under compute-sanitizer.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

[[ -x $bin/gpu_fault_test ]] || die "the GPU tests are not built: run ./run test where nvcc is"
nvidia-smi -L || die "there is no GPU to check"
have compute-sanitizer || die "compute-sanitizer, of the CUDA Toolkit, is missing"
export VECREDUCE_TEST_BACKEND=cuda

logs=$root/build/gpu-check
rm -rf "$logs"
mkdir -p "$logs"
declare -A running

start() {
  timeout 280 "${@:2}" >"$logs/$1.log" 2>&1 &
  running[$1]=$!
}

# The sanitizers slow a kernel a hundredfold, so they leave out the large and the repeated cases.
# Poisoned pools would hide from initcheck what it looks for.
sanitize() {
  start "$1" env VECREDUCE_TEST_POISON=0 compute-sanitizer --tool "$1" --error-exitcode 1 \
    "$bin/conformance_test" --gtest_filter='-*Slow*:*Large*:*Client*:*Batching*:*Shuffled*'
}

start conformance "$bin/conformance_test" --gtest_filter='-*Slow*'
start unit "$bin/unit_test" --gtest_filter='-*Slow*'
start faults "$bin/gpu_fault_test"
for tool in memcheck racecheck initcheck; do sanitize "$tool"; done

failed=0
for name in "${!running[@]}"; do
  if wait "${running[$name]}"; then
    echo "$name: $(grep -F '[  PASSED  ]' "$logs/$name.log") $(grep -F '[  SKIPPED ]' "$logs/$name.log" | tail -n 1)"
  else
    tail -n 30 "$logs/$name.log"
    echo "$name: FAILED; see $logs/$name.log"
    failed=1
  fi
done
exit "$failed"
