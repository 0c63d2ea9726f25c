// A gRPC server that does nothing: the ceiling for vecreduce-server's serving figures.
//
// It has the same settings and threads, and answers every call of ReductionService with bytes made
// in advance. It parses no request, watches for no cancellation and counts nothing.
//
// With --scan_time it is the ceiling for searches: a server whose only cost is the card's time.
#include <sys/prctl.h>

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <iostream>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/time/time.h"
#include "google/protobuf/io/coded_stream.h"
#include "grpcpp/alarm.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/grpcpp.h"
#include "server/device/device.h"
#include "server/engine/limits.h"
#include "server/grpc/grpc_settings.h"
#include "server/grpc/serialization.h"
#include "server/program/preflight.h"
#include "vecreduce/v1/reduction.grpc.pb.h"

ABSL_FLAG(std::string, listen, "127.0.0.1:50051", "HOST:PORT. Port 0 picks a free one.");
ABSL_FLAG(int64_t, reply_bytes, 3096, "The size of every reply, to within a few bytes.");
ABSL_FLAG(
    absl::Duration, scan_time, absl::ZeroDuration(),
    "Pretend to scan back to back. A call waits for the next scan, and is answered as that ends.");
ABSL_FLAG(int, rpc_threads, 0, "0: as many as vecreduce-server has.");

namespace vecreduce {
namespace {

constexpr int kStreamMethod = 7;  // the unary operations come before it

class NullService final : public v1::ReductionService::Service {
 public:
  NullService() {
    for (int method = 0; method <= kStreamMethod; ++method) MarkMethodRaw(method);
  }
  using grpc::Service::RequestAsyncBidiStreaming;
  using grpc::Service::RequestAsyncUnary;
};

struct NullServer {
  NullService service;
  std::vector<std::unique_ptr<grpc::ServerCompletionQueue>> queues;
  std::chrono::nanoseconds scan_time = absl::ToChronoNanoseconds(absl::GetFlag(FLAGS_scan_time));
  grpc::Slice unary_reply;   // every response has a tensor as its first field
  grpc::Slice stream_reply;  // all but the id
};

struct Handler {
  virtual ~Handler() = default;
  virtual void Handle(bool ok) = 0;
};

// The answers that this thread holds back, with --scan_time.
thread_local std::vector<std::function<void()>> waiting;
thread_local std::vector<std::function<void()>> scanning;

template <typename Answer>
void AfterScan(const NullServer& server, Answer answer) {
  if (server.scan_time.count() == 0) return answer();
  waiting.emplace_back(answer);
}

class EndOfScan final : public Handler {
 public:
  explicit EndOfScan(grpc::ServerCompletionQueue* queue) {
    const std::lock_guard lock(mutex_);
    alarm_.Set(queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), this);
    alarm_.Cancel();  // which queues the event at once
  }

  void Handle(bool /*ok*/) override {
    for (const auto& answer : std::exchange(scanning, std::exchange(waiting, {}))) answer();
    {
      const std::lock_guard constructed(mutex_);
    }
    delete this;
  }

 private:
  std::mutex mutex_;
  grpc::Alarm alarm_;
};

[[noreturn]] void ScanForever(NullServer& server) {
  prctl(PR_SET_TIMERSLACK, 1);
  for (auto end = std::chrono::steady_clock::now();;) {
    std::this_thread::sleep_until(end += server.scan_time);
    for (const auto& queue : server.queues) new EndOfScan(queue.get());
  }
}

class Unary final : public Handler {
 public:
  Unary(NullServer& server, int method, grpc::ServerCompletionQueue* queue)
      : server_(server), method_(method), queue_(queue) {
    server.service.RequestAsyncUnary(method, &context_, &request_, &writer_, queue, queue, this);
  }

  void Handle(bool ok) override {
    if (!ok || std::exchange(answered_, true)) {
      delete this;
      return;
    }
    new Unary(server_, method_, queue_);
    AfterScan(server_, [this] {
      writer_.Finish(grpc::ByteBuffer(&server_.unary_reply, 1), grpc::Status::OK, this);
    });
  }

 private:
  NullServer& server_;
  const int method_;
  grpc::ServerCompletionQueue* const queue_;
  grpc::ServerContext context_;
  grpc::ByteBuffer request_;
  grpc::ServerAsyncResponseWriter<grpc::ByteBuffer> writer_{&context_};
  bool answered_ = false;
};

// Reads and writes side by side, and lets waiting replies share a packet, as the real one does.
class Stream final {
 public:
  Stream(NullServer& server, size_t queue) : server_(server), queue_(queue % server.queues.size()) {
    grpc::ServerCompletionQueue* const own = server.queues[queue_].get();
    server.service.RequestAsyncBidiStreaming(kStreamMethod, &context_, &stream_, own, own,
                                             &arrived_);
  }

