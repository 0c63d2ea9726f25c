// The C++ client of a vecreduce server.
//
//   absl::StatusOr<Client> client = Client::Connect("localhost:50051");
//   client->Put("docs", View(embeddings, {rows, 768}));
//   auto reply = client->Search(MakeTensor(query), Resident("docs"), 10);
//   auto rows = ToVector<int64_t>(reply->indices());
#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "vecreduce/options.h"  // IWYU pragma: export
#include "vecreduce/rpc.h"      // IWYU pragma: export
#include "vecreduce/stream.h"   // IWYU pragma: export
#include "vecreduce/table.h"    // IWYU pragma: export
#include "vecreduce/tensor.h"   // IWYU pragma: export

namespace vecreduce::client {
namespace internal {

class Poller;

std::string NewWriteId();

// One unary call, without its types.
struct Exchange {
  const char* method;
  const google::protobuf::Message* request;  // read before the call starts
  google::protobuf::Message* response;
  bool writes;
  std::string addendum;  // a serialized request, which the server merges into that one
};

}  // namespace internal

// The fields of PutRequest. By default, Put replaces the tensor.
struct PutOptions {
  bool append = false;
  std::optional<std::vector<int64_t>> at_rows;
  std::optional<int64_t> if_rows;
  // Omitted: it survives a restart, unless it has a `ttl` or the server keeps no data folder.
  std::optional<bool> persist;
  std::optional<absl::Duration> ttl;
  bool if_exists = false;  // so that an append does not start a tensor that is gone anew
  std::vector<std::string> columns;
  // The version in any TensorInfo of the tensor. NOT_FOUND if it has been deleted or replaced
  // since, so that rows never go to another tensor of its name. 0: no such condition.
  uint64_t if_not_replaced_since = 0;
  std::string write_id;  // omitted: a new one, which this call's retries share
  CallOptions call;
};

struct GetOptions {
  std::optional<std::vector<int64_t>> take;  // these rows alone, in this order
  uint64_t version = 0;                      // ABORTED unless the tensor is at this one; 0: any
  CallOptions call;
};

struct UpsertOptions {
  bool only_new = false;  // ALREADY_EXISTS if the table has one of the ids
  // Whether a new table survives a restart. Omitted: it does, if the server keeps a data folder.
  std::optional<bool> persist;
  std::string write_id;  // as in PutOptions
  CallOptions call;
};

struct UpdateOptions {
  std::string write_id;  // as in PutOptions
  CallOptions call;
};

// The fields of GetRowsRequest. By default, GetRows downloads the whole table.
struct GetRowsOptions {
  std::optional<v1::Column> ids;
  v1::Condition where;
  std::vector<std::string> columns;  // "id" always comes
  std::optional<int64_t> limit;
  std::string page_token;
  bool raw = false;  // all but text comes in `tensor`, as bytes
  CallOptions call;
};

// Thread-safe: share one, so that its calls share a connection. Errors carry the server's code and
// message. Messages may be as large as the server allows.
class Client {
 public:
  // `address` is HOST:PORT or any gRPC target. This checks the options and reads the TLS files; the
  // connection itself is made by the first call, and made again whenever it is lost.
  static absl::StatusOr<Client> Connect(const std::string& address, ClientOptions options = {});

  Client(Client&& other) noexcept;
  Client& operator=(Client&& other) noexcept;
  // Cancels what Async started and waits for the callbacks. Not to be run by one of them.
  ~Client();

  // Blocking calls.

  template <typename Request>
  Result<Request> Call(const Request& request, const CallOptions& options = {}) const {
    typename Rpc<Request>::Response response;
    absl::Status status = Run(MakeExchange(request, response), options);
    if (!status.ok()) return status;
    return response;
  }

#define VECREDUCE_METHOD(Name)                                                     \
  absl::StatusOr<v1::Name##Response> Name(const v1::Name##Request& request,        \
                                          const CallOptions& options = {}) const { \
    return Call(request, options);                                                 \
  }
  VECREDUCE_METHOD(Normalize)
  VECREDUCE_METHOD(ReduceByKey)
  VECREDUCE_METHOD(ArgMax)
  VECREDUCE_METHOD(Similarity)
  VECREDUCE_METHOD(Reduce)
  VECREDUCE_METHOD(Cluster)
  VECREDUCE_METHOD(ScoreFeatures)
#undef VECREDUCE_METHOD

  // Similarity with `top_k`: the k rows of `corpus` closest to each query.
  absl::StatusOr<v1::SimilarityResponse> Search(v1::Tensor queries, v1::Tensor corpus, int k,
                                                v1::Metric metric = v1::METRIC_COSINE,
                                                const CallOptions& options = {}) const;

  // The same among the rows of a table that match `where`. `corpus` is a ColumnOf that table.
  absl::StatusOr<v1::SimilarityResponse> Search(v1::Tensor queries, v1::Tensor corpus, int k,
                                                v1::Condition where,
                                                v1::Metric metric = v1::METRIC_COSINE,
                                                const CallOptions& options = {}) const;

  absl::StatusOr<v1::GetInfoResponse> GetInfo(const CallOptions& options = {}) const;

  // Asynchronous calls, for any request that Call takes. The request is not needed afterwards.

