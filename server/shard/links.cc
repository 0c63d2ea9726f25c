#include "server/shard/links.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

#include "grpcpp/create_channel.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/impl/codegen/proto_utils.h"
#include "grpcpp/security/credentials.h"
#include "vecreduce/v1/peer.pb.h"

namespace vecreduce::shard {
namespace {

using batch::Clock;
using Stub = grpc::TemplatedGenericStub<v1::AskRequest, v1::AskResponse>;
using Event = std::function<void(bool ok)>;

constexpr auto kLifetime = std::chrono::minutes(1);
constexpr int64_t kBatchBytes = 256 << 10;
constexpr int kBatchItems = 4096;
constexpr int64_t kQuestionOverhead = 32;
constexpr int64_t kMessageOverhead = 256;

std::string TextOf(const std::string& path) {
  std::ostringstream text;
  if (!path.empty()) text << std::ifstream(path).rdbuf();
  return text.str();
}

// To one shard, for the links of all tokens.
struct Connection {
  bool Usable() const { return !failed && Clock::now() < expires; }

  Stub stub;
  const Clock::time_point expires = Clock::now() + kLifetime;
  std::atomic<bool> failed = false;
};

std::shared_ptr<Connection> Connect(const Options& options, uint32_t shard) {
  grpc::ChannelArguments arguments;
  // A connection of its own, which has no part in an earlier one's backoff.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetMaxReceiveMessageSize(-1);
  // A peer that has fallen silent must not hold up calls that have no deadline.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 5'000);  // which is the time to connect
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 5'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 10'000);
  arguments.SetInt("grpc.http2.ping_timeout_ms", 10'000);  // the same, in newer gRPCs
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  if (!options.peer_name.empty()) arguments.SetSslTargetNameOverride(options.peer_name);
  const auto credentials =
      options.tls_cert.empty()
          ? grpc::InsecureChannelCredentials()
          : grpc::SslCredentials(
                {TextOf(options.peer_ca), TextOf(options.tls_key), TextOf(options.tls_cert)});
  return std::make_shared<Connection>(
      Stub(grpc::CreateCustomChannel(options.peers[shard], credentials, arguments)));
}

// It keeps itself alive from Start until gRPC has handed back all its events.
class Link : public std::enable_shared_from_this<Link> {
 public:
  struct Question {
    std::shared_ptr<const std::string> part;
    Clock::time_point deadline;
    Links::Done done;
  };

  Link(std::shared_ptr<Connection> connection, v1::AskRequest::Addressee addressee,
       int64_t batch_bytes)
      : connection_(std::move(connection)), batch_bytes_(batch_bytes) {
    *request_.mutable_addressee() = std::move(addressee);
  }

  // With its first question, whose id it returns.
  uint64_t Start(const std::string& authorization, grpc::CompletionQueue& queue,
                 Question question) {
    const std::lock_guard lock(mutex_);
    self_ = shared_from_this();
    questions_[++last_id_] = std::move(question);
    if (!authorization.empty()) context_.AddMetadata("authorization", authorization);
    stream_ = connection_->stub.PrepareCall(&context_, "/vecreduce.v1.PeerService/Ask", &queue);
    stream_->StartCall(Await(started_));
    return last_id_;
  }

  // Returns the question's id, or leaves it alone and returns 0 if the link takes no more.
  uint64_t Ask(Question& question) {
    const std::lock_guard lock(mutex_);
    if (!Open()) return 0;
    questions_[++last_id_] = std::move(question);
    Flush();
    return last_id_;
  }

  void Cancel(uint64_t id) {
    const std::lock_guard lock(mutex_);
    if (questions_.erase(id) > 0 && id <= last_sent_) cancelled_.push_back(id);
    Flush();
  }

  // Ends the stream if it has expired and is idle. Says whether it is over.
  bool Tend(bool stopping) {
    const std::lock_guard lock(mutex_);
    stopping ? context_.TryCancel() : Flush();
    return self_ == nullptr;
  }

 private:
  bool Open() const { return !closed_ && connection_->Usable(); }

