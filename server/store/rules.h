// Which changes are allowed, and what lifetime they leave a tensor with. Nothing here has effects.
#pragma once

#include "absl/status/statusor.h"
#include "server/store/catalog.h"

namespace vecreduce::store {

// What can be checked without looking at any tensor.
absl::Status CheckChange(const Change& change);

// For a known repeat whose receipt has gone since, as it does when the database is restored.
absl::Status ReceiptHasGone();

// The entry that `change` makes of `old`, still without its version. A change whose rows have not
// arrived yet is checked as far as it can be.
absl::StatusOr<Entry> Plan(const Change& change, const Entry& old, bool has_database);

// Whether this is a name, or a namespace's name, a slash and a name, as in Store::Qualified.
bool IsQualifiedName(absl::string_view name);

// Whether a tensor can have this shape.
bool IsPossible(const Shape& shape);

// Whether `block` can follow the rows of `before`.
absl::Status CheckRowShape(const Shape& block, const Shape& before);

// Whether the column names of `change`, if any, suit rows of this shape.
absl::Status CheckColumnCount(const Change& change, const Shape& shape);

}  // namespace vecreduce::store
