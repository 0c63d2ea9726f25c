// The values that a condition names, as the integer keys that a filter compares.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/numeric/int128.h"
#include "absl/status/statusor.h"
#include "server/table/filter.h"
#include "vecreduce/v1/table.pb.h"

namespace vecreduce::api {

// Where a value lies among the keys of a column: they are equal only if the column can hold it.
struct Place {
  absl::int128 floor;
  absl::int128 ceiling;
};

struct KeyRange {
  absl::int128 low;
  absl::int128 high;
};

// The keys that a column's values can have, but for NaN.
KeyRange KeyRangeOf(const table::Column& column);

// In all that follows, `comparison` is the field that errors name, such as "gte".
absl::StatusOr<Place> PlaceOf(const v1::Value& value, const table::Column& column,
                              const char* comparison);

// Adds the value's key, unless no row can have it.
absl::Status AddKey(const v1::Value& value, const table::Column& column, const char* comparison,
                    std::vector<uint64_t>& keys);

// The keys of those values in the list that a row can have.
absl::StatusOr<std::vector<uint64_t>> KeysOf(const v1::Column& list, const table::Column& column,
                                             const char* comparison);

// The error for a value of a kind that the column does not hold.
absl::Status Mismatch(const table::Column& column, const char* comparison, const v1::Value& value);

}  // namespace vecreduce::api
