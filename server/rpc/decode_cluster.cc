#include "server/rpc/decode.h"

namespace vecreduce::rpc {

Decoded Decode(const v1::ClusterRequest& /*request*/, const DecodeContext& /*context*/) {
  return absl::UnimplementedError("this server does not have Cluster");
}

}  // namespace vecreduce::rpc
