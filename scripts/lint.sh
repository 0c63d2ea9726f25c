#!/usr/bin/env bash
# Formatters and linters, on all code. It needs Debian 12, for its clang 22, and micromamba.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

need_linters

files '*.cc' '*.h' '*.cu' '*.cuh' | xargs clang-format-22 --dry-run --Werror
scripts/check-includes.sh
buf lint proto
buf format --diff --exit-code proto
files '*.sh' run .ci/run | xargs shellcheck -x
ruff format --check
ruff check
mypy
scripts/deploy-lint.sh
scripts/tidy.sh
