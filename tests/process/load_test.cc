// Far more calls than the server can take, and callers that keep giving up.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <deque>
#include <iostream>
#include <map>
#include <mutex>
#include <random>
#include <thread>

#include "grpcpp/generic/generic_stub.h"
#include "tests/support/grpc_calls.h"
#include "tests/support/relay.h"
#include "tests/support/server_process.h"
#include "tests/support/tensors.h"

namespace vecreduce::test::load_test {
namespace {

using enum absl::StatusCode;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

#ifdef __SANITIZE_ADDRESS__
constexpr bool kMemoryIsMeasurable = false;  // the sanitizer keeps freed memory in quarantine
#else
constexpr bool kMemoryIsMeasurable = true;
#endif

class Tally {
 public:
  void Add(const absl::Status& status) {
    const std::lock_guard lock(mutex_);
    if (counts_[status.code()]++ == 0) examples_[status.code()] = status;
  }

  int64_t operator[](absl::StatusCode code) {
    const std::lock_guard lock(mutex_);
    return counts_.contains(code) ? counts_[code] : 0;
  }

  void ExpectOnly(std::initializer_list<absl::StatusCode> codes) {
    for (const auto& [code, count] : counts_) {
      std::cout << "  " << code << ": " << count << '\n';
      EXPECT_NE(std::ranges::find(codes, code), codes.end()) << examples_[code];
    }
  }

 private:
  std::mutex mutex_;
  std::map<absl::StatusCode, int64_t> counts_;
  std::map<absl::StatusCode, absl::Status> examples_;
};

// Sends one search again and again, over four connections, from the calling thread.
class Searcher {
 public:
  explicit Searcher(const ServerProcess& server) {
    for (auto& stub : stubs_) stub = v1::ReductionService::NewStub(Connect(server.address()));
    *request_.mutable_queries() = Random(DType::kFloat32, {64, 256}, 2);
    *request_.mutable_corpus() = Named("corpus");
    request_.set_top_k(10);
  }

  // Starts a call whenever `due(started, open, seconds)`. Returns successes a second.
  double Run(Clock::duration length, const std::function<bool(int64_t, int64_t, double)>& due,
             Tally& tally) {
    const auto start = Clock::now();
    const auto seconds = [&] {
      return std::chrono::duration<double>(Clock::now() - start).count();
    };
    for (int64_t started = 0; Clock::now() < start + length; Collect(tally)) {
      for (; due(started, open_, seconds()); ++started) Start(*stubs_[started % stubs_.size()]);
    }
    while (open_ > 0) Collect(tally);
    return static_cast<double>(tally[kOk]) / seconds();
  }

 private:
  struct Call {
    Context context{2min};
    v1::SimilarityResponse response;
    grpc::Status status;
    std::unique_ptr<grpc::ClientAsyncResponseReader<v1::SimilarityResponse>> reader;
  };

  void Start(v1::ReductionService::Stub& stub) {
    auto* const call = new Call;
    call->reader = stub.AsyncSimilarity(&call->context, request_, &queue_);
    call->reader->Finish(&call->response, &call->status, call);
    ++open_;
  }

  void Collect(Tally& tally) {
    void* tag = nullptr;
    bool ok = false;
    const auto until = std::chrono::system_clock::now() + 5ms;
    if (queue_.AsyncNext(&tag, &ok, until) != grpc::CompletionQueue::GOT_EVENT) return;
    const std::unique_ptr<Call> call(static_cast<Call*>(tag));
    tally.Add(ToAbsl(call->status));
    --open_;
  }

