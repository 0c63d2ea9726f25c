#include "server/service/service.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/api/column_reader.h"
#include "server/api/names.h"
#include "server/api/tensor_codec.h"
#include "server/device/error.h"
#include "server/service/call_log.h"
#include "server/service/options.h"
#include "server/service/shards.h"
#include "server/service/tokens.h"
#include "server/table/tables.h"

namespace vecreduce::service {
namespace {

constexpr absl::string_view kTurnedAway = "vecreduce/turned-away";

absl::Status TurnedAway(absl::Status status) {
  if (absl::IsUnavailable(status)) status.SetPayload(kTurnedAway, {});
  return status;
}

// A card's memory goes to resident tensors and to calls, with a little left for the driver. Calls
// also take host memory, and on the CPU so does everything.
Limits WithDefaults(Limits limits, const device::Device& device) {
  const int64_t host = device::HostMemoryBytes();
  const int64_t memory = device.memory_bytes();
  if (limits.max_queue_bytes == 0) {
    limits.max_queue_bytes = device.on_gpu() ? std::min(host / 4, memory / 6) : host / 4;
  }
  if (limits.max_resident_bytes == 0) {
    limits.max_resident_bytes = device.on_gpu() ? memory / 5 * 4 : host / 2;
  }
  return limits;
}

void AddSeries(const store::SharedDatabase& database, metrics::Metrics& metrics) {
  metrics.AddGauge("vecreduce_database_up", "Whether the server can use its database.", {},
                   [&database] { return int64_t{database.health().reachable}; });
  metrics.AddGauge("vecreduce_database_lag_seconds",
                   "Time since the server last knew that it had every write.", {},
                   [&database] { return database.health().lag / std::chrono::seconds(1); });
  metrics.AddGauge("vecreduce_database_absent", "Tensors and tables that the server lacks.", {},
                   [&database] { return database.health().absent; });
  metrics.AddCounter("vecreduce_database_reloads_total", "Times that all was loaded anew.", {},
                     [&database] { return database.health().reloads; });
}

// Waits for one job, and passes on its caller's cancellation.
class Waiter final : public ops::Receiver {
 public:
  void Finished(std::span<void* const> /*tags*/) override {
    const std::lock_guard lock(mutex_);
    finished_ = true;
    changed_.notify_one();
  }

  void Await(ops::Job& job, const Caller& caller) {
    std::unique_lock lock(mutex_);
    while (!changed_.wait_for(lock, std::chrono::milliseconds(20), [&] { return finished_; })) {
      if (caller.cancelled) job.cancelled = true;
    }
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool finished_ = false;
};

// The session of a caller who lacks the right.
class Refusal final : public api::Session {
 public:
  explicit Refusal(absl::string_view why) : status_(absl::PermissionDeniedError(why)) {}

  absl::Status Take(const google::protobuf::Message& /*request*/) override { return status_; }
  absl::StatusOr<bool> Reply(google::protobuf::Message& /*response*/) override { return status_; }

