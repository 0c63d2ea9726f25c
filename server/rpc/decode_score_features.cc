#include "server/rpc/decode.h"

namespace vecreduce::rpc {

Decoded Decode(const v1::ScoreFeaturesRequest& /*request*/, const DecodeContext& /*context*/) {
  return absl::UnimplementedError("this server does not have ScoreFeatures");
}

}  // namespace vecreduce::rpc
