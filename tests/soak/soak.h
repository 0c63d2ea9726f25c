// The soak's server, and calls to it.
#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <cstdint>
#include <string>

#include "absl/strings/str_format.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test {

inline std::atomic<int64_t> replies_checked = 0;
inline TestServer* soaked = nullptr;

// As long as those that the clients give to every write.
inline std::string NewWriteId() {
  static std::atomic<int64_t> count = 0;
  return absl::StrFormat("%032d", count++);
}

template <typename Request>
ResponseOf<Request> Call(const Request& request) {
  Reply<Request> reply = soaked->Call(request);
  EXPECT_TRUE(IsOk(reply)) << request.GetTypeName();
  ++replies_checked;
  return reply.value_or(ResponseOf<Request>());
}

}  // namespace vecreduce::test