 private:
  const absl::Status status_;
};

}  // namespace

const char* Version() { return VECREDUCE_VERSION; }

bool IsTurnedAway(const absl::Status& status) { return status.GetPayload(kTurnedAway).has_value(); }

absl::Status Resize(batch::Ticket& ticket, int64_t bytes) {
  if (bytes > ticket.bytes()) return TurnedAway(ticket.Grow(bytes - ticket.bytes()));
  if (ticket.bytes() - bytes > 8 * kCallBytes) ticket.ShrinkTo(bytes);
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Service>> Service::Open(Options options) {
  std::unique_ptr<Tokens> tokens;
  if (!options.token_file.empty()) {
    VR_ASSIGN_OR_RETURN(tokens, Tokens::Open(options.token_file));
  }
  VR_ASSIGN_OR_RETURN(auto device, device::Device::Open(options.device));
  options.limits = WithDefaults(options.limits, *device);
  options.store.max_resident_bytes = options.limits.max_resident_bytes;
  options.store.make_tables = table::Tables::Make;
  VR_ASSIGN_OR_RETURN(auto namespaces, store::Namespaces::Open(options.store, *device));
  try {
    return std::unique_ptr<Service>(new Service(std::move(options), std::move(device),
                                                std::move(namespaces), std::move(tokens)));
  } catch (const device::Error& error) {
    return absl::UnavailableError(absl::StrCat("cannot set up the device: ", error.what()));
  }
}

Service::Service(Options options, std::unique_ptr<device::Device> device,
                 std::unique_ptr<store::Namespaces> namespaces, std::unique_ptr<Tokens> tokens)
    : limits_(options.limits),
      device_(std::move(device)),
      namespaces_(std::move(namespaces)),
      default_store_(namespaces_->Of("")),
      admission_(limits_.max_queue_bytes),
      metrics_(*device_, Version()),
      methods_(AllMethods(metrics_)),
      log_(options.log_calls ? std::make_unique<CallLog>(metrics_, options.access_log) : nullptr),
      tokens_(std::move(tokens)) {
  if (tokens_) tokens_->Enforce(*namespaces_, admission_, metrics_);
  info_.set_version(Version());
  info_.set_backend(AbslUnparseFlag(device_->backend()));
  info_.set_device(device_->name());
  info_.set_store_id(default_store_.id());
  auto& limits = *info_.mutable_limits();
  limits["max_message_bytes"] = limits_.max_message_bytes;
  limits["max_queue_bytes"] = limits_.max_queue_bytes;
  limits["max_resident_bytes"] = limits_.max_resident_bytes;
  limits["max_k"] = limits_.max_k;
  limits["max_cluster_rows"] = limits_.max_cluster_rows;
  limits["max_batch_requests"] = options.engine.max_batch_requests;

  metrics_.AddGauge("vecreduce_resident_bytes", "Memory of resident tensors.", {},
                    [this] { return namespaces_->resident_bytes(); });
  metrics_.AddGauge("vecreduce_sketch_bytes", "Spare memory that holds sketches of tensors.", {},
                    [this] { return namespaces_->derived().bytes(); });
  metrics_.AddGauge("vecreduce_queue_bytes", "Memory of admitted calls.", {},
                    [this] { return admission_.used_bytes(); });
  for (const char* flag : {"max_queue_bytes", "max_resident_bytes"}) {
    metrics_.AddGauge("vecreduce_limit_bytes", "Limits, by the flag that sets each.",
                      {{"flag", flag}}, [bytes = limits[flag]] { return bytes; });
  }

  if (const auto* database = namespaces_->shared_database()) AddSeries(*database, metrics_);

  options.engine.on_device_lost = [this, tell_owner = options.engine.on_device_lost](auto& why) {
    Enter(Phase::kDeviceLost);
    if (tell_owner) tell_owner(why);
  };
  engine_ =
      std::make_unique<engine::Engine>(*device_, namespaces_->derived(), metrics_, options.engine);
}

Service::~Service() = default;

const Method& Service::MethodFor(const Message& request) const {
  return *std::ranges::find(methods_, request.GetDescriptor(),
                            [](const Method& method) { return method.descriptor->input_type(); });
}

absl::Status Service::Call(const Message& request, Message& response, const Caller& caller) {
  const Method& method = MethodFor(request);
  const auto start = batch::Clock::now();
  method.calls->started.Add();
  response.Clear();
  absl::Status status = [&]() -> absl::Status {
    if (response.GetDescriptor() != method.descriptor->output_type() || !method.HasOneReply()) {
      return absl::UnimplementedError(absl::StrCat("no call takes one ", request.GetTypeName(),
                                                   " and gives one ", response.GetTypeName()));
    }
    VR_ASSIGN_OR_RETURN(batch::Ticket ticket, Admit(method, caller));
    return Answer(method, request, response, caller, ticket);
  }();
  Subject subject;
  NoteSubject(request, subject);
  Record(method, caller, subject, status.code(), batch::Clock::now() - start);
  return status;
}

absl::Status Service::Answer(const Method& method, const Message& request, Message& response,
                             const Caller& caller, batch::Ticket& ticket) {
  // Lists may be converted to a type twice as wide.
  const api::ParseCost cost{3 * static_cast<int64_t>(request.SpaceUsedLong()), /*known=*/false};
  VR_RETURN_IF_ERROR(Counted(Resize(ticket, kCallBytes + cost.bytes)));
  if (MustCatchUp(method, &request)) {
    VR_RETURN_IF_ERROR(
        namespaces_->shared_database()->AwaitCatchUp([&] { return caller.Wanted(); }));
  }

  if (method.open != nullptr) {
    VR_RETURN_IF_ERROR(caller.Wanted());
    VR_RETURN_IF_ERROR(api::CheckKnown(request));
    const std::unique_ptr<api::Session> session = OpenSession(method, caller);
    VR_RETURN_IF_ERROR(Counted(session->Take(request)));
    return Counted(WholeReply(method, *session, response, caller, ticket));
  }

  auto start = batch::Clock::now();
  const api::Decoded job = Decode(method, request, cost, limits_.max_message_bytes, caller, ticket);
  method.operation->decode.Observe(batch::Clock::now() - start);
  VR_RETURN_IF_ERROR(job.status());
  Waiter waiter;
  Submit(**job, {method.operation, &ticket, &waiter});
  waiter.Await(**job, caller);
  start = batch::Clock::now();
  VR_RETURN_IF_ERROR(Encode(**job, caller, response));
  method.operation->encode.Observe(batch::Clock::now() - start);
  return absl::OkStatus();
}

absl::Status Service::WholeReply(const Method& method, api::Session& session, Message& response,
                                 const Caller& caller, batch::Ticket& ticket) const {
  VR_ASSIGN_OR_RETURN(bool more, session.Reply(response));
  const auto limit = static_cast<size_t>(limits_.max_message_bytes);
  for (size_t bytes = more ? response.ByteSizeLong() : 0; more;) {
    VR_RETURN_IF_ERROR(caller.Wanted());
    const std::unique_ptr<Message> block(response.New());
    VR_ASSIGN_OR_RETURN(more, session.Reply(*block));
    bytes += block->ByteSizeLong();
    // Lists grow by doubling.
    VR_RETURN_IF_ERROR(
        Resize(ticket, ticket.bytes() + 2 * static_cast<int64_t>(block->SpaceUsedLong())));
    method.join(*block, response);
    if (bytes > limit) bytes = response.ByteSizeLong();  // without what the blocks repeated
    if (bytes > limit) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the reply is longer than --max_message_bytes, which is ", limit,
                       "; ask for fewer rows at a time"));
    }
  }
  return absl::OkStatus();
}

