#pragma once

#include <algorithm>
#include <random>
#include <utility>
#include <vector>

#include "tests/support/test_server.h"

namespace vecreduce::test {

// Sends all the requests together, in one random order after another. `calls` pairs each with its
// response when sent alone, and `expect_same(reply, alone)` checks every reply.
template <typename Request, typename ExpectSame>
void CallInShuffledBatches(TestServer& server,
                           std::vector<std::pair<Request, ResponseOf<Request>>> calls,
                           ExpectSame expect_same) {
  constexpr int kRounds = 20;
  std::mt19937 random(1);
  for (int round = 0; round < kRounds; ++round) {
    std::ranges::shuffle(calls, random);
    std::vector<Request> requests;
    requests.reserve(calls.size());
    for (const auto& [request, alone] : calls) requests.push_back(request);
    const auto replies = server.CallTogether(requests);
    for (size_t i = 0; i < calls.size(); ++i) expect_same(replies[i], calls[i].second);
  }
}

}  // namespace vecreduce::test
