#pragma once

#include <string>

namespace vecreduce::rpc {

// Refuses new connections to the sockets on which this process listens for `address`. That is
// unix:PATH, or else has `port`. gRPC itself can stop listening only as it shuts down.
void StopListening(const std::string& address, int port);

}  // namespace vecreduce::rpc
