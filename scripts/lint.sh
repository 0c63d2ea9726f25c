#!/usr/bin/env bash
# Formatters and linters, on all code. It needs Debian 12, for its clang 22, and micromamba.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

need_packages clang-format-22 clang-tidy-22 shellcheck
need_tools buf
need_python requirements-dev.txt
build vecreduce_proto

files() { git ls-files --cached --others --exclude-standard -- "$@"; }

tidy() {
  if [[ $1 == *.cu ]]; then # clang rejects the flags that nvcc was given
    local cuda
    cuda=$(dirname "$(dirname "$(readlink -f "$(command -v nvcc)")")")
    clang-tidy-22 --quiet "$1" -- -x cuda --cuda-host-only --cuda-path="$cuda" -std=c++20 -I "$PWD" \
      --cuda-gpu-arch=sm_80 -isystem "$cuda/include/cccl" -Wno-unknown-cuda-version \
      -DVECREDUCE_WITH_CUDA
  else
    clang-tidy-22 --quiet -p build --extra-arg=-Wno-unknown-warning-option "$1"
  fi
}
export -f tidy

files '*.cc' '*.h' '*.cu' '*.cuh' | xargs clang-format-22 --dry-run --Werror
buf lint proto
buf format --diff --exit-code proto
files '*.sh' run .ci/run | xargs shellcheck
ruff format --check
ruff check
mypy
scripts/deploy-lint.sh

sources=$(files '*.cc' '*.cu')
if ! have nvcc; then
  echo "No nvcc: clang-tidy skips the sources that need the CUDA Toolkit."
  sources=$(grep -vE '\.cu$|/cuda_|^bench/' <<<"$sources")
fi
xargs -P "$(nproc)" -n 1 bash -c 'tidy "$@"' _ <<<"$sources"
