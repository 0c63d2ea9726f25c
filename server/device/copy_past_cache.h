#pragma once

#include <cstddef>

#include "server/device/fragments.h"

namespace vecreduce::device {

// Copies bytes that only the device will read. Where the processor can, it writes them straight to
// memory, which takes less time and leaves the cache to gRPC.
void CopyPastCache(Fragment from, std::byte* to);

}  // namespace vecreduce::device
