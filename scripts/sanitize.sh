#!/usr/bin/env bash
# Runs the fuzzers and tests under Clang's sanitizers, on the CPU backend.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"
cd "$root"

case $* in
  '') full=false ;;
  --full) full=true ;;
  *) die "usage: ./run sanitize [--full]" ;;
esac

need_libraries
need_clang
export VECREDUCE_TEST_BACKEND=cpu UBSAN_OPTIONS=${UBSAN_OPTIONS:-print_stacktrace=1}

# Usage: build_with FOLDER SANITIZER BUILD_TYPE TARGET...
build_with() {
  [[ -f $1/build.ninja ]] || CXX=clang++-22 configure_in "$1" -DVECREDUCE_SANITIZER="$2" \
    -DCMAKE_BUILD_TYPE="$3" -DVECREDUCE_CUDA=OFF
  ninja -C "$1" -j "$jobs" "${@:4}" >&2
}

# Optimizing pays only for the long runs.
address=(build-address address Check)
if $full; then address=(build-address-full address Release); fi

build_with "${address[@]}" request_fuzzer npy_fuzzer
ctest --test-dir "${address[0]}" --output-on-failure --no-tests=error -j "$jobs" -R _fuzzer

build_with build-thread thread Check threads_test
# The test named here copies so much that it would take a quarter of the time.
build-thread/bin/threads_test --gtest_brief=1 \
  --gtest_filter='-*_SLOW*:StoreTest.ALargeAppendMovesInPieces'

if $full; then
  build_with "${address[@]}" unit_test conformance_test process_test
  build-address-full/bin/unit_test --gtest_brief=1 --gtest_filter='-*_SLOW*'
  build-address-full/bin/conformance_test --gtest_brief=1 --gtest_filter='-*_SLOW*'
  build-address-full/bin/process_test --gtest_filter='Churn.*'
fi
