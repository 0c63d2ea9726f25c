#pragma once

#include <string>

namespace vecreduce {

// Sends spdlog's records to standard error, each as one line whatever its text holds. What gRPC and
// protobuf have to say goes the same way. `level` is one of spdlog's names.
void SetUpLogging(bool json, const std::string& level);

}  // namespace vecreduce
