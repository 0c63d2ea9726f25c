#!/usr/bin/env bash
# The slow checks of the wheel, the image and of deploy/, against real programs on loopback.
# Arguments go to pytest: `-k proxy` runs one part.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"
cd "$root"

need_daemons haproxy postgresql prometheus
need_packages buildah debootstrap openssl
need_tools docker-compose etcd kubernetes-client kubernetes-helm kubernetes-server
need_python requirements-dev.txt
build vecreduce-server vecreduce-load
use_built_server

pytest -v -o faulthandler_timeout=0 tests/deploy "$@" # building the image takes long
