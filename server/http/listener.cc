#include "server/http/listener.h"

#include <gnutls/abstract.h>
#include <microhttpd.h>
#include <netdb.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace vecreduce::http {
namespace {

using namespace std::chrono_literals;
using batch::Clock;

// Each waits for its call, so this many calls can share a batch. More of them wait their turn.
constexpr int kMaxWorkers = 256;
// Beyond the limit, for newcomers, while those that must make room for them are closing.
constexpr size_t kSpareConnections = 32;
constexpr auto kSweepPeriod = 50ms;

// Leaves most descriptors to gRPC and the data folder.
size_t MaxConnections() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  return std::min<size_t>(files.rlim_cur / 4, 2048);
}

const MHD_ConnectionInfo& InfoOf(MHD_Connection* handle, MHD_ConnectionInfoType type) {
  return *MHD_get_connection_info(handle, type);
}

// As gRPC writes it.
std::string AddressOf(MHD_Connection* handle) {
  const sockaddr* client = InfoOf(handle, MHD_CONNECTION_INFO_CLIENT_ADDRESS).client_addr;
  const bool v6 = client->sa_family == AF_INET6;
  std::array<char, 64> host{};
  std::array<char, 8> port{};
  getnameinfo(client, v6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in), host.data(), host.size(),
              port.data(), port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  return absl::StrCat(v6 ? "ipv6:[" : "ipv4:", host.data(), v6 ? "]:" : ":", port.data());
}

}  // namespace

struct Listener::Connection {
  // In the order in which they give way to a newcomer. The last two never do.
  enum class State : uint8_t { kIdle, kReceiving, kSending, kWithWorker, kClosing };

  static Connection& Of(MHD_Connection* handle) {
    return *static_cast<Connection*>(
        InfoOf(handle, MHD_CONNECTION_INFO_SOCKET_CONTEXT).socket_context);
  }

  void Enter(State next) {
    if (state != State::kClosing) state = next;
    since = Clock::now();
  }

  // libmicrohttpd then finds that the client has gone.
  void Close() {
    shutdown(socket, SHUT_RDWR);
    state = State::kClosing;
  }

  bool HungUp() const {
    pollfd watch{socket, POLLRDHUP, 0};
    return poll(&watch, 1, 0) > 0;
  }

  MHD_Connection* handle = nullptr;
  int socket = -1;
  std::string address;
  std::list<Connection>::iterator place;
  Tls::Credentials credentials;
  State state = State::kIdle;
  Clock::time_point since = Clock::now();
  std::optional<Exchange> exchange;
};

Listener::Listener(service::Service& service, Options options)
    : service_(service),
      options_(std::move(options)),
      max_connections_(MaxConnections()),
      wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      workers_(std::in_place, "http-call", kMaxWorkers, batch::WorkerPool::Start::kOnDemand) {}

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(service::Service& service,
                                                          Options options) {
  std::unique_ptr<Listener> listener(new Listener(service, std::move(options)));
  if (std::optional<Tls>& tls = listener->options_.tls) VR_RETURN_IF_ERROR(tls->Load());
  if (listener->wake_ < 0 || !listener->StartDaemon()) {
    return absl::UnavailableError("--http_listen: libmicrohttpd cannot start");
  }
  listener->thread_ = std::thread(&Listener::Run, listener.get());
  pthread_setname_np(listener->thread_.native_handle(), "http");
  return listener;
}

Listener::~Listener() {
  stopping_ = true;
  Wake();
  if (thread_.joinable()) thread_.join();
  workers_.reset();
  if (daemon_ != nullptr) {
    MHD_stop_daemon(daemon_);
  } else {
    close(options_.socket);
  }
  close(wake_);
}

