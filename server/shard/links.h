// Calls to the other shards.
//
// A link is one PeerService.Ask, to one shard and with one token. Questions that come while it is
// writing share its next message. Links and their connections are replaced every minute: that finds
// replicas and certificates that are new, and ends the links of tokens that are idle.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "server/batch/task.h"
#include "server/shard/options.h"

namespace vecreduce::shard {

// It changes whenever peer.proto or the bytes of a kernels::Tally change their meaning.
inline constexpr uint32_t kProtocol = 1;

struct Reply {
  absl::Status status;
  std::string answer;      // a v1::PartAnswer
  bool link_lost = false;  // the status is the link's, and a new one may do better
};

// Any thread may call any method.
class Links {
 public:
  using Done = std::function<void(Reply)>;

  // Peers are taken to have the same `store_id` and limit on messages.
  Links(Options options, std::string store_id, int64_t max_message_bytes);
  // Fails what is unanswered.
  ~Links();

  // Never waits. `done` is called once, on another thread, and should only hand the reply on. The
  // result cancels the question, after which `done` may never be called.
  std::function<void()> Ask(uint32_t shard, const std::string& authorization,
                            batch::Clock::time_point deadline,
                            std::shared_ptr<const std::string> part, Done done);

  // The largest that a peer takes.
  int64_t max_part_bytes() const;

 private:
  struct State;
  const std::unique_ptr<State> state_;
};

}  // namespace vecreduce::shard
