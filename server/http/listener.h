// The HTTP server: connections, and the threads that answer their calls.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "server/batch/worker_pool.h"
#include "server/http/exchange.h"
#include "server/http/tls.h"

struct MHD_Connection;
struct MHD_Daemon;

namespace vecreduce::http {

// One thread does all reading and writing and never waits for a client. A call takes a worker only
// between the end of its request and the start of its reply.
class Listener {
 public:
  struct Options {
    int socket;  // which is listening, and becomes the listener's
    std::optional<Tls> tls;
    std::chrono::nanoseconds stall_timeout;
    bool trusts_loopback;  // see Head
  };

  static absl::StatusOr<std::unique_ptr<Listener>> Start(service::Service& service,
                                                         Options options);
  // Cancels the calls that are left, and waits until the service has given them back.
  ~Listener();

  // Waits for the accepted calls to end, and returns how many had not by `deadline`.
  int64_t AwaitCalls(std::chrono::steady_clock::time_point deadline) const;

 private:
  struct Connection;

  Listener(service::Service& service, Options options);

  bool StartDaemon();
  void Run();
  void Wake() const;
  void Sweep();
  void MakeRoom();

  // What libmicrohttpd calls. A false result closes the connection.
  void* OnOpened(MHD_Connection* handle);
  void OnClosed(Connection& connection);
  bool OnHead(Connection& connection, const char* method, const char* path);
  bool OnWholeRequest(Connection& connection);
  void OnRequestOver(Connection& connection);

  bool Send(Connection& connection);

  service::Service& service_;
  Options options_;
  const size_t max_connections_;
  const int wake_;  // an eventfd
  std::atomic<bool> stopping_ = false;
  std::atomic<int64_t> accepted_calls_ = 0;

  std::mutex mutex_;                   // guards answered_
  std::vector<Connection*> answered_;  // workers have done with these

  // Only the thread uses these.
  MHD_Daemon* daemon_ = nullptr;
  std::list<Connection> connections_;
  int64_t with_workers_ = 0;

  std::optional<batch::WorkerPool> workers_;
  std::thread thread_;
};

}  // namespace vecreduce::http
