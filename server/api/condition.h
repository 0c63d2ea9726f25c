// Conditions into filters.
#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/table/filter.h"
#include "vecreduce/v1/table.pb.h"

namespace vecreduce::api {

// Past any of these, a condition is refused with RESOURCE_EXHAUSTED before it has cost anything.
inline constexpr int kMaxConditionDepth = 32;
inline constexpr int kMaxConditions = 1024;       // in all, nested or not
inline constexpr int kMaxListedValues = 100'000;  // of all `is_in` and `not_in` together
inline constexpr int kMaxTextRanges = 16;         // each takes a pass over a column's texts
// Each takes a pass over a column's lists. Those of one `any` or `none` share theirs.
inline constexpr int kMaxContains = 64;

// Checks `where` against the table. One that is empty keeps every live row.
// Long lists and ranges of text take long, so unless `may_block` they give WouldBlock().
absl::StatusOr<table::Filter> DecodeCondition(const v1::Condition& where, table::Pin table,
                                              bool may_block = true);

bool IsEmpty(const v1::Condition& where);

// The column `name`, which the request has in `field`. If there is none, the error lists the
// others.
absl::StatusOr<const table::Column*> FindColumn(const table::Snapshot& table,
                                                absl::string_view name, absl::string_view field);

}  // namespace vecreduce::api
