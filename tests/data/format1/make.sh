#!/usr/bin/env bash
# Writes the data folder beside this script with the store of commit 4d66396, which had format 1.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
old=$(mktemp -d)
trap 'rm -rf "$old"' EXIT
git -C "$here/../../.." archive 4d66396 server kernels | tar -x -C "$old"
cd "$old"

cat >make.cc <<'END'
#include <numeric>

#include "server/store/chunks.cc"
#include "server/store/database.cc"
#include "server/store/sqlite.cc"

using namespace vecreduce;

// Only reading a folder calls it.
absl::Status store::CheckName(absl::string_view, absl::string_view) { std::abort(); }

void Check(const absl::Status& status) {
  if (!status.ok()) std::abort();
}

auto From(const void* bytes) {
  return [bytes](int64_t offset, int64_t) { return static_cast<const std::byte*>(bytes) + offset; };
}

int main(int, char** arguments) {
  const auto database = store::Database::Open(arguments[1]).value();
  std::string secret;
  while (secret.size() < 30'000) secret += "SECRET!!";
  std::vector<float> floats(6000);
  std::iota(floats.begin(), floats.end(), 0);
  std::vector<uint8_t> bytes(120);
  std::iota(bytes.begin(), bytes.end(), 1);

  for (int dtype = 1; dtype <= 8; ++dtype) {
    const std::string name = "dtype" + std::to_string(dtype);
    Check(database->Replace({name, static_cast<DType>(dtype), {3, 5}}, From(bytes.data())));
  }
  Check(database->Replace({"empty", DType::kFloat16, {0, 4, 2}}, From(nullptr)));
  Check(database->Replace({"replaced", DType::kUint8, {9000}}, From(secret.data())));
  Check(database->Replace({"deleted", DType::kUint8, {30'000}}, From(secret.data())));
  Check(database->Replace({"replaced", DType::kFloat32, {2, 2}}, From(floats.data())));

  std::vector<int64_t> rows(200);
  std::iota(rows.begin(), rows.end(), 0);
  Check(database->Replace({"docs", DType::kFloat32, {200, 20}}, From(secret.data())));
  Check(database->Append("docs", 300, From(floats.data() + 4000)));
  Check(database->Delete("deleted"));
  Check(database->Overwrite("docs", rows, From(floats.data())));
}
END

# shellcheck disable=SC2046 # a list of flags
g++ -std=c++20 -O0 -I. make.cc -o make \
  $(pkg-config --cflags --libs absl_statusor absl_strings spdlog sqlite3 zlib)
./make folder
cp folder/tensors.db folder/tensors.db-journal "$here"
