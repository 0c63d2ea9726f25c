#include "server/rpc/decode.h"

namespace vecreduce::rpc {

Decoded Decode(const v1::SimilarityRequest& /*request*/, const DecodeContext& /*context*/) {
  return absl::UnimplementedError("this server does not have Similarity yet");
}

}  // namespace vecreduce::rpc