 private:
  template <void (Stream::*kMethod)(bool)>
  struct On final : Handler {
    explicit On(Stream* stream) : stream(stream) {}
    void Handle(bool ok) override { (stream->*kMethod)(ok); }
    Stream* stream;
  };

  void Arrived(bool ok) {
    if (!ok) return Finished(ok);
    new Stream(server_, queue_ + 1);
    stream_.SendInitialMetadata(&written_);
    stream_.Read(&request_, &read_);
  }

  void Read(bool ok) {
    reading_ = ok;
    if (!ok) {
      if (!writing_) Written(true);
      return;
    }
    const uint64_t id = rpc::PeekVarint(request_, v1::StreamRequest::kIdFieldNumber);
    stream_.Read(&request_, &read_);
    ++held_back_;
    AfterScan(server_, [this, id] {
      --held_back_;
      ids_.push_back(id);
      if (!writing_) Written(true);
    });
  }

  void Written(bool /*ok*/) {
    writing_ = !ids_.empty();
    if (!writing_) {
      if (!reading_ && held_back_ == 0) stream_.Finish(grpc::Status::OK, &finished_);
      return;
    }
    using google::protobuf::io::CodedOutputStream;
    uint8_t id[11] = {v1::StreamResponse::kIdFieldNumber << 3};
    const uint8_t* const end = CodedOutputStream::WriteVarint64ToArray(ids_.front(), id + 1);
    ids_.pop_front();
    const grpc::Slice parts[] = {grpc::Slice(id, end - id), server_.stream_reply};
    grpc::WriteOptions options;
    if (!ids_.empty()) options.set_buffer_hint();
    stream_.Write(grpc::ByteBuffer(parts, 2), options, &written_);
  }

  void Finished(bool /*ok*/) { delete this; }

  NullServer& server_;
  const size_t queue_;
  grpc::ServerContext context_;
  rpc::RawStream stream_{&context_};
  grpc::ByteBuffer request_;
  std::deque<uint64_t> ids_;
  int held_back_ = 0;
  bool reading_ = true;
  bool writing_ = true;  // the headers, at first
  On<&Stream::Arrived> arrived_{this};
  On<&Stream::Read> read_{this};
  On<&Stream::Written> written_{this};
  On<&Stream::Finished> finished_{this};
};

void MakeReplies(NullServer& server, int64_t bytes) {
  v1::StreamResponse reply;
  reply.mutable_normalize()->mutable_normalized()->mutable_data()->resize(bytes);
  server.unary_reply = grpc::Slice(reply.normalize().SerializeAsString());
  server.stream_reply = grpc::Slice(reply.SerializeAsString());
}

void Poll(NullServer& server, grpc::ServerCompletionQueue* queue) {
  constexpr int kWaitingCalls = 8;
  for (int i = 0; i < kStreamMethod * kWaitingCalls; ++i) {
    new Unary(server, i % kStreamMethod, queue);
  }
  void* tag = nullptr;
  for (bool ok = false; queue->Next(&tag, &ok);) static_cast<Handler*>(tag)->Handle(ok);
}

int Serve() {
  NullServer server;
  MakeReplies(server, absl::GetFlag(FLAGS_reply_bytes));
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  rpc::ApplyGrpcSettings(builder, Limits().max_message_bytes, device::HostMemoryBytes() / 4);
  const std::string address = absl::GetFlag(FLAGS_listen);
  int port = 0;
  builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port);
  builder.RegisterService(&server.service);
  int threads = absl::GetFlag(FLAGS_rpc_threads);
  if (threads <= 0) threads = rpc::DefaultRpcThreads(device::HostCores());
  for (int i = 0; i < threads; ++i) server.queues.push_back(builder.AddCompletionQueue());
  const std::unique_ptr<grpc::Server> running = builder.BuildAndStart();
  if (!running) return 1;

  new Stream(server, 0);
  std::vector<std::jthread> pollers;  // they run until a signal ends the process
  for (const auto& queue : server.queues) pollers.emplace_back(Poll, std::ref(server), queue.get());
  std::cerr << "ready: listen=" + WithPort(address, port) + "\n";
  if (server.scan_time.count() > 0) ScanForever(server);
  return 0;
}

}  // namespace
}  // namespace vecreduce

int main(int argc, char** argv) {
  vecreduce::rpc::TuneProcess();
  absl::ParseCommandLine(argc, argv);
  return vecreduce::Serve();
}
