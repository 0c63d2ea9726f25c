#!/usr/bin/env bash
# Builds the Dockerfile as localhost/vecreduce, with buildah, and with no engine or registry: the
# base images are made from this system's release and its micromamba. It needs root.
# Usage: build-image.sh STORE [buildah's build options]
set -euo pipefail
mkdir -p "$1"
store=$(realpath "$1")
shift
cd "$(dirname "$0")/../.."

builder() { buildah --root "$store/root" --runroot "$store/run" --storage-driver vfs "$@"; }

# Makes an image that holds one file or folder: NAME SOURCE DESTINATION.
import() {
  local container
  container=$(builder from scratch)
  builder add -q "$container" "$2" "$3"
  builder commit -q --rm "$container" "localhost/$1" >/dev/null
}

if ! builder inspect --type image localhost/base &>/dev/null; then
  release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
  # shellcheck disable=SC2016  # apt expands it
  mirror=$(apt-get indextargets --format '$(REPO_URI)' "Codename: $release" "Component: main")
  rm -rf "$store/rootfs"
  debootstrap --variant=minbase "$release" "$store/rootfs" "${mirror%%$'\n'*}" >/dev/null
  # The build reaches its packages the way this system does, so it trusts the same authorities.
  cp -r /usr/local/share/ca-certificates "$store/rootfs/usr/local/share/"
  import micromamba "$(realpath "$(command -v micromamba)")" /bin/micromamba
  import base "$store/rootfs" /
  rm -rf "$store/rootfs"
fi

# The build shares ./run wheel's cache of compiled objects.
cache=${CCACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/ccache}
mkdir -p "$cache"
builder build --volume "$cache:/root/.cache/ccache" \
  --isolation chroot --pull-never --format docker -t localhost/vecreduce \
  --build-arg BUILD_IMAGE=localhost/base --build-arg RUNTIME_IMAGE=localhost/base \
  --build-arg MICROMAMBA_IMAGE=localhost/micromamba "$@" .
builder rmi --prune >/dev/null
