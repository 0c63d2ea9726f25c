// Finds the most alike paragraphs, by the cosine of their TF-IDF vectors. The server does the
// arithmetic, one small call for each paragraph, as if each came from a caller of its own.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "examples/demo/paragraphs.h"
#include "tools/load/histogram.h"
#include "vecreduce/client.h"

namespace vecreduce::demo {

// Only words that two paragraphs share add to a cosine. Past this many, the rarest are left out.
inline constexpr size_t kMaxColumns = 4'096;

struct Pair {
  int64_t first;  // the earlier paragraph
  int64_t second;
  float cosine;
  std::vector<int32_t> telling_words;  // those that add most to the cosine
};

struct Findings {
  std::vector<Pair> pairs;  // best first
  size_t shared_words = 0;
  std::map<std::string, load::Histogram> latencies;  // by RPC
};

absl::StatusOr<Findings> FindAlike(const client::Client& client, const Library& library, int count);

}  // namespace vecreduce::demo
