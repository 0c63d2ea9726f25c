// Calls that the engine does not run, such as TensorService's.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "server/api/decode.h"

namespace vecreduce::api {

class RowFinder;

// The data in one reply of a stream. It is well within gRPC's default limit of 4 MiB, and small
// enough for a slow caller to hold.
inline constexpr int64_t kBlockBytes = int64_t{1} << 20;
// At most, for such a reply's other fields and its framing.
inline constexpr int64_t kBlockOverhead = 128;

struct SessionContext : DecodeContext {
  const v1::GetInfoResponse& info;
  const std::atomic<bool>& cancelled;  // whatever waits for other calls gives up once it is set
  std::shared_ptr<RowFinder> finder;   // null: this server holds every row of its tables
};

// One call. One thread at a time uses it, which need not be the same one. It never waits for
// another call's client, and never throws. After a failure or its last reply, only drop it.
class Session {
 public:
  virtual ~Session() = default;

  // Each of the caller's messages in turn, which must pass CheckKnown. It keeps no reference.
  virtual absl::Status Take(const google::protobuf::Message& request) = 0;
  // Then each reply, once the caller has finished cleanly. Says whether another follows.
  virtual absl::StatusOr<bool> Reply(google::protobuf::Message& response) = 0;
};

// Until its reply, or if that fails, the old tensor stays.
std::unique_ptr<Session> OpenPut(const SessionContext& context);
// Reads the version that was current at its request, however slowly, without holding up writers.
// Even a tensor without rows has one block, which gives its shape.
std::unique_ptr<Session> OpenGet(const SessionContext& context);

// Reads the data folder as it was at its request, in the same way.
std::unique_ptr<Session> OpenBackup(const SessionContext& context);

absl::StatusOr<v1::ListResponse> List(const v1::ListRequest& request,
                                      const SessionContext& context);
absl::StatusOr<v1::DeleteResponse> Delete(const v1::DeleteRequest& request,
                                          const SessionContext& context);

}  // namespace vecreduce::api