  std::array<std::unique_ptr<v1::ReductionService::Stub>, 4> stubs_;
  v1::SimilarityRequest request_;
  grpc::CompletionQueue queue_;
  int64_t open_ = 0;
};

TEST(Overload, TenTimesTheCapacityTakesBoundedMemory_SLOW) {
  constexpr int64_t kQueueBytes = 256 << 20;
  const ServerProcess server({"--max_queue_bytes=" + std::to_string(kQueueBytes)});
  ASSERT_TRUE(
      IsOk(PutOne(Connect(server.address()), "corpus", Random(DType::kFloat16, {30'000, 256}, 1))));
  Searcher searcher(server);
  Tally calm;
  const double peak =
      searcher.Run(5s, [](int64_t, int64_t open, double) { return open < 4; }, calm);
  calm.ExpectOnly({kOk});  // refusals would take CPU time, and lower the peak
  const int64_t before = server.PeakMemoryBytes();

  Tally flood;
  const auto tenfold = [&](int64_t started, int64_t, double seconds) {
    return static_cast<double>(started) < 10 * peak * seconds;
  };
  const double served = searcher.Run(10s, tenfold, flood);
  const int64_t growth = server.PeakMemoryBytes() - before;
  std::cout << "  peak " << peak << " calls/s; offered ten times that, served " << served << " ("
            << 100 * served / peak << "%); peak memory grew by " << (growth >> 20) << " MiB\n";
  flood.ExpectOnly({kOk, kUnavailable});
  EXPECT_GT(flood[kUnavailable], flood[kOk]);
  if (kMemoryIsMeasurable) {
    EXPECT_LT(growth, 3 * kQueueBytes);
  }
}

TEST(Overload, AGibibyteOfRequestsAtOnceTakesBoundedMemory) {
  struct Call {
    Context context{2min};
    grpc::ByteBuffer reply;
    grpc::Status status;
    std::unique_ptr<grpc::GenericClientAsyncResponseReader> reader;
  };
  const ServerProcess server({"--max_queue_bytes=64MiB", "--max_message_bytes=8MiB"});
  const int64_t before = server.PeakMemoryBytes();
  const grpc::Slice request(ThreeFour(1 << 19).SerializeAsString());  // 4 MiB, shared by all calls
  grpc::GenericStub stub(Connect(server.address()));
  grpc::CompletionQueue queue;
  std::vector<Call> calls(256);
  for (Call& call : calls) {
    call.reader = stub.PrepareUnaryCall(&call.context, "/vecreduce.v1.ReductionService/Normalize",
                                        {&request, 1}, &queue);
    call.reader->StartCall();
    call.reader->Finish(&call.reply, &call.status, &call);
  }
  Tally tally;
  void* tag = nullptr;
  bool ok = false;
  for (size_t i = 0; i < calls.size() && queue.Next(&tag, &ok); ++i) {
    tally.Add(ToAbsl(static_cast<Call*>(tag)->status));
    static_cast<Call*>(tag)->reply.Clear();
  }
  const int64_t growth = server.PeakMemoryBytes() - before;
  std::cout << "  peak memory grew by " << (growth >> 20) << " MiB\n";
  // gRPC itself answers RESOURCE_EXHAUSTED if unfinished messages use up its quota.
  tally.ExpectOnly({kOk, kUnavailable, kResourceExhausted});
  EXPECT_GT(tally[kOk], 0);
  if (kMemoryIsMeasurable) {  // the queue, gRPC's quota, and what pools and the allocator keep
    EXPECT_LT(growth, int64_t{64 + 256 + 448} << 20);
  }
}

// One caller, whose calls mostly end early: by a deadline, a cancellation or a reset connection.
class Churner {
 public:
  Churner(const ServerProcess& server, unsigned seed, Tally& tally)
      : random_(seed),
        tally_(tally),
        relay_(server.address(), Relay::Fault::kReset,
               [cuts = std::mt19937(seed)]() mutable { return cuts() % 1'000'000; }) {}

  void Run(int calls) {
    for (int done = 0; done < calls; done += kAtOnce) {
      // A new channel connects at once, where one that has failed would back off.
      if (!channel_ || channel_->GetState(false) != GRPC_CHANNEL_READY) {
        channel_ = Connect(relay_.address());
        channel_->WaitForConnected(std::chrono::system_clock::now() + 200ms);
      }
      switch (Below(8)) {
        case 0:
          Streamed();
          break;
        case 1:
          for (int i = 0; i < kAtOnce; ++i) i % 2 == 0 ? Put() : Get();
          break;
        default:
          Unary();
      }
    }
  }

 private:
  static constexpr int kAtOnce = 10;

  int64_t Below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }
  int64_t Rows() { return Below(100) == 0 ? 40'000 : 1 + Below(500); }
  std::chrono::nanoseconds Timeout() { return Below(3) == 0 ? 20s : Below(5000) * 1us; }

  v1::NormalizeRequest Request(int64_t rows) {
    v1::NormalizeRequest request = ThreeFour(rows);
    if (Below(4) == 0) (*request.mutable_output()->mutable_store())["norms"] = "norms";
    return request;
  }

  void Unary() {
    struct Call {
      Call(std::chrono::nanoseconds timeout, int64_t rows) : context(timeout), rows(rows) {}
      Context context;
      int64_t rows;
      v1::NormalizeResponse response;
      grpc::Status status;
      std::unique_ptr<grpc::ClientAsyncResponseReader<v1::NormalizeResponse>> reader;
    };
    const auto stub = v1::ReductionService::NewStub(channel_);
    grpc::CompletionQueue queue;
    std::deque<Call> calls;
    for (int i = 0; i < kAtOnce; ++i) {
      Call& call = calls.emplace_back(Timeout(), Rows());
      call.reader = stub->AsyncNormalize(&call.context, Request(call.rows), &queue);
      call.reader->Finish(&call.response, &call.status, &call);
    }
    for (int i = 0; i < kAtOnce; ++i) {
      if (Below(2) == 0) calls[Below(kAtOnce)].context.TryCancel();
      void* tag = nullptr;
      bool ok = false;
      queue.Next(&tag, &ok);
      const Call& call = *static_cast<Call*>(tag);
      tally_.Add(call.status.ok() ? CheckThreeFour(call.response, call.rows) : ToAbsl(call.status));
    }
  }

  void Streamed() {
    TestStream stream(channel_);
    for (int i = 0; i < kAtOnce; ++i) {
      const int64_t rows = 1 + Below(500);
      stream.Send(rows, Request(rows));
    }
    for (int64_t left = Below(kAtOnce + 1); left > 0; --left) {
      const auto reply = stream.Receive();
      if (!reply.ok()) return tally_.Add(reply.status());
      tally_.Add(reply->has_error() ? ErrorIn(reply)
                                    : CheckThreeFour(reply->normalize(), reply->id()));
    }
  }

  void Put() {
    v1::PutRequest request;
    request.set_name("rows");
    *request.mutable_rows() = ThreeFour(Rows()).input();
    Context context(Timeout());
    tally_.Add(PutOne(channel_, context, request));
  }

  void Get() {
    v1::GetRequest request;
    request.set_name("rows");
    Context context(Timeout());
    const auto reader = v1::TensorService::NewStub(channel_)->Get(&context, request);
    if (Below(3) == 0) context.TryCancel();
    for (v1::GetResponse block; reader->Read(&block);) EXPECT_EQ(block.rows().floats(0), 3);
    tally_.Add(ToAbsl(reader->Finish()));
  }

  std::mt19937 random_;
  Tally& tally_;
  const Relay relay_;
  Channel channel_;
};

void Churn(int calls) {
  constexpr int kCallers = 4;
  ServerProcess server;
  ASSERT_TRUE(IsOk(PutOne(Connect(server.address()), "rows", ThreeFour().input())));
  Tally tally;
  {
    std::vector<std::jthread> callers;
    for (int seed = 0; seed < kCallers; ++seed) {
      callers.emplace_back([&, seed] { Churner(server, seed, tally).Run(calls / kCallers); });
    }
  }
  tally.ExpectOnly({kOk, kCancelled, kDeadlineExceeded, kUnavailable});
  for (const auto code : {kOk, kCancelled, kDeadlineExceeded, kUnavailable}) {
    EXPECT_GT(tally[code], 0) << code;
  }
  EXPECT_TRUE(Eventually([&] {
    return server.Metric("vecreduce_queue_bytes") == 0 &&
           server.Metric("grpc_server_started_total") == server.Metric("grpc_server_handled_total");
  }));
  EXPECT_TRUE(IsOk(CallThreeFour(Connect(server.address()))));
  EXPECT_EQ(server.Stop(), 0);  // a sanitizer's report makes it something else
  EXPECT_EQ(server.output().find("runtime error"), std::string::npos);
}

TEST(Churn, FourThousandCallsLeaveNothingBehind) { Churn(4000); }

TEST(Churn, AHundredThousandCallsLeaveNothingBehind_SLOW) { Churn(100'000); }

}  // namespace
}  // namespace vecreduce::test::load_test
