#!/usr/bin/env bash
# Runs the built test programs and the server's Python tests on the GPU, then every kernel under
# compute-sanitizer.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

[[ -x $bin/gpu_fault_test ]] || die "the GPU tests are not built: run ./run test where nvcc is"
nvidia-smi -L || die "there is no GPU to check"
have compute-sanitizer || die "compute-sanitizer, of the CUDA Toolkit, is missing"
python3 -c 'import pytest' || die "pytest is missing: ./run test installs it"
export VECREDUCE_TEST_BACKEND=cuda
use_built_server

# racecheck slows a kernel a hundredfold, so these reach each kernel with few, small calls.
small_conformance=(
  ArgMaxTest.LargeKOfFewVectors
  ArgMaxTest.{RaggedAndEmptyVectors,RisingFallingAndEqualVectors,ShapesFollowTheAxisAndK}
  ClusterTest.{RepliesWithALinkageMatrix,ResidentAndTransposedInputsGiveTheSameBits}
  Each/{Normalize,Reduce}DTypeTest.Ragged/FLOAT{16,64}
  Each/VectorBitsTest.{Normalize,Reduce}WhereverTheVectorLies/FLOAT32
  AggregatesTest.{KnownAnswers,OrderStatisticsOfUnequalGroups}
  ExactSumTest.{IntegerSumsInATableAreTrueOrRefused,KnownAnswers}
  ReduceByKeyTest.{KeysOfAnyRange,SortedAndEqualKeys}
  ScoreFeaturesTest.{ErrorsTakeTheWeightsDType,WideSamplesOfBytes,WeighsMissesAndFalseAlarms}
  PrunedSearchTest.UnusualRowsAndQueries
  SearchTest.{CandidatesCountOnce,KnownResults,ThresholdsAreInclusiveAndInDoublePrecision}
  SearchTest.ResidentCandidatesThatAreNoRowsAreRefusedAndStoreNothing
  SimilarityTest.{Candidates,KnownScores,MixedRequestsMakeOneLaunch}
  TensorServiceTest.RowsOfAnySizeAreOverwrittenAndTaken
  TensorViewTest.{ShapeAndOrderReadTheStoredElementsAnew,TakeMayBeResidentNestedOrEmpty}
)
small_unit=(PairwiseTest.FewPairsOfLongVectors SketchTest.{EveryDType,ZerosInfinitiesAndNans})
filter() { IFS=: && echo "--gtest_filter=$*"; }

logs=$root/build/gpu-check
rm -rf "$logs"
mkdir -p "$logs"

check() {
  local log=$logs/$1.log start=$SECONDS
  if ! timeout 280 "${@:2}" >"$log" 2>&1; then
    tail -n 30 "$log"
    echo "$1: FAILED; see $log"
    return 1
  fi
  local totals='^\[ +(PASSED|SKIPPED) +\] [0-9]|SUMMARY|^[0-9]+ passed'
  echo "$1 ($((SECONDS - start)) s): $(grep -E "$totals" "$log" | xargs)"
}

# Poisoned pools would hide from initcheck what it looks for.
sanitize() {
  local under=(env VECREDUCE_TEST_POISON=0 compute-sanitizer --tool "$1" --error-exitcode 1)
  check "$1" "${under[@]}" "$bin/conformance_test" "$(filter "${small_conformance[@]}")" &&
    check "$1-sketch" "${under[@]}" "$bin/unit_test" "$(filter "${small_unit[@]}")"
}

# Processes take turns on a card, so only those that mostly wait for the host run side by side.
running=()
failed=0
finish() {
  for pid in "${running[@]}"; do wait "$pid" || failed=1; done
  running=()
}

for shard in 0 1; do
  GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX=$shard \
    check "conformance-$shard" "$bin/conformance_test" '--gtest_filter=-*_SLOW*' &
  running+=($!)
done
# The tests under Simd/ call the CPU's kernels directly, whatever the backend.
check unit "$bin/unit_test" '--gtest_filter=-*_SLOW*:Simd/*' &
running+=($!)
finish

check process "$bin/process_test" '--gtest_filter=-*_SLOW*' || failed=1
check server python3 -m pytest -q tests/server || failed=1
check faults "$bin/gpu_fault_test" || failed=1
for tool in memcheck racecheck initcheck; do
  sanitize "$tool" &
  running+=($!)
done
finish
exit "$failed"
