#include "server/api/tensor_calls.h"

#include <google/protobuf/util/field_mask_util.h>
#include <google/protobuf/util/message_differencer.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/api/request_reader.h"
#include "server/api/tensor_codec.h"
#include "server/plan/transfer.h"
#include "server/store/reader.h"
#include "server/store/store.h"
#include "server/store/writer.h"

namespace vecreduce::api {
namespace {

// Well within gRPC's default limit of 4 MiB, and small enough for a slow caller to hold.
constexpr int64_t kBlockBytes = int64_t{1} << 20;
// At most, for a block's dtype, shape and framing.
constexpr int64_t kBlockOverhead = 128;
constexpr int64_t kLongestVarint = 10;

void Describe(const store::TensorInfo& tensor, v1::TensorInfo& info) {
  info.set_name(tensor.name);
  info.set_dtype(static_cast<v1::DataType>(tensor.dtype));
  info.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
  info.set_size_bytes(ElementsOf(tensor.shape) * SizeOf(tensor.dtype));
  info.set_persistent(tensor.persistent);
  info.set_version(tensor.version);
  if (tensor.ttl) {
    info.mutable_ttl()->set_seconds(tensor.ttl->count() / std::nano::den);
    info.mutable_ttl()->set_nanos(static_cast<int32_t>(tensor.ttl->count() % std::nano::den));
  }
  if (tensor.columns) info.mutable_columns()->Add(tensor.columns->begin(), tensor.columns->end());
}

// A short request can name a huge tensor, so the memory for gathering it needs a limit of its own.
absl::Status CheckScratch(const ops::Operand& operand, DType dtype, const Limits& limits) {
  const int64_t bytes = ops::Inputs::ScratchBytes(operand, dtype);
  const int64_t limit = std::max(limits.max_queue_bytes, limits.max_message_bytes);
  if (bytes <= limit) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat(operand.field, " needs ", bytes, " bytes of working memory, past the ", limit,
                   " that --max_queue_bytes allows; use fewer rows at a time"));
}

// Sets `hold`, which the call keeps for as long as the numbers.
absl::StatusOr<std::vector<int64_t>> ReadRowNumbers(const DecodeContext& context,
                                                    const v1::Tensor& tensor,
                                                    absl::string_view field, ops::IndexRule rule,
                                                    std::optional<store::Charge>& hold) {
  VR_ASSIGN_OR_RETURN(const ops::Operand numbers,
                      RequestReader(context).IntegerVector(tensor, field));
  VR_ASSIGN_OR_RETURN(store::Charge charge,
                      context.store.HoldRowNumbers(field, numbers.elements()));
  hold.emplace(std::move(charge));
  std::vector<int64_t> rows;
  VR_RETURN_IF_ERROR(context.store.OnDevice([&](device::Workspace& workspace) -> absl::Status {
    VR_ASSIGN_OR_RETURN(rows, ops::FetchIndices(workspace, numbers, rule));
    return absl::OkStatus();
  }));
  return rows;
}

store::Verb VerbOf(const v1::PutRequest& request) {
  if (request.has_at_rows()) return store::Verb::kOverwrite;
  return request.append() ? store::Verb::kAppend : store::Verb::kReplace;
}

// Those that the request gives, or else those of the resident tensor whose rows it copies.
std::vector<std::string> ColumnsOf(const v1::PutRequest& request, store::Store& store) {
  const v1::Tensor& rows = request.rows();
  if (request.columns().empty() && !rows.name().empty() && !rows.column_major()) {
    for (const store::TensorInfo& source : store.List({rows.name()})) {
      const bool same_rows =
          rows.shape().empty() || std::equal(rows.shape().begin() + 1, rows.shape().end(),
                                             source.shape.begin() + 1, source.shape.end());
      if (same_rows && source.columns) return *source.columns;
    }
  }
  return {request.columns().begin(), request.columns().end()};
}

absl::StatusOr<store::Change> DecodeChange(const v1::PutRequest& request,
                                           const DecodeContext& context,
                                           std::optional<store::Charge>& hold) {
  if (request.append() && request.has_at_rows()) {
    return absl::InvalidArgumentError("append and at_rows are both set; choose one");
  }
  store::Change change{.name = request.name(),
                       .verb = VerbOf(request),
                       .if_exists = request.if_exists(),
                       .columns = ColumnsOf(request, context.store)};
  if (request.has_persist()) change.persist = request.persist();
  if (request.has_if_rows()) change.if_rows = request.if_rows();
  if (request.has_ttl()) {
    VR_ASSIGN_OR_RETURN(change.ttl, DecodeTtl(request.ttl(), "ttl"));
  }
  if (request.has_at_rows()) {
    VR_ASSIGN_OR_RETURN(change.at_rows, ReadRowNumbers(context, request.at_rows(), "at_rows",
                                                       ops::IndexRule::Any(), hold));
  }
  return change;
}

// The fields that `request` sets, but for its rows.
std::vector<const google::protobuf::FieldDescriptor*> OptionsIn(const v1::PutRequest& request) {
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  v1::PutRequest::GetReflection()->ListFields(request, &fields);
  std::erase(fields, v1::PutRequest::descriptor()->FindFieldByName("rows"));
  return fields;
}

v1::PutRequest WithoutRows(const v1::PutRequest& request) {
  google::protobuf::FieldMask mask;
  for (const auto* field : OptionsIn(request)) mask.add_paths(field->name());
  v1::PutRequest options;
  google::protobuf::util::FieldMaskUtil::MergeMessageTo(request, mask, {}, &options);
  return options;
}

absl::Status CheckAgrees(const v1::PutRequest& first, const v1::PutRequest& later) {
  for (const auto* field : OptionsIn(later)) {
    google::protobuf::util::MessageDifferencer differencer;
    if (differencer.CompareWithFields(first, later, {field}, {field})) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        field->name(),
        " in a later message differs from the first message's; set it in the first only"));
  }
  return absl::OkStatus();
}

