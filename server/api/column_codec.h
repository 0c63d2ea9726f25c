// Column messages into columns on the host, and back.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/table/values.h"
#include "vecreduce/v1/table.pb.h"

namespace vecreduce::api {

// With the type that the message states or its values suggest. One that has no value is
// provisional, and is text if nothing tells. NaN among numbers counts as missing. Messages call a
// row by its id if `ids` has one for it, and otherwise by its position.
absl::StatusOr<table::Values> DecodeColumn(const v1::Column& column, const std::string& name,
                                           const table::Values* ids = nullptr);

// The same for ids, which are text or integers, and never missing.
absl::StatusOr<table::Values> DecodeIds(const v1::Column& column);

// Values gathered from the device go through table::ValuesOf first.
void EncodeColumn(const table::Values& values, bool raw, v1::Column& column);

}  // namespace vecreduce::api