Identity Service::Identify(absl::string_view authorization, absl::string_view traceparent) const {
  constexpr size_t kMaxTraceparentBytes = 128;  // the standard's has 55
  Identity identity = tokens_ ? tokens_->Identify(authorization) : Identity();
  identity.traceparent = std::string(traceparent.substr(0, kMaxTraceparentBytes));
  return identity;
}

absl::StatusOr<batch::Ticket> Service::Admit(const Method& /*method*/, const Caller& caller) {
  if (caller.identity.access == Access::kNone) {
    return Counted(absl::UnauthenticatedError(
        "no valid token; send one of the server's as `authorization: Bearer TOKEN`"));
  }
  if (const Phase phase = phase_; phase != Phase::kServing) {
    (phase == Phase::kDraining ? metrics_.rejected.draining : metrics_.rejected.device_lost).Add();
    return TurnedAway(Serving());
  }
  return Admit(caller, kCallBytes);
}

absl::StatusOr<batch::Ticket> Service::Admit(const Caller& caller, int64_t bytes) {
  absl::StatusOr<batch::Ticket> ticket =
      admission_.Admit(caller.connection, bytes, caller.identity.space);
  if (!ticket.ok()) return Counted(TurnedAway(ticket.status()));
  return ticket;
}

bool Service::MustCatchUp(const Method& method, const Message* request) const {
  const store::SharedDatabase* database = namespaces_->shared_database();
  if (database == nullptr || !method.stored) return false;
  if (!method.writes && database->IsFreshEnough()) return false;
  return method.decode == nullptr || api::NamesAny(*request, [](const auto&) { return true; });
}

void Service::CatchUp(std::function<void(const absl::Status&)> done) {
  namespaces_->shared_database()->CatchUp(std::move(done));
}

api::Decoded Service::Decode(const Method& method, const Message& request,
                             const api::ParseCost& cost, int64_t max_reply_bytes,
                             const Caller& caller, batch::Ticket& ticket, bool may_block) {
  VR_RETURN_IF_ERROR(caller.Wanted());
  if (!cost.known) VR_RETURN_IF_ERROR(api::CheckKnown(request));
  if (shards_ != nullptr) {
    api::Decoded spread = shards_->Decode(request, caller, may_block, ticket);
    if (!spread.ok()) return Counted(spread.status());
    if (*spread != nullptr) return spread;
  }
  return DecodeOwn(method, request, cost, max_reply_bytes, caller, ticket, may_block);
}