  void* Await(Event& event) {
    ++outstanding_;
    return &event;
  }

  // Replies are handed on, and the link is freed, outside the lock.
  Event Bind(void (Link::*handler)(bool)) {
    return [this, handler](bool ok) {
      std::shared_ptr<Link> last;
      std::unique_lock lock(mutex_);
      (this->*handler)(ok);
      auto answered = std::exchange(answered_, {});
      if (--outstanding_ == 0) last = std::move(self_);
      lock.unlock();
      for (auto& [done, reply] : answered) done(std::move(reply));
    };
  }

  void OnStarted(bool ok) {
    if (!ok) return OnRead(false);
    stream_->Read(&response_, Await(read_));
    OnWritten(true);
  }

  void OnWritten(bool ok) {
    writing_ = false;
    closed_ |= !ok;  // the read fails too
    Flush();
  }

  void OnRead(bool ok) {
    if (!ok) {
      closed_ = true;
      return stream_->Finish(&status_, Await(finished_));
    }
    if (response_.leaving()) connection_->failed = true;
    for (v1::AskResponse::Reply& reply : *response_.mutable_replies()) {
      auto question = questions_.extract(reply.id());
      if (question.empty()) continue;
      const absl::Status status(static_cast<absl::StatusCode>(reply.error().code()),
                                reply.error().message());
      answered_.emplace_back(std::move(question.mapped().done),
                             Reply{status, std::move(*reply.mutable_answer())});
    }
    stream_->Read(&response_, Await(read_));
    Flush();
  }

  void OnFinished(bool /*ok*/) {
    auto code = static_cast<absl::StatusCode>(status_.error_code());
    if (!status_.ok() && code != absl::StatusCode::kUnauthenticated) connection_->failed = true;
    if (code == absl::StatusCode::kUnimplemented) {
      status_ = {status_.error_code(), "it is no vecreduce server that can be a shard"};
      code = absl::StatusCode::kFailedPrecondition;
    }
    if (code != absl::StatusCode::kUnauthenticated &&
        code != absl::StatusCode::kFailedPrecondition) {
      code = absl::StatusCode::kUnavailable;
    }
    for (auto& [id, question] : std::exchange(questions_, {})) {
      answered_.emplace_back(std::move(question.done),
                             Reply{{code, status_.error_message()}, {}, /*link_lost=*/true});
    }
  }

  void Flush() {
    if (writing_ || closed_) return;
    int64_t bytes = 0;
    const auto now = Clock::now();
    for (auto next = questions_.upper_bound(last_sent_); next != questions_.end(); ++next) {
      auto& [id, question] = *next;
      const int64_t size = std::ssize(*question.part) + kQuestionOverhead;
      if ((bytes > 0 && bytes + size > batch_bytes_) || request_.questions_size() == kBatchItems) {
        break;
      }
      bytes += size;
      v1::AskRequest::Question& sent = *request_.add_questions();
      sent.set_id(last_sent_ = id);
      sent.set_part(*std::exchange(question.part, nullptr));
      if (question.deadline == Clock::time_point::max()) continue;
      sent.set_timeout_microseconds(std::max<int64_t>(
          std::chrono::ceil<std::chrono::microseconds>(question.deadline - now).count(), 1));
    }
    for (; !cancelled_.empty() && bytes < batch_bytes_; bytes += 10, cancelled_.pop_back()) {
      request_.add_cancelled(cancelled_.back());
    }
    if (bytes > 0) {
      writing_ = true;
      stream_->Write(std::exchange(request_, {}), Await(written_));
    } else if (questions_.empty() && !Open()) {
      writing_ = closed_ = true;
      stream_->WritesDone(Await(written_));
    }
  }

  const std::shared_ptr<Connection> connection_;
  const int64_t batch_bytes_;
  Event started_ = Bind(&Link::OnStarted);
  Event written_ = Bind(&Link::OnWritten);
  Event read_ = Bind(&Link::OnRead);
  Event finished_ = Bind(&Link::OnFinished);

