#pragma once

#include <cstdint>

namespace vecreduce {

// Each is set by the flag of its name.
struct Limits {
  int64_t max_message_bytes = int64_t{256} << 20;
  int64_t max_queue_bytes = 0;     // 0: from the machine's memory
  int64_t max_resident_bytes = 0;  // 0: from the machine's memory
  int64_t max_k = 65'536;
  int64_t max_cluster_rows = 50'000;
};

}  // namespace vecreduce