api::Decoded Service::DecodeOwn(const Method& method, const Message& request,
                                const api::ParseCost& cost, int64_t max_reply_bytes,
                                const Caller& caller, batch::Ticket& ticket, bool may_block) {
  api::Decoded decoded =
      method.decode(request, {store(caller), limits_, max_reply_bytes,
                              caller.identity.access >= Access::kWrite, may_block});
  if (!decoded.ok()) return Counted(decoded.status());

  // The request and the job's memory are given up before the reply is encoded.
  ops::Job& job = **decoded;
  const int64_t peak = std::max(cost.bytes + job.bytes, job.encoding_bytes);
  VR_RETURN_IF_ERROR(Counted(Resize(ticket, kCallBytes + peak)));
  job.store = &store(caller);
  job.space = caller.identity.space;
  job.caller = caller.connection;
  job.deadline = caller.deadline;
  return decoded;
}

void Service::Submit(ops::Job& job, const ops::Submission& submission) {
  auto* const spread = shards_ != nullptr ? dynamic_cast<SpreadJob*>(&job) : nullptr;
  spread != nullptr ? spread->Start(submission) : engine_->Submit(job, submission);
}

absl::Status Service::Encode(const ops::Job& job, const Caller& caller, Message& response) {
  VR_RETURN_IF_ERROR(job.status);
  VR_RETURN_IF_ERROR(caller.Wanted());
  if (const auto* spread = job.results.empty() ? dynamic_cast<const SpreadJob*>(&job) : nullptr) {
    spread->TakeReply(response);
  }
  for (const ops::Result& result : job.results) {
    v1::Tensor& tensor = api::TensorNamed(response, result.field);
    api::EncodeTensor(result.dtype, result.shape, result.host.get(), job.output.raw, tensor);
    if (!result.stored_as.empty()) tensor.set_name(result.stored_as);
    tensor.set_version(result.version);
  }
  api::EncodeLookups(job, response);
  return absl::OkStatus();
}

std::unique_ptr<api::Session> Service::OpenSession(const Method& method, const Caller& caller) {
  const Access access = caller.identity.access;
  if (method.administers && access < Access::kAdmin) {
    return std::make_unique<Refusal>(
        "this call reaches every namespace, so it needs an admin token");
  }
  if (method.writes && access < Access::kWrite) {
    return std::make_unique<Refusal>("this call needs a write token, not a read token");
  }
  const api::SessionContext context = {
      {store(caller), limits_, limits_.max_message_bytes}, info_, caller.cancelled};
  return shards_ != nullptr ? shards_->Open(method, context, caller) : method.open(context);
}

void Service::NoteSubject(const Message& request, Subject& subject) const {
  if (log_ && subject.names.empty()) subject = log_->SubjectOf(request);
}

void Service::Record(const Method& method, const Caller& caller, const Subject& subject,
                     absl::StatusCode code, std::chrono::nanoseconds elapsed) {
  method.calls->handled.Add(code);
  method.calls->handling.Observe(elapsed);
  if (log_) log_->Add({method, caller, subject, code, elapsed, /*on_stream=*/false});
}

void Service::RecordOnStream(const Method& method, const Caller& caller, const Subject& subject,
                             absl::StatusCode code, std::chrono::nanoseconds elapsed) {
  method.stream_calls->Add(code);
  if (log_) log_->Add({method, caller, subject, code, elapsed, /*on_stream=*/true});
}

void Service::ReloadTokens() {
  tokens_ ? tokens_->Reload() : spdlog::info("there is no --token_file to read again");
}

absl::Status Service::Counted(absl::Status status) {
  if (status.ok()) return status;
  if (IsTurnedAway(status)) metrics_.rejected.queue_full.Add();
  if (absl::IsResourceExhausted(status)) metrics_.rejected.too_large.Add();
  if (absl::IsUnauthenticated(status)) metrics_.rejected.unauthenticated.Add();
  if (absl::IsPermissionDenied(status)) metrics_.rejected.permission_denied.Add();
  return status;
}

void Service::StopServing() { Enter(Phase::kDraining); }

void Service::StopEngine() { engine_.reset(); }

// The first reason stays.
void Service::Enter(Phase phase) {
  Phase serving = Phase::kServing;
  phase_.compare_exchange_strong(serving, phase);
}

absl::Status Service::Serving() const {
  const Phase phase = phase_;
  if (phase == Phase::kServing) return absl::OkStatus();
  return absl::UnavailableError(phase == Phase::kDraining
                                    ? "the server is shutting down; retry"
                                    : "the server has lost its device and will exit; retry");
}

}  // namespace vecreduce::service
