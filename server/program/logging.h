#pragma once

#include <cstdint>

namespace vecreduce {

enum class LogFormat : uint8_t { kText, kJson };
enum class LogLevel : uint8_t { kDebug, kInfo, kWarning, kError };

// Sends spdlog's records to standard error, each as one line whatever its text holds. What gRPC and
// protobuf have to say goes the same way.
void SetUpLogging(LogFormat format, LogLevel level);

}  // namespace vecreduce
