// What TensorService's calls do, apart from any transport and from who may make them.
#include <google/protobuf/util/field_mask_util.h>
#include <google/protobuf/util/message_differencer.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/api/request_reader.h"
#include "server/api/session.h"
#include "server/api/tensor_codec.h"
#include "server/plan/inputs.h"
#include "server/store/reader.h"
#include "server/store/store.h"
#include "server/store/writer.h"

namespace vecreduce::api {
namespace {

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

// Finds out whether a Put reads the tensor that it writes, and at which version it first does.
struct OwnRead {
  void Note(const std::string& read_name, uint64_t read_version) {
    if (version == 0 && read_name == name) version = read_version;
  }

  std::string name;
  uint64_t version = 0;
};

// Reads a resident operand outside any batch. Inputs reports bad values to a job, and this one also
// holds the lease that a batch would, so its thread must hold no other.
class Errand final : public ops::Job {
 public:
  // `own_read` is null for a call that writes nothing.
  Errand(const ops::Operand& operand, OwnRead* own_read) {
    for (const auto* part = &operand; part && part->resident; part = part->take.get()) {
      pins.push_back(part->resident);
    }
    lease_.emplace(pins);
    for (const auto* part = &operand; part && part->resident; part = part->take.get()) {
      Fail(store::CheckVersion(part->field + ".version", part->version, part->resident->number));
      if (own_read != nullptr)
        own_read->Note(part->resident->storage->name(), part->resident->number);
    }
  }

  batch::Demand Describe() const override { return {}; }
  ops::Fields ReplyFields() const override { return {}; }
  void RunBatch(ops::Batch& /*batch*/) const override {}

