name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 90
    defaults:
      run: {shell: bash}
    steps:
      - name: Install what the next steps need
        run: apt-get update -qq && apt-get install -y -qq --no-install-recommends ca-certificates git
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
          post-cleanup: none
      # There is no GPU here, but with nvcc the kernels are compiled and linted.
      - name: Install nvcc
        run: |
          micromamba create -q -y -p /opt/cuda -c conda-forge -f release/cuda.txt
          echo /opt/cuda/bin >>"$GITHUB_PATH"
          # clang-tidy needs cuRAND's headers, and NVIDIA's own layout.
          micromamba install -q -y -p /opt/cuda -c conda-forge libcurand-dev cuda-version=13.0
          ln -s targets/x86_64-linux/include /opt/cuda/include
      - name: Run the checks
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          .ci/run
