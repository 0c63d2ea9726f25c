#!/usr/bin/env bash
# Builds the server of the wheel and the image. It needs only micromamba, and leaves
# build/release/server: a folder that runs from anywhere, on any recent x86-64 Linux.
#
# CUDA=OFF leaves the GPU out, and CUDA_ARCHITECTURES chooses the cards.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/../scripts/setup.sh"
cd "$root"

# T4, A100, A10 (whose code an L4 runs too), H100, B200 and RTX Blackwell, with PTX for later cards.
cards=${CUDA_ARCHITECTURES:-75-real;80-real;86-real;90a-real;100-real;120}
cuda=${CUDA:-ON}
work=$root/build/release
tools=$work/toolchain

lists=(release/toolchain.txt)
[[ $cuda == OFF ]] || lists+=(release/cuda.txt)
if ! cat "${lists[@]}" | cmp -s - "$tools/installed.txt"; then
  have micromamba || die "micromamba is needed, to install the compilers from conda-forge"
  rm -rf "$work"
  micromamba create -q -y -p "$tools" --override-channels -c conda-forge "${lists[@]/#/--file=}"
  cat "${lists[@]}" >"$tools/installed.txt"
fi

PATH=$tools/bin:$PATH
unset CUDAFLAGS CUDAHOSTCXX LD_LIBRARY_PATH
# With these, builds in different folders, such as the wheel's and the image's, share C++ objects.
export CCACHE_BASEDIR=$root CCACHE_DEPEND=1 CCACHE_COMPILERCHECK='%compiler% --version'
cmake -S . -B "$work/objects" -G Ninja --log-level=NOTICE -Wno-author -Wno-unused-cli \
  -DVECREDUCE_CUDA="$cuda" -DVECREDUCE_TESTS=OFF -DVECREDUCE_TOOLS=OFF -DCMAKE_BUILD_TYPE=Release \
  -DCMAKE_PREFIX_PATH="$tools" -DCMAKE_IGNORE_PREFIX_PATH='/;/usr;/usr/local' \
  -DCMAKE_C_COMPILER="$tools/bin/gcc" -DCMAKE_CXX_COMPILER="$tools/bin/g++" \
  -DCMAKE_CUDA_COMPILER="$tools/bin/nvcc" -DCMAKE_{CXX,CUDA}_COMPILER_LAUNCHER=ccache \
  -DCMAKE_CUDA_ARCHITECTURES="$cards" -DCMAKE_{C,CXX}_FLAGS= \
  -DCMAKE_CUDA_FLAGS='-Xfatbin=-compress-all --compress-mode=size' \
  -DCMAKE_EXE_LINKER_FLAGS="-L$tools/lib -Wl,-rpath-link,$tools/lib,--as-needed,-z,relro,-z,now"
ninja -C "$work/objects" -j "$jobs" vecreduce-server
python release/bundle.py "$work/objects/bin/vecreduce-server" "$tools" "$work/server"
