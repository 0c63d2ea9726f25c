#pragma once

#include <string>

#include "absl/status/status.h"

namespace vecreduce {

// Asks the health service at a plaintext HOST:PORT. OK if it answers SERVING within three seconds.
absl::Status Probe(const std::string& address);

}  // namespace vecreduce