bool Listener::StartDaemon() {
  const MHD_NotifyConnectionCallback on_connection =
      [](void* self, MHD_Connection* handle, void** context, MHD_ConnectionNotificationCode event) {
        Listener& listener = *static_cast<Listener*>(self);
        if (event == MHD_CONNECTION_NOTIFY_STARTED) {
          *context = listener.OnOpened(handle);
        } else {
          listener.OnClosed(*static_cast<Connection*>(*context));
        }
      };
  // Called with the head, with each piece of the body, at its end, and again after a worker.
  const MHD_AccessHandlerCallback on_request =
      [](void* self, MHD_Connection* handle, const char* path, const char* method,
         const char* /*version*/, const char* piece, size_t* piece_bytes, void** /*context*/) {
        Listener& listener = *static_cast<Listener*>(self);
        Connection& connection = Connection::Of(handle);
        if (listener.stopping_ || connection.state == Connection::State::kClosing) return MHD_NO;
        bool ok = true;
        if (!connection.exchange) {
          ok = listener.OnHead(connection, method, path);
        } else if (*piece_bytes > 0) {
          connection.exchange->Take({piece, std::exchange(*piece_bytes, 0)});
        } else {
          ok = listener.OnWholeRequest(connection);
        }
        return ok ? MHD_YES : MHD_NO;
      };
  const MHD_RequestCompletedCallback on_over = [](void* self, MHD_Connection* handle, void**,
                                                  MHD_RequestTerminationCode) {
    static_cast<Listener*>(self)->OnRequestOver(Connection::Of(handle));
  };
  // libmicrohttpd insists on a certificate. Tls::Secure replaces this for each connection.
  gnutls_certificate_retrieve_function2* const no_certificate = [](auto...) { return -1; };
  std::array<MHD_OptionItem, 3> tls = {{
      {MHD_OPTION_HTTPS_CERT_CALLBACK, 0, reinterpret_cast<void*>(no_certificate)},
      {MHD_OPTION_HTTPS_PRIORITIES, 0, const_cast<char*>("NORMAL:-VERS-TLS1.0:-VERS-TLS1.1")},
      {MHD_OPTION_END, 0, nullptr},
  }};
  const unsigned flags =
      MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME | (options_.tls ? MHD_USE_TLS : 0);
  daemon_ = MHD_start_daemon(
      flags, /*port=*/0, nullptr, nullptr, on_request, this,                                     //
      MHD_OPTION_LISTEN_SOCKET, options_.socket,                                                 //
      MHD_OPTION_CONNECTION_LIMIT, static_cast<unsigned>(max_connections_ + kSpareConnections),  //
      MHD_OPTION_NOTIFY_CONNECTION, on_connection, this,                                         //
      MHD_OPTION_NOTIFY_COMPLETED, on_over, this,                                                //
      MHD_OPTION_ARRAY, options_.tls ? tls.data() : &tls.back(), MHD_OPTION_END);
  return daemon_ != nullptr;
}

