#!/usr/bin/env bash
# Installs the C++ client, builds a user's program against it outside the checkout, and runs that
# against a real server.
#
#   tests/package/run.sh BUILD_DIR [CMAKE_ARGUMENT...]
#
# With VECREDUCE_CLIENT_ONLY=1 the installed client is built afresh with -DVECREDUCE_SERVER=OFF.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
build=$(cd "$1" && pwd)
shift
scratch=$(mktemp -d)
server=
trap '[ -z "$server" ] || kill "$server"; wait; rm -rf "$scratch"' EXIT

if [ -n "${VECREDUCE_CLIENT_ONLY:-}" ]; then
  cmake -S "$here/../.." -B "$scratch/client" -G Ninja -DVECREDUCE_SERVER=OFF \
    -DVECREDUCE_TOOLS=OFF "$@"
  cmake --build "$scratch/client"
  cmake --install "$scratch/client" --prefix "$scratch/installed"
else
  cmake --install "$build" --prefix "$scratch/installed" --component client
fi
mv "$scratch/installed" "$scratch/moved" # the package must not depend on where it was put

mkdir "$scratch/user"
cp "$here/CMakeLists.txt" "$here/search.cc" "$scratch/user"
cmake -S "$scratch/user" -B "$scratch/user/build" -G Ninja -Dvecreduce_ROOT="$scratch/moved" "$@"
cmake --build "$scratch/user/build"

"$build/bin/vecreduce-server" --backend=cpu --in_memory --listen=127.0.0.1:0 --metrics_listen= \
  2>"$scratch/log" &
server=$!
for _ in $(seq 300); do
  sleep 0.1
  address=$(sed -n 's/.*ready: listen=\([^ ]*\).*/\1/p' "$scratch/log")
  [ -z "$address" ] || break
done
[ -n "$address" ] || { cat "$scratch/log" >&2; exit 1; }

"$scratch/user/build/search" "$address" | diff - <(printf 'row 2: 1\nrow 1: 0.8\n')
echo "the installed package works"
