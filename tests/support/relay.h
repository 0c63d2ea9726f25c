// A bad network between a test's client and its own server, on loopback.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <thread>

namespace vecreduce::test {

// Carries one connection at a time. A new one resets the last, which gRPC may have left open.
class Relay {
 public:
  enum class Fault : uint8_t {
    kReset,  // the connection is reset at both ends, and the next one is taken
    kStall,  // nothing more reaches the server, which can still be heard
  };

  // The fault comes once the client has sent `allowance()` bytes, asked for each connection.
  Relay(std::string server_address, Fault fault, std::function<int64_t()> allowance);
  ~Relay();

  const std::string& address() const { return address_; }

 private:
  void Run(const std::stop_token& stop);
  void Carry(int client, int server, const std::stop_token& stop);

  const std::string server_address_;
  const Fault fault_;
  const std::function<int64_t()> allowance_;
  int listener_;
  std::string address_;
  std::jthread thread_;
};

}  // namespace vecreduce::test
