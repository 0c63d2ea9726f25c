// Which calls go to all shards, and at which version of their table.
#include "server/service/shards.h"

#include <algorithm>
#include <future>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "server/api/column_reader.h"
#include "server/api/names.h"
#include "server/api/row_finder.h"
#include "server/api/tensor_codec.h"
#include "server/shard/scatter.h"
#include "server/store/store.h"
#include "server/table/tables.h"

namespace vecreduce::shard {
namespace {

using google::protobuf::Message;
using service::Caller;

// Each attempt begins at the newest version, which the shards keep for seconds.
constexpr int kMostAttempts = 5;

absl::Status FallsBehind() {
  return absl::UnavailableError(
      "a shard lacks the version of the table that this call reads: the table was dropped or "
      "compacted just now, or the shard lags far behind; retry");
}

template <typename Request, typename Response>
class Job final : public service::SpreadJob {
 public:
  // `version` is the one that the request insists on, or 0.
  Job(Cluster& cluster, const Caller& caller, batch::Ticket& ticket, const Request& request,
      std::string table, uint64_t version)
      : cluster_(cluster),
        scatter_(cluster, caller, cancelled, ticket),
        request_(&request),
        table_(std::move(table)),
        version_(version) {}

  // A request of its own, in place of the caller's.
  Request& Copy() {
    request_ = &copy_.emplace(*request_);
    return *copy_;
  }

  // Chooses the version.
  absl::Status Prepare() {
    auto& tables = cluster_.service().store(scatter_.caller()).tables();
    VR_ASSIGN_OR_RETURN(const table::Pin table, tables.Find(table_, version_));
    VR_ASSIGN_OR_RETURN(merge_, MergeOf(*request_, *table, cluster_.shards(), response_));
    return absl::OkStatus();
  }

  void Start(const ops::Submission& from) override {
    submission = from;
    Attempt();
  }

  void TakeReply(Message& response) const override {
    static_cast<Response&>(response) = std::move(response_);
  }

 private:
  void Attempt() {
    scatter_.Run(*merge_, [this](const absl::Status& outcome) {
      if (!absl::IsAborted(outcome) || version_ != 0) return End(outcome);
      if (++attempts_ == kMostAttempts) return End(FallsBehind());
      cluster_.CountRestart();
      cluster_.service().CatchUp([this](absl::Status ready) {
        if (ready.ok()) ready = Prepare();
        ready.ok() ? Attempt() : End(ready);
      });
    });
  }

  void End(const absl::Status& outcome) {
    merge_.reset();
    status = outcome;
    lookup_bytes = static_cast<int64_t>(response_.ByteSizeLong());
    void* const tag = submission.tag;
    submission.receiver->Finished({&tag, 1});
  }

  Cluster& cluster_;
  Scatter scatter_;
  const Request* request_;
  std::optional<Request> copy_;
  const std::string table_;
  const uint64_t version_;
  mutable Response response_;
  std::unique_ptr<Merge> merge_;
  int attempts_ = 0;
};

// Waits for the status that `start` is to pass on.
template <typename Start>
absl::Status Await(const Start& start) {
  const auto outcome = std::make_shared<std::promise<absl::Status>>();
  start([outcome](const absl::Status& status) { outcome->set_value(status); });
  return outcome->get_future().get();
}

// For the sessions of tables, whose threads may wait.
class Finder final : public api::RowFinder {
 public:
  Finder(Cluster& cluster, const Caller& caller, bool downloads)
      : cluster_(cluster), caller_(caller), downloads_(downloads) {}

  absl::StatusOr<table::Found> Find(const table::Pin& table, const v1::Condition& where,
                                    const table::Question& question) override {
    const int64_t part_bytes = std::min<int64_t>(cluster_.max_part_bytes() / 4, 1 << 20);
    table::Found found;
    VR_RETURN_IF_ERROR(
        Run(*MergeOf(where, question, part_bytes, *table, cluster_.shards(), found)));
    return found;
  }

