// The bearer tokens of --token_file, and the namespaces and quotas that go with them.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <shared_mutex>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/batch/admission.h"
#include "server/metrics/metrics.h"
#include "server/service/caller.h"
#include "server/store/chore.h"

namespace vecreduce::store {
class Namespaces;
}

namespace vecreduce::service {

// Only digests are looked up, so the time that it takes says nothing about a token.
using Digest = std::array<uint8_t, 32>;

// What a token file says.
struct TokenList {
  struct Rights {
    Access access;
    std::string space;
    bool operator==(const Rights&) const = default;
  };

  // An error names a line by number and never quotes it.
  static absl::StatusOr<TokenList> FromText(absl::string_view text);

  std::map<Digest, Rights> tokens;
  std::map<std::string, std::set<int64_t>> quotas;  // of each namespace: all that its lines give
};

// Thread-safe.
class Tokens {
 public:
  // An error names the flag.
  static absl::StatusOr<std::unique_ptr<Tokens>> Open(const std::string& path);

  // Call once, before the rest. From then on it follows the file. The arguments outlive it.
  void Enforce(store::Namespaces& namespaces, batch::Admission& admission,
               metrics::Metrics& metrics);

  // From the value of an `authorization` header.
  Identity Identify(absl::string_view header) const;

  // Reads the file now. If it is damaged, the tokens stay as they were.
  void Reload();

 private:
  struct Holder {
    store::Store* store;
    std::shared_ptr<std::atomic<Access>> access;  // which its open calls watch
  };

  Tokens(std::string path, std::string text, TokenList list);

  // These need file_mutex_.
  void Poll();
  void Adopt(const absl::StatusOr<std::string>& text);
  void Apply();
  void AddGauges();

  const std::string path_;
  const bool rereadable_;  // a pipe is not
  store::Namespaces* namespaces_ = nullptr;
  batch::Admission* admission_ = nullptr;
  metrics::Metrics* metrics_ = nullptr;
  // Scrapes may outlast this.
  const std::shared_ptr<std::atomic<bool>> damaged_ = std::make_shared<std::atomic<bool>>();

  std::mutex file_mutex_;                // guards the next four
  absl::StatusOr<std::string> adopted_;  // the text that was last acted on, sound or not
  absl::StatusOr<std::string> seen_;     // by the last poll
  TokenList list_;
  std::set<const store::Store*> gauged_;

  mutable std::shared_mutex holders_mutex_;
  std::map<Digest, Holder> holders_;  // changed under both locks

  std::optional<store::Chore> watcher_;
};

// As the token file, the log and the metrics spell a namespace's name.
inline absl::string_view SpokenName(absl::string_view space) {
  return space.empty() ? "default" : space;
}

}  // namespace vecreduce::service
