// The requests that a run sends: Gaussian data, serialized once.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "vecreduce/client.h"

namespace vecreduce::load {

// Each is set by the flag of its name, whose help says what it means.
struct WorkloadOptions {
  std::string op = "normalize";
  int64_t rows = 1;
  int64_t dim = 768;
  std::string dtype = "float32";
  int64_t corpus_rows = 10'000;
  std::string metric = "cosine";
  int32_t k = 0;
  int64_t groups = 16;
  int64_t features = 1'000;
  std::string input = "auto";
  std::string tensor;
  std::string table;
  std::string column = "embedding";
  std::string where_file;
  std::string group_by;
  bool raw = true;
};

struct Workload {
  std::string operation;  // the RPC's name, such as "Normalize"
  int stream_field = 0;   // its number in StreamRequest; 0 if it cannot be streamed
  // Sent in turn. They differ, so that no cache can answer them.
  std::vector<std::string> requests;
  // The tensor that Upload must create before the run, if any.
  std::string upload;
};

// Checks the options and builds the requests. Makes no call.
absl::StatusOr<Workload> MakeWorkload(const WorkloadOptions& options);

// Creates `workload.upload` block by block. It expires by itself if nobody deletes it.
absl::Status Upload(const WorkloadOptions& options, const Workload& workload,
                    const client::Client& client, const std::stop_token& stop);

}  // namespace vecreduce::load