// What one element takes in a reply, at least and at most.
std::pair<int64_t, int64_t> EncodedBytes(DType dtype, bool raw) {
  if (raw) return {SizeOf(dtype), SizeOf(dtype)};
  if (!IsFloat(dtype)) return {1, kLongestVarint};
  const int64_t size = std::max(SizeOf(dtype), SizeOf(DType::kFloat32));
  return {size, size};
}

absl::Status CheckBlockSize(int64_t bytes, const Limits& limits) {
  if (bytes <= limits.max_message_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("one row takes at least ", bytes, " bytes in a reply, past --max_message_bytes=",
                   limits.max_message_bytes, "; set raw, or Put a view with shorter rows"));
}

}  // namespace

struct PutCall::State {
  const Limits limits;
  const DecodeContext context;
  std::optional<v1::PutRequest> first;  // without its rows
  std::optional<store::Charge> hold;
  std::unique_ptr<store::Writer> writer;
  bool repeat = false;  // of a write that has been applied, so its rows are passed over

  State(store::Store& store, const Limits& given)
      : limits(given), context{store, limits, limits.max_message_bytes} {}

  absl::Status Gather(const v1::PutRequest& request) {
    VR_RETURN_IF_ERROR(context.store.CheckNotApplied(first->write_id()));
    if (!writer) {
      VR_ASSIGN_OR_RETURN(store::Change change, DecodeChange(request, context, hold));
      VR_ASSIGN_OR_RETURN(writer, store::Writer::Open(context.store, std::move(change)));
    }
    if (!request.has_rows()) return absl::OkStatus();
    VR_ASSIGN_OR_RETURN(ops::Operand rows, RequestReader(context).Tensor(request.rows(), "rows"));
    const DType dtype = writer->DTypeFor(rows.dtype);
    if (!rows.resident) {
      VR_RETURN_IF_ERROR(ConvertSent(dtype, rows));
      return writer->AddSent(dtype, rows.shape, rows.sent);
    }
    VR_RETURN_IF_ERROR(CheckScratch(rows, dtype, limits));
    return writer->Add(dtype, rows.shape, [&](device::Workspace& workspace, std::byte* to) {
      return ops::Transfer(workspace, rows, dtype, to);
    });
  }
};

PutCall::PutCall(store::Store& store, const Limits& limits)
    : state_(std::make_unique<State>(store, limits)) {}

PutCall::~PutCall() = default;

absl::Status PutCall::Add(const v1::PutRequest& request) {
  State& state = *state_;
  VR_RETURN_IF_ERROR(CheckKnown(request));
  if (state.first) {
    VR_RETURN_IF_ERROR(CheckAgrees(*state.first, request));
  } else {
    VR_RETURN_IF_ERROR(store::CheckWriteId("write_id", request.write_id()));
    state.first = WithoutRows(request);
  }
  if (state.repeat) return absl::OkStatus();
  absl::Status status = state.Gather(request);
  if (status.ok() || state.first->write_id().empty()) return status;
  // The cause may be this write's own first attempt, which may still be on its way to the disk.
  state.writer.reset();
  state.repeat = !state.context.store.Commit({.id = state.first->write_id()}).ok();
  return state.repeat ? absl::OkStatus() : status;
}

