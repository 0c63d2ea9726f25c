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
merge=false
if (($# == 0)); then
  mapfile -t sources < <(files '*.cu' '*.cc')
  merge=true
fi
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

# Sources of one unit are checked together, so that their headers are gone through once.
unit_for() {
  case $1 in
    server/* | tests/conformance/* | tests/process/* | tests/support/* | tests/unit/*)
      if $merge; then echo "${1%/*} $(header_for "$1")"; else echo "$1"; fi
      ;;
    *) echo "$1" ;;
  esac
}

# Prints a line of clang-tidy's arguments for the sources of a unit.
arguments_for() {
  local header other extra=()
  header=$(header_for "$1")
  [[ -z $header ]] || extra=(-include-pch "$precompiled/$header.pch")
  for other in "${@:2}"; do extra+=(-include "$root/$other"); done
  [[ $1 != *.cu ]] || extra=(-x cuda --cuda-host-only --cuda-path="$cuda" --cuda-gpu-arch=sm_80
    -isystem "$cuda/include/cccl" -include scripts/tidy_cuda.h -Wno-unknown-cuda-version)
  echo "${1@Q} -- ${flags[*]@Q} ${extra[*]@Q} -fno-caret-diagnostics"
}

precompiled=$(mktemp -d)
trap 'rm -rf "$precompiled"' EXIT
for source in "${sources[@]}"; do header_for "$source"; done | sort -u |
  xargs -P "$jobs" -I{} clang++-22 "${flags[@]}" -fpch-instantiate-templates \
    -x c++-header cmake/precompiled/{}.h -o "$precompiled/{}.pch"
declare -A units
for source in "${sources[@]}"; do units[$(unit_for "$source")]+=" $source"; done
for unit in "${units[@]}"; do
  read -ra members <<<"$unit"
  arguments_for "${members[@]}"
done | xargs -r -P "$jobs" -L 1 clang-tidy-22 --quiet
