// Requests into jobs, and jobs' results into replies.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "server/device/fragments.h"
#include "server/engine/job.h"
#include "server/engine/limits.h"
#include "vecreduce/v1/reduction.pb.h"

namespace vecreduce::store {
class Store;
}

namespace vecreduce::rpc {

// The `data` of those tensors of a request that do not hold their own.
using DataInPlace = absl::flat_hash_map<const v1::Tensor*, std::vector<Fragment>>;

struct DecodeContext {
  store::Store& store;
  const Limits& limits;
  int64_t max_reply_bytes;  // --max_message_bytes, or a stream's own limit
  bool may_write = true;    // whether the caller may use Output.store
  const DataInPlace* data = nullptr;
};

using Decoded = absl::StatusOr<std::unique_ptr<ops::Job>>;

// Checks all that can be checked without the device, and takes no memory in proportion to anything
// but the request itself. The job's demand, bytes, output and pins are set. It points into
// `request` and `context.data`, which must outlive it. The request must pass CheckKnown.
Decoded Decode(const v1::NormalizeRequest& request, const DecodeContext& context);
Decoded Decode(const v1::ReduceByKeyRequest& request, const DecodeContext& context);
Decoded Decode(const v1::ArgMaxRequest& request, const DecodeContext& context);
Decoded Decode(const v1::SimilarityRequest& request, const DecodeContext& context);
Decoded Decode(const v1::ReduceRequest& request, const DecodeContext& context);
Decoded Decode(const v1::ClusterRequest& request, const DecodeContext& context);
Decoded Decode(const v1::ScoreFeaturesRequest& request, const DecodeContext& context);

// Copies the results of a job that succeeded into the fields of its operation's response. One
// whose `host` has been taken away gets only its dtype and shape.
void Encode(const ops::Job& job, google::protobuf::Message& response);

}  // namespace vecreduce::rpc