  std::mutex mutex_;  // guards all below
  std::shared_ptr<Link> self_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<v1::AskRequest, v1::AskResponse>> stream_;
  v1::AskRequest request_;
  v1::AskResponse response_;
  grpc::Status status_;
  std::map<uint64_t, Question> questions_;  // unanswered
  std::vector<uint64_t> cancelled_;         // sent, and the peer has yet to hear of it
  std::vector<std::pair<Links::Done, Reply>> answered_;
  uint64_t last_id_ = 0;
  uint64_t last_sent_ = 0;
  int outstanding_ = 0;
  bool writing_ = true;
  bool closed_ = false;  // nothing more can be written
};

}  // namespace

struct Links::State {
  void Poll() {
    constexpr auto kPeriod = std::chrono::seconds(1);
    for (auto due = Clock::now() + kPeriod;;) {
      void* tag = nullptr;
      bool ok = false;
      const auto next = queue.AsyncNext(&tag, &ok, std::chrono::system_clock::now() + kPeriod);
      if (next == grpc::CompletionQueue::SHUTDOWN) return;
      if (next == grpc::CompletionQueue::GOT_EVENT) (*static_cast<Event*>(tag))(ok);
      if (Clock::now() < due) continue;
      Tend(/*stopping=*/false);
      due = Clock::now() + kPeriod;
    }
  }

  // Says whether no link is left.
  bool Tend(bool stopping) {
    const std::lock_guard lock(mutex);
    std::erase_if(newest, [&](const auto& entry) { return entry.second->Tend(stopping); });
    std::erase_if(replaced, [&](const auto& link) { return link->Tend(stopping); });
    return newest.empty() && replaced.empty();
  }

  const Options options;
  const std::string store_id;
  const int64_t max_message_bytes;
  grpc::CompletionQueue queue;

  std::mutex mutex;  // guards the next three, and is taken before a link's
  std::vector<std::shared_ptr<Connection>> connections{options.peers.size()};
  std::map<std::pair<uint32_t, std::string>, std::shared_ptr<Link>> newest;  // by shard and token
  std::vector<std::shared_ptr<Link>> replaced;

  std::thread poller{[this] { Poll(); }};
};

Links::Links(Options options, std::string store_id, int64_t max_message_bytes)
    : state_(new State{std::move(options), std::move(store_id), max_message_bytes}) {
  pthread_setname_np(state_->poller.native_handle(), "shard-links");
}

Links::~Links() {
  while (!state_->Tend(/*stopping=*/true)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  state_->queue.Shutdown();
  state_->poller.join();
}

int64_t Links::max_part_bytes() const { return state_->max_message_bytes - kMessageOverhead; }

std::function<void()> Links::Ask(uint32_t shard, const std::string& authorization,
                                 Clock::time_point deadline,
                                 std::shared_ptr<const std::string> part, Done done) {
  State& state = *state_;
  Link::Question question = {std::move(part), deadline, std::move(done)};
  const std::pair key(shard, authorization);
  std::shared_ptr<Link> link;
  uint64_t id = 0;
  while (id == 0) {
    std::unique_lock lock(state.mutex);
    std::shared_ptr<Link>& newest = state.newest[key];
    if (newest != nullptr && newest != link) {
      link = newest;
      lock.unlock();  // asking may write to a socket
      id = link->Ask(question);
      continue;
    }
    std::shared_ptr<Connection>& connection = state.connections[shard];
    if (connection == nullptr || !connection->Usable()) connection = Connect(state.options, shard);
    v1::AskRequest::Addressee addressee;
    addressee.set_protocol(kProtocol);
    addressee.set_shard(shard);
    addressee.set_shards(state.options.peers.size());
    addressee.set_store_id(state.store_id);
    if (newest != nullptr) state.replaced.push_back(newest);
    link = newest = std::make_shared<Link>(connection, std::move(addressee),
                                           std::min(kBatchBytes, max_part_bytes()));
    id = link->Start(authorization, state.queue, std::exchange(question, {}));
  }
  return [link, id] { link->Cancel(id); };
}

}  // namespace vecreduce::shard