  absl::StatusOr<int64_t> Count(const table::Pin& table, const v1::Condition& where) override {
    int64_t count = 0;
    VR_RETURN_IF_ERROR(Run(*MergeOf(where, *table, cluster_.shards(), count)));
    return count;
  }

  absl::Status CheckRoom(const std::string& table, std::span<const table::Growth> growth) override {
    const std::unique_ptr<Merge> merge = MergeOf(table, growth);
    return merge ? Run(*merge) : absl::OkStatus();
  }

 private:
  absl::Status Run(Merge& merge) {
    service::Service& service = cluster_.service();
    VR_ASSIGN_OR_RETURN(ticket_, service.Admit(caller_, service::kCallBytes));
    if (!scatter_) scatter_.emplace(cluster_, caller_, caller_.cancelled, ticket_);
    if (downloads_) scatter_->TakeLeases();
    const absl::Status status = Await([&](const auto& done) { scatter_->Run(merge, done); });
    ticket_ = {};
    return absl::IsAborted(status) ? FallsBehind() : status;
  }

  Cluster& cluster_;
  const Caller& caller_;
  const bool downloads_;
  batch::Ticket ticket_;
  std::optional<Scatter> scatter_;
};

// The session of a method with one request, which begins anew if a shard lacks its version.
class Restarting final : public api::Session {
 public:
  Restarting(Cluster& cluster, const service::Method& method, api::SessionContext context)
      : cluster_(cluster), method_(method), context_(std::move(context)) {}

  absl::Status Take(const Message& request) override {
    for (int attempt = 1;; ++attempt) {
      session_ = method_.open(context_);
      absl::Status status = session_->Take(request);
      if (status.ok() || status != FallsBehind() || attempt == kMostAttempts) return status;
      session_.reset();
      cluster_.CountRestart();
      VR_RETURN_IF_ERROR(Await([&](const auto& done) { cluster_.service().CatchUp(done); }));
    }
  }

  absl::StatusOr<bool> Reply(Message& response) override { return session_->Reply(response); }

 private:
  Cluster& cluster_;
  const service::Method& method_;
  const api::SessionContext context_;
  std::unique_ptr<api::Session> session_;
};

class AllShards final : public service::Shards {
 public:
  AllShards(service::Service& service, Options options) : cluster_(service, std::move(options)) {}

  api::Decoded Decode(const Message& request, const Caller& caller, bool may_block,
                      batch::Ticket& ticket) override {
    std::vector<const v1::Tensor*> columns;
    api::ForEachTensor(request, [&](const v1::Tensor& tensor, absl::string_view /*field*/) {
      if (api::IsColumn(tensor)) columns.push_back(&tensor);
    });
    if (columns.empty()) return nullptr;
    for (const v1::Tensor* column : columns) {
      if (!column->table().empty() && !column->column().empty()) continue;
      return api::Invalid("a tensor has only one of table and column; a column needs both");
    }
    const std::string& table = columns.front()->table();
    uint64_t version = 0;
    for (const v1::Tensor* column : columns) {
      if (column->table() != table) {
        return Refused("a call with columns of several tables", "get one's rows, and send them");
      }
      version = std::max(version, column->version());
    }
    const auto spread = [&]<typename Request, typename Response>(const Request& typed,
                                                                 const Response&) -> api::Decoded {
      if (!typed.output().store().empty()) {
        return Refused("output.store", "take the reply, and upload what you need of it");
      }
      auto job =
          std::make_unique<Job<Request, Response>>(cluster_, caller, ticket, typed, table, version);
      if constexpr (std::is_same_v<Request, v1::SimilarityRequest>) {
        if (!typed.queries().name().empty()) {
          if (!may_block) return api::WouldBlock();
          VR_RETURN_IF_ERROR(Download(*job->Copy().mutable_queries(), caller, ticket));
        }
      }
      VR_RETURN_IF_ERROR(job->Prepare());
      return job;
    };
    if (const auto* search = dynamic_cast<const v1::SimilarityRequest*>(&request)) {
      return spread(*search, v1::SimilarityResponse::default_instance());
    }
    if (const auto* groups = dynamic_cast<const v1::ReduceByKeyRequest*>(&request)) {
      return spread(*groups, v1::ReduceByKeyResponse::default_instance());
    }
    if (const auto* best = dynamic_cast<const v1::ArgMaxRequest*>(&request)) {
      return spread(*best, v1::ArgMaxResponse::default_instance());
    }
    return Refused(cluster_.service().MethodFor(request).descriptor->name(),
                   "use Similarity, ReduceByKey or ArgMax, or get the rows and send them");
  }

