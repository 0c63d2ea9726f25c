#pragma once

#include <optional>
#include <string>

namespace vecreduce::rpc {

// The PATH of unix:PATH, and nothing for any other address.
std::optional<std::string> UnixPathOf(const std::string& address);

// Refuses new connections to the sockets on which this process listens for `address`. That is
// unix:PATH, or else has `port`. gRPC itself can stop listening only as it shuts down.
void StopListening(const std::string& address, int port);

}  // namespace vecreduce::rpc