 private:
  std::optional<store::ReadLease> lease_;
};

// Sets `hold`, which the call keeps for as long as the numbers.
absl::StatusOr<std::vector<int64_t>> ReadRowNumbers(const DecodeContext& context,
                                                    const v1::Tensor& tensor,
                                                    absl::string_view field, ops::IndexRule rule,
                                                    std::optional<store::Charge>& hold,
                                                    OwnRead* own_read = nullptr) {
  VR_ASSIGN_OR_RETURN(const ops::Operand numbers,
                      RequestReader(context).IntegerVector(tensor, field));
  VR_ASSIGN_OR_RETURN(store::Charge charge,
                      context.store.HoldRowNumbers(field, numbers.elements()));
  hold.emplace(std::move(charge));
  if (!numbers.resident) return ops::ReadIndices(numbers, rule);
  std::vector<int64_t> rows;
  VR_RETURN_IF_ERROR(context.store.OnDevice([&](device::Workspace& workspace) {
    Errand errand(numbers, own_read);
    ops::Inputs inputs(workspace);
    const int64_t* on_device = inputs.Indices(errand, numbers, rule);
    inputs.Prepare();
    const auto fetched = workspace.Read(on_device, errand.ok() ? numbers.elements() : 0);
    workspace.Wait();
    rows.assign(fetched.begin(), fetched.end());
    return errand.status;
  }));
  return rows;
}

store::Verb VerbOf(const v1::PutRequest& request) {
  if (request.has_at_rows()) return store::Verb::kOverwrite;
  return request.append() ? store::Verb::kAppend : store::Verb::kReplace;
}

// Those that the request gives, or else those of the resident tensor whose rows it copies.
std::vector<std::string> ColumnsOf(const v1::PutRequest& request, store::Store& store,
                                   OwnRead& own_read) {
  const v1::Tensor& rows = request.rows();
  if (request.columns().empty() && !rows.name().empty() && !rows.column_major()) {
    for (const store::TensorInfo& source : store.List({rows.name()})) {
      own_read.Note(source.name, source.version);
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
                                           std::optional<store::Charge>& hold, OwnRead& own_read) {
  if (request.append() && request.has_at_rows()) {
    return absl::InvalidArgumentError("append and at_rows are both set; choose one");
  }
  store::Change change{.name = request.name(),
                       .verb = VerbOf(request),
                       .if_exists = request.if_exists(),
                       .columns = ColumnsOf(request, context.store, own_read),
                       .if_not_replaced_since = request.if_not_replaced_since()};
  if (request.has_persist()) change.persist = request.persist();
  if (request.has_if_rows()) change.if_rows = request.if_rows();
  if (request.has_ttl()) {
    VR_ASSIGN_OR_RETURN(change.ttl, DecodeTtl(request.ttl(), "ttl"));
  }
  if (request.has_at_rows()) {
    VR_ASSIGN_OR_RETURN(change.at_rows, ReadRowNumbers(context, request.at_rows(), "at_rows",
                                                       ops::IndexRule::Any(), hold, &own_read));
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
    return Invalid(
        "%s in a later message differs from the first message's; set it in the first only",
        field->name());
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

class Put final : public Session {
 public:
  explicit Put(const SessionContext& context) : context_(context) {}

  absl::Status Take(const google::protobuf::Message& message) override {
    const auto& request = static_cast<const v1::PutRequest&>(message);
    if (first_) {
      VR_RETURN_IF_ERROR(CheckAgrees(*first_, request));
    } else {
      VR_RETURN_IF_ERROR(store::CheckWriteId("write_id", request.write_id()));
      first_ = WithoutRows(request);
      own_read_.name = request.name();
    }
    if (repeat_) return absl::OkStatus();
    absl::Status status = Gather(request);
    if (status.ok() || first_->write_id().empty()) return status;
    // The cause may be this write's own first attempt, which may still be on its way to the disk.
    writer_.reset();
    repeat_ = !context_.store.Commit({.id = first_->write_id()}).ok();
    return repeat_ ? absl::OkStatus() : status;
  }

  absl::StatusOr<bool> Reply(google::protobuf::Message& response) override {
    if (!first_) return Invalid("the stream is empty; send a message with name and rows");
    const store::Write repeat{.changes = {{first_->name(), VerbOf(*first_)}},
                              .id = first_->write_id(),
                              .known_repeat = true};
    VR_ASSIGN_OR_RETURN(
        const store::TensorInfo tensor,
        repeat_ ? context_.store.Commit(repeat, context_.cancelled)
                : writer_->Commit(context_.cancelled, first_->write_id(), own_read_.version));
    Describe(tensor, *static_cast<v1::PutResponse&>(response).mutable_info());
    return false;
  }

 private:
  absl::Status Gather(const v1::PutRequest& request) {
    VR_RETURN_IF_ERROR(context_.store.CheckNotApplied(first_->write_id()));
    if (!writer_) {
      VR_ASSIGN_OR_RETURN(store::Change change, DecodeChange(request, context_, hold_, own_read_));
      VR_ASSIGN_OR_RETURN(writer_, store::Writer::Open(context_.store, std::move(change)));
    }
    if (!request.has_rows()) return absl::OkStatus();
    VR_ASSIGN_OR_RETURN(ops::Operand rows, RequestReader(context_).Tensor(request.rows(), "rows"));
    const DType dtype = writer_->DTypeFor(rows.dtype);
    if (!rows.resident) {
      VR_RETURN_IF_ERROR(ConvertSent(dtype, rows));
      return writer_->AddSent(dtype, rows.shape, rows.sent);
    }
    VR_RETURN_IF_ERROR(CheckScratch(rows, dtype, context_.limits));
    return writer_->Add(dtype, rows.shape, [&](device::Workspace& workspace, std::byte* to) {
      Errand errand(rows, &own_read_);
      ops::Inputs inputs(workspace);
      const std::byte* from = inputs.RowMajor(errand, rows, dtype);
      inputs.Prepare();
      if (errand.ok()) workspace.Copy(to, from, rows.elements() * SizeOf(dtype));
      workspace.Wait();
      return errand.status;
    });
  }

  const SessionContext context_;
  std::optional<v1::PutRequest> first_;  // without its rows
  std::optional<store::Charge> hold_;
  OwnRead own_read_;
  std::unique_ptr<store::Writer> writer_;
  bool repeat_ = false;  // of a write that has been applied, so its rows are passed over
};

class Get final : public Session {
 public:
  explicit Get(const SessionContext& context) : context_(context) {}

  absl::Status Take(const google::protobuf::Message& message) override {
    const auto& request = static_cast<const v1::GetRequest&>(message);
    VR_RETURN_IF_ERROR(store::CheckName("name", request.name()));
    const store::Entry entry = context_.store.FindEntry(request.name());
    if (entry.absence) return entry.absence->why;
    const store::Pin version = entry.version;
    if (!version) {
      return absl::NotFoundError(
          absl::StrCat("name \"", request.name(),
                       "\" is not a tensor on this server; List shows those that are"));
    }
    VR_RETURN_IF_ERROR(store::CheckVersion("version", request.version(), version->number));
    std::optional<std::vector<int64_t>> take;
    if (request.has_take()) {
      const auto rule = ops::IndexRule::Range(0, version->shape[0]);
      VR_ASSIGN_OR_RETURN(take, ReadRowNumbers(context_, request.take(), "take", rule, hold_));
    }
    dtype_ = version->dtype;
    shape_ = version->shape;
    raw_ = request.raw();
    reader_.emplace(context_.store, version, std::move(take));
    VR_RETURN_IF_ERROR(store::CheckVersion("version", request.version(), reader_->version()));

    const int64_t width = ElementsOf(Shape(shape_.begin() + 1, shape_.end()));
    const auto [least, most] = EncodedBytes(dtype_, raw_);
    const int64_t room = std::min(kBlockBytes, context_.max_reply_bytes - kBlockOverhead);
    block_rows_ = width == 0 ? kMaxElements : std::max<int64_t>(room / (width * most), 1);
    return CheckBlockSize(reader_->rows_left() > 0 ? width * least : 0, context_.limits);
  }

  absl::StatusOr<bool> Reply(google::protobuf::Message& response) override {
    shape_[0] = std::min(block_rows_, reader_->rows_left());
    VR_ASSIGN_OR_RETURN(const std::vector<std::byte> block, reader_->Next(shape_[0]));
    v1::Tensor& rows = *static_cast<v1::GetResponse&>(response).mutable_rows();
    rows.set_version(reader_->version());
    EncodeTensor(dtype_, shape_, block.data(), raw_, rows);
    if (block_rows_ == 1)
      VR_RETURN_IF_ERROR(CheckBlockSize(response.ByteSizeLong(), context_.limits));
    return reader_->rows_left() > 0;
  }

 private:
  const SessionContext context_;
  std::optional<store::Charge> hold_;
  std::optional<store::Reader> reader_;
  DType dtype_ = DType::kFloat32;
  Shape shape_;  // of the last block
  bool raw_ = false;
  int64_t block_rows_ = 0;
};

}  // namespace

std::unique_ptr<Session> OpenPut(const SessionContext& context) {
  return std::make_unique<Put>(context);
}

std::unique_ptr<Session> OpenGet(const SessionContext& context) {
  return std::make_unique<Get>(context);
}

absl::StatusOr<v1::ListResponse> List(const v1::ListRequest& request,
                                      const SessionContext& context) {
  const std::set<std::string> names(request.names().begin(), request.names().end());
  v1::ListResponse response;
  for (const auto& tensor : context.store.List(names)) Describe(tensor, *response.add_tensors());
  return response;
}

absl::StatusOr<v1::DeleteResponse> Delete(const v1::DeleteRequest& request,
                                          const SessionContext& context) {
  VR_RETURN_IF_ERROR(store::CheckName("name", request.name()));
  VR_RETURN_IF_ERROR(store::CheckWriteId("write_id", request.write_id()));
  VR_RETURN_IF_ERROR(context.store.Delete(request.name(), context.cancelled, request.write_id()));
  return v1::DeleteResponse();
}

}  // namespace vecreduce::api
