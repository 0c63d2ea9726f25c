#!/usr/bin/env bash
# Runs clang-tidy on the named C++ and CUDA sources, or on all of them.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"
cd "$root"

need_clang
build vecreduce_proto

# The build's own flags name GCC's precompiled headers and nvcc's options, and Clang reads neither.
flags=(-std=c++20 -I "$root" -I "$root/client/cpp" -isystem "$build/proto"
  -isystem "$(pkg-config --variable=includedir libpq)"
  -DSPDLOG_COMPILED_LIB -DSPDLOG_FMT_EXTERNAL '-DVECREDUCE_VERSION=""'
  -DVECREDUCE_OLDEST_CARD=75 '-DVECREDUCE_WHY_NO_CUDA=""')
sources=("$@")
(($# > 0)) || mapfile -t sources < <(files '*.cu' '*.cc')
if have nvcc; then
  cuda=$(dirname "$(dirname "$(readlink -f "$(command -v nvcc)")")")
  flags+=(-isystem "$cuda/include" -DVECREDUCE_WITH_CUDA -DVECREDUCE_FAULTING_KERNEL)
else
  echo "No nvcc: clang-tidy skips the sources that need the CUDA Toolkit."
  mapfile -t sources < <(printf '%s\n' "${sources[@]}" |
    grep -vE '\.cu$|/cuda_|^bench/(kernels|search)/|^tests/gpu_fault/')
fi

# Which of cmake/precompiled suits a source. Without them, half the time goes to libraries' headers.
header_for() {
  case $1 in
    *.cu | kernels/*) ;;
    tests/unit/* | tests/gpu_fault/*) echo gtest ;;
    tests/*) echo gtest_protobuf ;;
    client/* | tools/* | server/grpc/* | server/shard/links.cc | server/program/server.cc | bench/serving/*) echo grpc ;;
    server/api/* | server/service/* | server/shard/* | server/ops/*/decode.cc | server/program/* | examples/* | bench/keys/*) echo protobuf ;;
    *) echo base ;;
  esac
}

# Prints a line of clang-tidy's arguments.
arguments_for() {
  local header extra=()
  header=$(header_for "$1")
  [[ -z $header ]] || extra=(-include-pch "$precompiled/$header.pch")
  [[ $1 != *.cu ]] || extra=(-x cuda --cuda-host-only --cuda-path="$cuda" --cuda-gpu-arch=sm_80
    -isystem "$cuda/include/cccl" -include scripts/tidy_cuda.h -Wno-unknown-cuda-version)
  echo "${1@Q} -- ${flags[*]@Q} ${extra[*]@Q} -fno-caret-diagnostics"
}

precompiled=$(mktemp -d)
trap 'rm -rf "$precompiled"' EXIT
for source in "${sources[@]}"; do header_for "$source"; done | sort -u |
  xargs -P "$jobs" -I{} clang++-22 "${flags[@]}" -fpch-instantiate-templates \
    -x c++-header cmake/precompiled/{}.h -o "$precompiled/{}.pch"
for source in "${sources[@]}"; do arguments_for "$source"; done |
  xargs -r -P "$jobs" -L 1 clang-tidy-22 --quiet
