#pragma once

#include <string>

#include "tests/support/test_server.h"

namespace vecreduce::test {

// What has become of a server's queries since this was made.
class Paths {
 public:
  explicit Paths(TestServer& server = TestServer::Shared()) : server_(server) {}

  double pruned() const { return Queries("pruned") - pruned_; }
  double fell_back() const { return Queries("fallback") - fell_back_; }
  double retried() const { return server_.Metric("vecreduce_search_retries_total") - retried_; }
  double survivors() const {
    return server_.Metric("vecreduce_search_survivors_total") - survivors_;
  }

 private:
  double Queries(const std::string& path) const {
    return server_.Metric("vecreduce_search_queries_total", "path=\"" + path + "\"");
  }

  TestServer& server_;
  const double pruned_ = Queries("pruned");
  const double fell_back_ = Queries("fallback");
  const double retried_ = server_.Metric("vecreduce_search_retries_total");
  const double survivors_ = server_.Metric("vecreduce_search_survivors_total");
};

inline bool OnGpu() {
  return TestServer::Shared().Call(v1::GetInfoRequest()).value().backend() == "cuda";
}

}  // namespace vecreduce::test
