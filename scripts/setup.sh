# shellcheck shell=bash
# Installing and building, for ./run and the scripts beside this one.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=${VECREDUCE_BUILD:-$root/build}
bin=$build/bin
venv=$root/build/venv
conda=$root/build/conda
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
PATH=$venv/bin:$conda/bin:$PATH:/usr/local/cuda/bin:/usr/sbin

# What the server alone is built with. release/toolchain.txt has conda-forge's equivalents.
server_packages=(g++ cmake ninja-build pkg-config libgrpc++-dev libprotobuf-dev
  protobuf-compiler-grpc libabsl-dev prometheus-cpp-dev libhwy-dev libspdlog-dev libsqlite3-dev
  libssl-dev zlib1g-dev libpq-dev libmicrohttpd-dev libgnutls28-dev)

die() {
  echo "run: $*" >&2
  exit 1
}

have() { command -v "$1" >/dev/null; }

# Lists the project's files that match the patterns, committed or not.
files() { git ls-files --cached --others --exclude-standard -- "$@"; }

missing_packages() {
  local package
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      echo "$package"
  done
}

# Installs those of the named Debian packages that are missing.
need_packages() {
  local missing sudo=()
  have apt-get || die "this system has no apt. Install its equivalents of: $*." \
    "Then build with: cmake -B build -G Ninja && cmake --build build"
  mapfile -t missing < <(missing_packages "$@")
  ((${#missing[@]} > 0)) || return 0
  if ((EUID != 0)); then
    have sudo || die "ask an administrator to run: apt-get install ${missing[*]}"
    sudo=(sudo)
  fi
  echo "run: installing ${missing[*]}" >&2
  # After an interrupted install, apt refuses to go on until dpkg has finished that one.
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive dpkg --configure -a >/dev/null 2>&1 || true
  "${sudo[@]}" apt-get update -qq >&2
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null ||
    die "apt could not install: ${missing[*]}. Debian 12 and Ubuntu 24.04 are supported."
}

# Installs servers that tests start for themselves. Debian would also run each as a service.
need_daemons() {
  local name sudo=()
  ((EUID == 0)) || sudo=(sudo)
  for name in "$@"; do
    if have "$name" || [[ -z $(missing_packages "$name") ]]; then continue; fi
    need_packages "$name"
    [[ ! -d /run/systemd/system ]] || "${sudo[@]}" systemctl disable --quiet --now "$name"
  done
}

# Installs the named conda-forge packages into build/conda. Fails if there is no micromamba.
need_tools() {
  local package missing=() verb=create
  for package in "$@"; do
    compgen -G "$conda/conda-meta/${package%%=*}-[0-9]*.json" >/dev/null || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  if ! have micromamba; then
    echo "run: micromamba is needed to install ${missing[*]} from conda-forge" >&2
    return 1
  fi
  if [[ -f $conda/conda-meta/history ]]; then verb=install; else rm -rf "$conda"; fi
  micromamba "$verb" -q -y -p "$conda" --override-channels -c conda-forge "${missing[@]}" >&2
}

# Makes build/venv, with the packages of a requirements file.
need_python() {
  need_packages python3-venv
  [[ -x $venv/bin/pip ]] || python3 -m venv --clear "$venv"
  "$venv/bin/pip" install -q --disable-pip-version-check -r "$1"
}

need_libraries() {
  need_packages "${server_packages[@]}" libcurl4-openssl-dev nlohmann-json3-dev libgtest-dev \
    libgmock-dev
}

# A test whose tool is missing says that it was skipped. With CI=true, it fails.
optional() {
  ("$@") || echo "run: the tests that need this will be skipped" >&2
}

need_test_tools() {
  local go java
  mapfile -t go <"$root/examples/go/packages.txt"
  mapfile -t java <"$root/examples/java/packages.txt"
  optional need_packages git openssl
  optional need_packages "${go[@]}"
  optional need_packages "${java[@]}"
  optional need_daemons postgresql
  have grpcurl || optional need_tools grpcurl
  need_python "$root/requirements-dev.txt"
}

need_linters() {
  need_packages git clang-format-22 shellcheck
  need_daemons haproxy postgresql prometheus
  need_tools actionlint buf docker-compose kubernetes-helm
  need_python "$root/requirements-dev.txt"
}

need_clang() {
  need_packages git clang-22 clang-tidy-22 libclang-rt-22-dev llvm-22 # for names in stack traces
}

# Configures a build folder, with more options. --fresh forgets what an interrupted attempt found.
configure_in() {
  local extra
  read -ra extra <<<"${CMAKE_ARGS:-}"
  cmake --fresh -S "$root" -B "$1" -G Ninja --log-level=NOTICE -DVECREDUCE_PRECOMPILE=ON \
    "${extra[@]}" "${@:2}" >&2
}

# Points the Python tests at the programs of this build.
use_built_server() { export VECREDUCE_SERVER=${VECREDUCE_SERVER:-$bin/vecreduce-server}; }

# Builds the named targets, or everything.
build() {
  if [[ ! -f $build/build.ninja ]]; then
    need_libraries
    configure_in "$build"
  elif have nvidia-smi && ! grep -q '^CMAKE_CUDA_COMPILER:' "$build/CMakeCache.txt"; then
    # There is a GPU that this build does not use. What stood in the way may have been mended.
    cmake --log-level=NOTICE "$build" >&2
  fi
  flock "$build" ninja -C "$build" -j "$jobs" "$@" >&2
}
