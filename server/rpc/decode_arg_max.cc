#include "absl/status/status.h"
#include "server/rpc/decode.h"

namespace vecreduce::rpc {

Decoded Decode(const v1::ArgMaxRequest& /*request*/, const DecodeContext& /*context*/) {
  return absl::UnimplementedError("this server does not have ArgMax");
}

}  // namespace vecreduce::rpc