void Listener::Run() {
  const int events = MHD_get_daemon_info(daemon_, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
  std::array<pollfd, 2> sources = {{{events, POLLIN, 0}, {wake_, POLLIN, 0}}};
  Clock::time_point swept;
  while (!stopping_ || with_workers_ > 0) {
    MHD_UNSIGNED_LONG_LONG wait_ms = connections_.empty() ? 1000 : kSweepPeriod.count();
    MHD_get_timeout(daemon_, &wait_ms);  // makes it 0 if there is work at hand
    poll(sources.data(), sources.size(), static_cast<int>(wait_ms));
    if (sources[1].revents != 0) {
      eventfd_t unused = 0;
      eventfd_read(wake_, &unused);
      const std::lock_guard lock(mutex_);
      for (Connection* connection : std::exchange(answered_, {})) {
        --with_workers_;
        connection->Enter(Connection::State::kSending);
        MHD_resume_connection(connection->handle);
      }
    }
    MHD_run(daemon_);
    if (stopping_ || Clock::now() - swept >= kSweepPeriod) {
      Sweep();
      swept = Clock::now();
    }
  }
}

void Listener::Wake() const { eventfd_write(wake_, 1); }

// The library's own timeout starts again with every byte, so a trickle would never meet it.
void Listener::Sweep() {
  using enum Connection::State;
  const auto now = Clock::now();
  for (Connection& connection : connections_) {
    if (connection.state == kWithWorker) {
      if (stopping_ || connection.exchange->Unwanted() || connection.HungUp()) {
        connection.exchange->Cancel();
      }
    } else if (now - connection.since >= options_.stall_timeout ||
               (connection.state == kReceiving && connection.HungUp())) {
      connection.Close();
    }
  }
}

// Closes the connection that has kept the server waiting longest, an idle one if there is any.
void Listener::MakeRoom() {
  using enum Connection::State;
  const auto closing = std::ranges::count(connections_, kClosing, &Connection::state);
  if (connections_.size() - closing < max_connections_) return;
  const auto now = Clock::now();
  Connection& first = *std::ranges::min_element(connections_, {}, [now](const Connection& each) {
    // Its request may be on the way.
    const bool fresh = each.state == kIdle && now - each.since < 1s;
    return std::pair(fresh || each.state == kSending ? kReceiving : each.state, each.since);
  });
  if (first.state < kWithWorker) first.Close();
}

void* Listener::OnOpened(MHD_Connection* handle) {
  if (connections_.size() >= max_connections_) MakeRoom();
  Connection& connection = connections_.emplace_front();
  connection.handle = handle;
  connection.socket = InfoOf(handle, MHD_CONNECTION_INFO_CONNECTION_FD).connect_fd;
  connection.address = AddressOf(handle);
  connection.place = connections_.begin();
  if (options_.tls) {
    void* const session = InfoOf(handle, MHD_CONNECTION_INFO_GNUTLS_SESSION).tls_session;
    connection.credentials = options_.tls->Secure(static_cast<gnutls_session_t>(session));
  }
  return &connection;
}

void Listener::OnClosed(Connection& connection) {
  OnRequestOver(connection);
  connections_.erase(connection.place);
}

bool Listener::OnHead(Connection& connection, const char* method, const char* path) {
  Head head{.method = method,
            .path = path,
            .address = connection.address,
            .trusts_loopback = options_.trusts_loopback};
  MHD_get_connection_values(
      connection.handle, MHD_HEADER_KIND,
      [](void* into, MHD_ValueKind, const char* name, const char* value) {
        static_cast<Head*>(into)->headers.emplace_back(name, value != nullptr ? value : "");
        return MHD_YES;
      },
      &head);
  const Exchange& exchange = connection.exchange.emplace(service_, head);
  if (exchange.accepted()) ++accepted_calls_;
  connection.Enter(Connection::State::kReceiving);
  // Many clients read nothing until they have sent their body, so a refusal usually waits for it.
  const bool client_waits =
      absl::EqualsIgnoreCase(head.Find("expect").value_or(""), "100-continue");
  return exchange.too_large() || (exchange.has_reply() && client_waits) ? Send(connection) : true;
}

bool Listener::OnWholeRequest(Connection& connection) {
  if (connection.exchange->has_reply()) return Send(connection);
  connection.Enter(Connection::State::kWithWorker);
  MHD_suspend_connection(connection.handle);
  ++with_workers_;
  workers_->Run(connection.exchange->space(), [this, &connection] {
    connection.exchange->Answer();
    const std::lock_guard lock(mutex_);
    answered_.push_back(&connection);
    Wake();
  });
  return true;
}

bool Listener::Send(Connection& connection) {
  connection.Enter(Connection::State::kSending);
  const Reply& reply = connection.exchange->reply();
  const std::unique_ptr<MHD_Response, decltype(&MHD_destroy_response)> response(
      MHD_create_response_from_buffer(reply.body.size(), const_cast<char*>(reply.body.data()),
                                      MHD_RESPMEM_PERSISTENT),
      MHD_destroy_response);
  if (!response) return false;
  for (const auto& [name, value] : reply.headers) {
    MHD_add_response_header(response.get(), name, value);
  }
  if (!service_.Serving().ok()) MHD_add_response_header(response.get(), "Connection", "close");
  return MHD_queue_response(connection.handle, reply.status, response.get()) == MHD_YES;
}

void Listener::OnRequestOver(Connection& connection) {
  if (connection.exchange && connection.exchange->accepted()) --accepted_calls_;
  connection.exchange.reset();
  connection.Enter(Connection::State::kIdle);
}

int64_t Listener::AwaitCalls(Clock::time_point deadline) const {
  while (accepted_calls_ > 0 && Clock::now() < deadline) std::this_thread::sleep_for(1ms);
  return accepted_calls_;
}

}  // namespace vecreduce::http
