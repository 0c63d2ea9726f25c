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
need_packages clang-22 libclang-rt-22-dev llvm-22 # the last puts names in stack traces
export VECREDUCE_TEST_BACKEND=cpu UBSAN_OPTIONS=${UBSAN_OPTIONS:-print_stacktrace=1}

# Builds targets into build-address or build-thread.
build_with() {
  [[ -f build-$1/build.ninja ]] ||
    CXX=clang++-22 configure_in "build-$1" -DVECREDUCE_SANITIZER="$1" -DVECREDUCE_CUDA=OFF
  ninja -C "build-$1" -j "$jobs" "${@:2}" >&2
}

build_with address request_fuzzer npy_fuzzer
ctest --test-dir build-address --output-on-failure --no-tests=error -j "$jobs" -R _fuzzer

build_with thread threads_test
# The test named here copies so much that it would take a quarter of the time.
build-thread/bin/threads_test --gtest_brief=1 \
  --gtest_filter='-*_SLOW*:StoreTest.ALargeAppendMovesInPieces'

if $full; then
  build_with address unit_test conformance_test process_test
  build-address/bin/unit_test --gtest_brief=1 --gtest_filter='-*_SLOW*'
  build-address/bin/conformance_test --gtest_brief=1 --gtest_filter='-*_SLOW*'
  build-address/bin/process_test --gtest_filter='Churn.*'
fi