absl::StatusOr<v1::PutResponse> PutCall::Commit(const std::atomic<bool>& cancelled) {
  if (!state_->first) {
    return absl::InvalidArgumentError("the stream is empty; send a message with name and rows");
  }
  const v1::PutRequest& first = *state_->first;
  const store::Write repeat{{{first.name(), VerbOf(first)}}, first.write_id()};
  VR_ASSIGN_OR_RETURN(const store::TensorInfo tensor,
                      state_->repeat ? state_->context.store.Commit(repeat, cancelled)
                                     : state_->writer->Commit(cancelled, first.write_id()));
  v1::PutResponse response;
  Describe(tensor, *response.mutable_info());
  return response;
}

struct GetCall::State {
  store::Store& store;
  const Limits limits;
  std::optional<store::Charge> hold;
  std::unique_ptr<store::Reader> reader;  // null once done
  DType dtype = DType::kFloat32;
  Shape shape;  // of the last block
  bool raw = false;
  int64_t block_rows = 0;
};

GetCall::GetCall(store::Store& store, const Limits& limits) : state_(new State{store, limits}) {}

GetCall::~GetCall() = default;

absl::Status GetCall::Start(const v1::GetRequest& request) {
  State& state = *state_;
  VR_RETURN_IF_ERROR(CheckKnown(request));
  VR_RETURN_IF_ERROR(store::CheckName("name", request.name()));
  const store::Pin version = state.store.Find(request.name());
  if (!version) {
    return absl::NotFoundError(absl::StrCat(
        "name \"", request.name(), "\" is not a tensor on this server; List shows those that are"));
  }
  VR_RETURN_IF_ERROR(store::CheckVersion("version", request.version(), version->number));
  std::optional<std::vector<int64_t>> take;
  if (request.has_take()) {
    const DecodeContext context{state.store, state.limits, state.limits.max_message_bytes};
    const auto rule = ops::IndexRule::Range(0, version->shape[0]);
    VR_ASSIGN_OR_RETURN(take, ReadRowNumbers(context, request.take(), "take", rule, state.hold));
  }
  state.dtype = version->dtype;
  state.shape = version->shape;
  state.raw = request.raw();
  state.reader = std::make_unique<store::Reader>(state.store, version, std::move(take));
  VR_RETURN_IF_ERROR(store::CheckVersion("version", request.version(), state.reader->version()));

  const int64_t width = ElementsOf(Shape(state.shape.begin() + 1, state.shape.end()));
  const auto [least, most] = EncodedBytes(state.dtype, state.raw);
  const int64_t room = std::min(kBlockBytes, state.limits.max_message_bytes - kBlockOverhead);
  state.block_rows = width == 0 ? kMaxElements : std::max<int64_t>(room / (width * most), 1);
  return CheckBlockSize(state.reader->rows_left() > 0 ? width * least : 0, state.limits);
}

bool GetCall::done() const { return state_->reader == nullptr; }

absl::StatusOr<v1::GetResponse> GetCall::Next() {
  State& state = *state_;
  state.shape[0] = std::min(state.block_rows, state.reader->rows_left());
  VR_ASSIGN_OR_RETURN(const std::vector<std::byte> block, state.reader->Next(state.shape[0]));
  v1::GetResponse response;
  response.mutable_rows()->set_version(state.reader->version());
  if (state.reader->rows_left() == 0) state.reader.reset();
  EncodeTensor(state.dtype, state.shape, block.data(), state.raw, *response.mutable_rows());
  if (state.block_rows == 1) {
    VR_RETURN_IF_ERROR(CheckBlockSize(static_cast<int64_t>(response.ByteSizeLong()), state.limits));
  }
  return response;
}

absl::StatusOr<v1::ListResponse> ListTensors(const v1::ListRequest& request, store::Store& store) {
  VR_RETURN_IF_ERROR(CheckKnown(request));
  v1::ListResponse response;
  for (const store::TensorInfo& tensor :
       store.List({request.names().begin(), request.names().end()}))
    Describe(tensor, *response.add_tensors());
  return response;
}

absl::StatusOr<v1::DeleteResponse> DeleteTensor(const v1::DeleteRequest& request,
                                                store::Store& store,
                                                const std::atomic<bool>& cancelled) {
  VR_RETURN_IF_ERROR(CheckKnown(request));
  VR_RETURN_IF_ERROR(store::CheckName("name", request.name()));
  VR_RETURN_IF_ERROR(store::CheckWriteId("write_id", request.write_id()));
  VR_RETURN_IF_ERROR(store.Delete(request.name(), cancelled, request.write_id()));
  return v1::DeleteResponse();
}

}  // namespace vecreduce::api