  std::unique_ptr<api::Session> Open(const service::Method& method, api::SessionContext context,
                                     const Caller& caller) override {
    context.finder =
        std::make_shared<Finder>(cluster_, caller, method.descriptor->server_streaming());
    if (method.descriptor->client_streaming()) return method.open(context);
    return std::make_unique<Restarting>(cluster_, method, std::move(context));
  }

  absl::Status CheckAddressee(const v1::AskRequest::Addressee& addressee) const override {
    const uint32_t index = cluster_.options().index;
    if (addressee.protocol() != kProtocol) {
      return absl::FailedPreconditionError(
          absl::StrCat("it runs version ", service::Version(), ", whose shards talk differently"));
    }
    if (addressee.shard() != index || std::cmp_not_equal(addressee.shards(), cluster_.shards())) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "it runs with --shard=%d/%d; check --shard and --peers", index, cluster_.shards()));
    }
    if (addressee.store_id() != cluster_.service().info().store_id()) {
      return absl::FailedPreconditionError("it has another --database");
    }
    return absl::OkStatus();
  }

  std::shared_ptr<service::PartCall> Answer(const Caller& caller,
                                            std::shared_ptr<const std::string> part,
                                            service::PartCall::Done done) override {
    return cluster_.parts().Answer(caller, std::move(part), std::move(done));
  }

 private:
  // Makes a resident tensor a sent one. Another shard may lack it, or have another of its name.
  absl::Status Download(v1::Tensor& tensor, const Caller& caller, batch::Ticket& ticket) {
    service::Service& service = cluster_.service();
    v1::GetRequest get;
    get.set_name(tensor.name());
    get.set_raw(true);
    get.set_version(tensor.version());
    if (tensor.has_take()) *get.mutable_take() = tensor.take();
    const auto session = service.OpenSession(service.MethodFor(get), caller);
    VR_RETURN_IF_ERROR(session->Take(get));
    v1::Tensor all;
    for (bool more = true; more;) {
      v1::GetResponse block;
      VR_ASSIGN_OR_RETURN(more, session->Reply(block));
      const v1::Tensor& rows = block.rows();
      if (std::ssize(all.data()) + std::ssize(rows.data()) > cluster_.max_part_bytes()) {
        return absl::ResourceExhaustedError(
            "the queries go to every shard, so they must fit --max_message_bytes; take fewer");
      }
      VR_RETURN_IF_ERROR(service::Resize(ticket, ticket.bytes() + 3 * std::ssize(rows.data())));
      if (all.shape().empty()) {
        all = rows;
      } else {
        all.set_shape(0, all.shape(0) + rows.shape(0));
        all.mutable_data()->append(rows.data());
      }
    }
    if (tensor.dtype() != v1::DATA_TYPE_UNSPECIFIED && tensor.dtype() != all.dtype()) {
      return absl::InvalidArgumentError("queries.dtype is not that of the tensor; leave it out");
    }
    all.clear_version();
    if (!tensor.shape().empty()) *all.mutable_shape() = tensor.shape();
    all.set_column_major(tensor.column_major());
    tensor = std::move(all);
    return absl::OkStatus();
  }

  Cluster cluster_;
};

}  // namespace

std::unique_ptr<service::Shards> Join(service::Service& service, Options options) {
  return std::make_unique<AllShards>(service, std::move(options));
}

}  // namespace vecreduce::shard