  // `done` runs exactly once, on a thread that all of this client's callbacks share. It may make
  // more calls, but must not wait on a future from Async.
  template <typename Request>
  void Async(const Request& request, Callback<Request> done,
             const CallOptions& options = {}) const {
    auto response = std::make_shared<typename Rpc<Request>::Response>();
    Start(MakeExchange(request, *response), options,
          [response, done = std::move(done)](const absl::Status& status) {
            if (!status.ok()) return done(status);
            done(std::move(*response));
          });
  }

  template <typename Request>
  std::future<Result<Request>> Async(const Request& request,
                                     const CallOptions& options = {}) const {
    return internal::ToFuture<Request>(
        [&](Callback<Request> done) { Async(request, std::move(done), options); });
  }

  // The stream may outlive the client. Only the timeout given here applies to it, and as a whole.
  absl::StatusOr<Stream> OpenStream(const CallOptions& options = {}) const;

  // Resident tensors.

  // Uploads rows of any total size, in blocks. All of them take effect, or none does.
  absl::StatusOr<v1::TensorInfo> Put(const std::string& name, const TensorView& rows,
                                     const PutOptions& options = {}) const;
  absl::StatusOr<v1::TensorInfo> Put(const std::string& name, const v1::Tensor& rows,
                                     const PutOptions& options = {}) const;

  // For rows that are not all in memory: uploads block(0) to block(count - 1). A retry asks for
  // them again from 0. An error from `block` ends the upload and changes nothing.
  using BlockSource = std::function<absl::StatusOr<v1::Tensor>(int64_t index)>;
  absl::StatusOr<v1::TensorInfo> PutBlocks(const std::string& name, int64_t count,
                                           const BlockSource& block,
                                           const PutOptions& options = {}) const;

  absl::StatusOr<v1::Tensor> Get(const std::string& name, const GetOptions& options = {}) const;

  // Hands over the rows block by block. An error from `sink` ends the download.
  using BlockSink = std::function<absl::Status(v1::Tensor block)>;
  absl::Status GetBlocks(const std::string& name, const BlockSink& sink,
                         const GetOptions& options = {}) const;

  // Each runs on a thread of its own, for which the future waits when it is destroyed.
  // The memory that `rows` views must last until then; the client need not.
  std::future<absl::StatusOr<v1::TensorInfo>> PutAsync(std::string name, TensorView rows,
                                                       PutOptions options = {}) const;
  std::future<absl::StatusOr<v1::Tensor>> GetAsync(std::string name, GetOptions options = {}) const;

  absl::StatusOr<std::vector<v1::TensorInfo>> List(const CallOptions& options = {}) const;
  absl::Status Delete(const std::string& name, const CallOptions& options = {}) const;

  // Tables. Each write takes effect wholly or not at all, and may be of any size.

  // Adds rows, each in place of any row with its id. The first upsert makes the table.
  absl::StatusOr<v1::TableInfo> Upsert(const std::string& table, const Rows& rows,
                                       const UpsertOptions& options = {}) const;
  // Changes these columns of rows that exist, and keeps their others.
  absl::StatusOr<v1::TableInfo> Update(const std::string& table, const Rows& rows,
                                       const UpdateOptions& options = {}) const;

  // Each returns how many rows there were.
  absl::StatusOr<int64_t> DeleteRows(const std::string& table, v1::Column ids,
                                     const CallOptions& options = {}) const;
  absl::StatusOr<int64_t> DeleteRows(const std::string& table, v1::Condition where,
                                     const CallOptions& options = {}) const;
  absl::StatusOr<int64_t> CountRows(const std::string& table, v1::Condition where = {},
                                    const CallOptions& options = {}) const;

  // The reply's blocks, joined.
  absl::StatusOr<v1::GetRowsResponse> GetRows(const std::string& table,
                                              const GetRowsOptions& options = {}) const;

  absl::StatusOr<std::vector<v1::TableInfo>> ListTables(const CallOptions& options = {}) const;
  absl::Status DropTable(const std::string& table, const CallOptions& options = {}) const;

 private:
  explicit Client(std::shared_ptr<const internal::Connection> connection);

  template <typename Request>
  static internal::Exchange MakeExchange(const Request& request,
                                         google::protobuf::Message& response) {
    internal::Exchange exchange{Rpc<Request>::kMethod, &request, &response,
                                internal::Writes(request)};
    if (!exchange.writes) return exchange;
    Request with_id;  // apart from `request`, which may be too large to copy
    if constexpr (requires { request.output(); }) {
      if (request.output().write_id().empty())
        with_id.mutable_output()->set_write_id(internal::NewWriteId());
    } else if constexpr (requires { request.write_id(); }) {
      if (request.write_id().empty()) with_id.set_write_id(internal::NewWriteId());
    }
    exchange.addendum = with_id.SerializeAsString();
    return exchange;
  }

  absl::Status Run(const internal::Exchange& exchange, const CallOptions& options) const;
  void Start(const internal::Exchange& exchange, const CallOptions& options,
             std::function<void(const absl::Status&)> done) const;

  std::shared_ptr<const internal::Connection> connection_;
  std::unique_ptr<internal::Poller> poller_;
};

}  // namespace vecreduce::client
