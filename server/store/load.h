// Fills a store at start-up.
#pragma once

#include <string>

#include "absl/status/status.h"

namespace vecreduce::store {

struct Internals;

// Every tensor of the database.
absl::Status LoadPersistent(Internals& store);

// Every .npy file directly in `folder`, but for hidden ones.
absl::Status Preload(Internals& store, const std::string& folder);

}  // namespace vecreduce::store
